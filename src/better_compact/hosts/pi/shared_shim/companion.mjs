// One session's link to Python: the calls that both hosts make, and showing what comes back.
import { Bridge } from "./bridge.mjs";
import { cacheEntries, IdleWatch } from "./idle.mjs";
import installed from "./installed.mjs";

const LONG_DEADLINE = 90_000;

/** One child for the process, and one companion for each session, however often the shim is loaded. */
const shared = (globalThis[Symbol.for("better-compact.pi-family.1")] ??= { bridge: null, companions: new Map() });

export const companionOf = (ctx) => shared.companions.get(ctx.sessionManager);

const withoutDetails = (message) => (message.details ? { ...message, details: undefined } : message);

function sharedBridge() {
  const serving = (id) => [...shared.companions.values()].find((each) => each.session === id);
  const relay = (name) => (params, signal) => {
    const companion = serving(params.session);
    return companion.host[name](companion.ctx, params, signal);
  };
  return (shared.bridge ??= new Bridge(installed, {
    handlers: { summarize: relay("summarize"), recordedRefs: relay("recordedRefs") },
    onProblem: (text, { session }, error) => serving(session)?.failed(error, text),
    view: withoutDetails,
  }));
}

export class Companion {
  /** The latest context, or none while another copy of the shim serves the session or it is closed. */
  ctx = null;
  session = null;
  idle = new IdleWatch(this);
  #manager;
  #redraw;
  #told = new Set();

  /** `host` holds the differences: `facts`, `history`, `summarize`, `returnToEditor`, `failRun`, `noted`. */
  constructor(api, host) {
    this.api = api;
    this.host = host;
  }

  /** False if another copy has the session. */
  open(ctx) {
    if ((companionOf(ctx) ?? this) !== this) return false;
    // Subagents run in the same process, and have no screen or exit code of their own.
    this.isMain ??= shared.companions.size === 0;
    this.idle.stop();
    if (this.session) sharedBridge().forget(this.session);
    shared.companions.set((this.#manager = ctx.sessionManager), this);
    this.ctx = ctx;
    this.session = ctx.sessionManager.getSessionId();
    return true;
  }

  close() {
    if (!this.ctx) return;
    clearTimeout(this.#redraw);
    this.idle.stop();
    shared.companions.delete(this.#manager);
    sharedBridge().forget(this.session);
    if (!shared.companions.size) sharedBridge().close();
    this.ctx = this.session = null;
  }

  /** Returns the handler as it was registered. */
  on(event, handler) {
    const guarded = (payload, ctx) => (this.ctx ? handler(payload, (this.ctx = ctx)) : undefined);
    this.api.on(event, guarded);
    return guarded;
  }

  call(method, params, options) {
    return sharedBridge().call(method, this.#params(params), options);
  }

  /** With the session's history, which is rebuilt since no request is under way. */
  async ask(method, params, options) {
    const history = this.host.history(this.ctx);
    return this.#show(await sharedBridge().sync(method, this.#params(params), history, options));
  }

  async prepare(messages, params) {
    const options = { signal: this.ctx.signal };
    const outgoing = await sharedBridge().transform("prepare", this.#params(params), messages, options);
    this.#show(outgoing.result);
    return outgoing;
  }

  compact(params) {
    return this.ask("compact", params, params.idle ? {} : { deadline: LONG_DEADLINE });
  }

  /** After the session, its branch or its model has changed. */
  refresh() {
    if (!this.ctx?.hasUI) return;
    this.ask("status", { entries: cacheEntries(this.ctx) }).catch((error) => this.failed(error));
    this.idle.check("opened");
  }

  say(text, level = "info") {
    if (!text || !this.ctx) return;
    if (this.ctx.hasUI) this.ctx.ui.notify(text, level);
    else if (this.isMain) process.stderr.write(`${text}\n`);
  }

  warn(text, kind = text) {
    if (this.#told.has(kind)) return;
    this.#told.add(kind);
    this.say(`Better Compact: ${text}`, "warning");
  }

  /** While Python is out of reach every call fails, and that is said once. */
  failed(error, text = error.message) {
    if (!error.isUnreachable) return this.warn(text);
    const meanwhile = "Until then requests go out with the last valid plan, or unchanged.";
    this.warn(`${error.message} Run \`better-compact doctor\`. ${meanwhile}`, "unreachable");
  }

  #show(result) {
    if (!result || !this.ctx) return result;
    if (this.ctx.hasUI && result.status !== this.status) {
      this.ctx.ui.setStatus("better-compact", (this.status = result.status) ?? undefined);
    }
    if (this.ctx.hasUI && result.meter !== this.meter) {
      this.ctx.ui.setStatus("better-compact-meter", (this.meter = result.meter) ?? undefined);
    }
    clearTimeout(this.#redraw);
    if (this.ctx.hasUI && result.redraw) this.#redraw = setTimeout(() => this.#glance(), result.redraw * 1000).unref();
    for (const warning of result.warnings ?? []) this.warn(warning);
    this.host.noted?.(result);
    return result;
  }

  /** Counts the cache's time down. A failure is told by the next call that matters. */
  async #glance() {
    try {
      this.#show(await this.call("glance", { entries: cacheEntries(this.ctx) }));
    } catch {}
  }

  #params(more) {
    const { cwd, model, sessionManager } = this.ctx;
    const { provider, id, contextWindow, promptCache } = model ?? {};
    return {
      // Some ways of branching change the id and fire no event.
      session: (this.session = sessionManager.getSessionId()),
      source: sessionManager.getSessionFile(),
      project: cwd,
      now: Date.now(),
      printing: !this.ctx.hasUI,
      model: { provider, id, contextWindow, promptCache },
      ...this.host.facts(this.ctx),
      ...more,
    };
  }
}
