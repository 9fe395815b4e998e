// Hooks that come and go with the session's settings. Oh My Pi acts differently as soon as one is registered.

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
      this.#registered = Object.entries(this.#handlers).map(([event, handler]) => {
        this.#companion.on(event, (...args) => (this.active ? handler(...args) : undefined));
        return event;
      });
    } else if (!active && this.#registered && table instanceof Map) {
      for (const event of this.#registered) table.delete(event);
      this.#registered = null;
    }
  }
}
