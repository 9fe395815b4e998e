// Hooks that come and go with the session's settings. Oh My Pi acts differently as soon as one is registered.

const WAIT = 25_000;
const WAITS = 5;

/**
 * Oh My Pi moves on from a handler after 30 s, and a hand-over note may take 60. So several handlers wait in turn for
 * one piece of work. `keyOf(event)` is an object that each of them is given.
 */
export function patiently(work, keyOf = (event) => event) {
  const unfinished = new WeakMap();
  async function wait(event) {
    const pending = unfinished.get(keyOf(event));
    if (!pending) return undefined;
    unfinished.delete(keyOf(event));
    let timer;
    const late = new Promise((resolve) => (timer = setTimeout(resolve, WAIT)));
    const done = await Promise.race([pending, late]).finally(() => clearTimeout(timer));
    if (!done) unfinished.set(keyOf(event), pending);
    return done?.result;
  }
  function start(event, ctx) {
    unfinished.set(keyOf(event), work(event, ctx).then((result) => ({ result })));
    return wait(event);
  }
  return [start, ...Array(WAITS - 1).fill(wait)];
}

export class Hooks {
  #companion;
  #handlers;
  #registered = null;
  active = false;

  constructor(companion, handlers) {
    this.#companion = companion;
    this.#handlers = handlers;
  }

  set(active) {
    this.active = active;
    // The API has no way to take a hook off. Where this table is out of reach, the hook stays and does nothing.
    const table = this.#companion.api.extension?.handlers;
    if (active && !this.#registered) {
      this.#registered = Object.entries(this.#handlers).map(([event, handlers]) => {
        for (const handler of [handlers].flat()) {
          this.#companion.on(event, (...args) => (this.active ? handler(...args) : undefined));
        }
        return event;
      });
    } else if (!active && this.#registered && table instanceof Map) {
      for (const event of this.#registered) table.delete(event);
      this.#registered = null;
    }
  }
}
