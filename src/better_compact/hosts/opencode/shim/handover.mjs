// What both versions keep in order to ask for a hand-over note: the last requests, and a way to give up.

const REQUESTS_HELD = 8;
export const PROGRESS_SHOWN = 3_000;

/** An answer that costs nothing, since no request was sent. */
export const declined = (why) => ({ error: why, status: 400 });

export class Handovers {
  #requests = new Map();
  #escapes = new Map();

  /**
   * OpenCode moves its reminders from one request to the next, so only the request itself is surely in the cache.
   * `after` is the id of the last reply that it holds.
   */
  remember(session, after, request) {
    this.#requests.delete(session);
    this.#requests.set(session, { after, request });
    if (this.#requests.size > REQUESTS_HELD) this.#requests.delete(this.#requests.keys().next().value);
  }

  /** Nothing after a restart, an undo, or a request that got no reply. */
  requestAfter(session, after) {
    const last = this.#requests.get(session);
    return last && last.after === after ? last.request : undefined;
  }

  /** Call it before Python may ask, since the person can press Escape at any moment from then on. */
  expect(session) {
    if (!this.#escapes.has(session)) this.#escapes.set(session, new AbortController());
  }

  cancel(session) {
    this.#escapes.get(session)?.abort(new Error("it was cancelled"));
    this.#escapes.delete(session);
  }

  /** Runs `ask(signal)`, and calls `showProgress` again before each toast has gone. */
  async write(session, signal, showProgress, ask) {
    const escape = this.#escapes.get(session);
    if (!escape) return declined("it was cancelled");
    showProgress();
    const timer = setInterval(showProgress, PROGRESS_SHOWN - 500);
    return ask(AbortSignal.any([signal, escape.signal])).finally(() => clearInterval(timer));
  }
}

/** Settles as `work` does, unless `signal` aborts first. */
export async function unlessAborted(signal, work) {
  signal.throwIfAborted();
  const aborted = new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
  return Promise.race([work(), aborted]);
}
