// A shim's way to Python, under Node or Bun. The child starts at the first call, and again after it dies.
import { BridgeError, Child } from "./child.mjs";
import { applied, Mirror } from "./mirror.mjs";

const DEADLINE = 20_000;
const MISSES_BEFORE_KILL = 2;
const REST = 60_000;
const MIRRORS_HELD = 32;
const WORTH_REPEATING = new Set(["died", "restart", "resync"]);
const ATTEMPTS = 3;

export class Bridge {
  #command;
  #fallback;
  #fallsBack = false;
  #options;
  #child;
  #restsUntil = 0;
  #revision = 0;
  #mirrors = new Map();
  #told = new Set();

  /**
   * `handlers` are what Python may call: `async (params, signal) => result`.
   * `repeat` is given the last request's `messages`, followed by the question for a hand-over note.
   * `onProblem(text, params, error)` hears once of each failure that `transform` survives.
   * `view(message)` may leave out fields that Python has no use for. A patched message then lacks them.
   */
  constructor({ command, fallback }, { handlers = {}, onProblem = () => {}, view, deadline = DEADLINE, rest = REST } = {}) {
    this.#command = command;
    this.#fallback = fallback;
    const repeat = ({ patches, ...request }, signal) => {
      const messages = applied(this.#mirror(request.session).messages, (at) => patches[at]);
      return handlers.repeat({ ...request, messages }, signal);
    };
    this.#options = { handlers: { ...handlers, repeat }, onProblem, view, deadline, rest };
  }

  /** Throws a BridgeError whose message is for the person. `options` are `deadline` (ms) and `signal`. */
  call(method, params = {}, options = {}) {
    return this.#persist(options, (send) => send(method, params));
  }

  /** The same, and brings the child's copy of the history of `params.session` up to `messages`. */
  sync(method, params, messages, options = {}) {
    const mirror = this.#mirror(params.session);
    const seen = this.#seen(messages);
    const exchange = async (send) => {
      const delta = mirror.deltaTo(seen, ++this.#revision);
      mirror.messages = messages;
      const result = await send(method, { ...params, delta }).finally(() => (mirror.messages = null));
      mirror.confirm(delta.revision, result?.patches);
      return result;
    };
    const asked = performance.now();
    const started = () => Math.max(asked, Math.min(this.#child?.excusedUntil ?? 0, performance.now()));
    const answer = mirror.turn.then(() => this.#persist(options, exchange, started()));
    mirror.turn = answer.catch(() => {});
    return answer;
  }

  /**
   * Gives `{ messages, result }`: what to send, which is the very array given if nothing changes.
   * On any failure there is no `result`, and the messages follow the last patches that still fit.
   */
  async transform(method, params, messages, options = {}) {
    const mirror = this.#mirror(params.session);
    try {
      const result = await this.sync(method, params, messages, options);
      return { messages: result?.patches ? mirror.patched(messages) : messages, result };
    } catch (error) {
      if (!options.signal?.aborted && error.code !== "aborted") this.#tell(error, params);
      return { messages: mirror.stillFits(this.#seen(messages)) ? mirror.patched(messages) : messages };
    }
  }

  /** The history of the last `sync`, under the patches that the child last gave. */
  patched(session, messages) {
    return this.#mirror(session).patched(messages);
  }

  /** Drop a session on both sides, and abort its summaries. */
  forget(session) {
    this.#mirrors.delete(session);
    if (this.#child?.alive) this.#child.call("close", { session }, this.#options.deadline).catch(() => {});
  }

  /** Ends the child. A later call starts another. */
  close() {
    this.#child?.stop();
    this.#mirrors.clear();
  }

  async #persist({ deadline = this.#options.deadline, signal }, exchange, started = performance.now()) {
    for (let attempt = 1; ; attempt++) {
      const child = this.#running();
      const left = Math.max(Math.round(deadline - (performance.now() - started)), 1);
      try {
        return await exchange((method, params) => child.call(method, params, left, signal));
      } catch (error) {
        if (error.code === "restart") child.stop({ code: "restart" });
        if (child.alive && child.missed >= MISSES_BEFORE_KILL) {
          child.stop({ force: true, code: "deadline" });
          // Otherwise a child that always hangs would cost every request the whole deadline.
          this.#restsUntil = performance.now() + this.#options.rest;
        }
        if (attempt === ATTEMPTS || !WORTH_REPEATING.has(error.code)) throw error;
      }
    }
  }

  #running() {
    if (performance.now() < this.#restsUntil) throw new BridgeError("deadline", "Python is not answering.");
    if (this.#child?.alive) return this.#child;
    if (this.#fallback && this.#child?.neverRan) this.#fallsBack = !this.#fallsBack;
    this.#child = new Child(this.#fallsBack ? this.#fallback : this.#command, this.#options.handlers, this.#fallsBack);
    return this.#child;
  }

  #mirror(session) {
    const mirror = this.#mirrors.get(session) ?? new Mirror();
    this.#mirrors.delete(session);
    this.#mirrors.set(session, mirror);
    if (this.#mirrors.size > MIRRORS_HELD) this.#mirrors.delete(this.#mirrors.keys().next().value);
    return mirror;
  }

  #seen(messages) {
    return this.#options.view ? messages.map(this.#options.view) : messages;
  }

  #tell(error, params) {
    // Figures in a message change from one request to the next.
    const kind = error.code === "failed" ? error.message.replace(/[\d,]+/g, "") : error.code;
    if (this.#told.has(kind)) return;
    this.#told.add(kind);
    const remedy = error.isUnreachable ? " Run `better-compact doctor`." : "";
    const text = `${error.message}${remedy} Requests go out with the last valid plan, or unchanged.`;
    try {
      this.#options.onProblem(text, params, error);
    } catch {
      // The host may have closed the session meanwhile.
    }
  }
}
