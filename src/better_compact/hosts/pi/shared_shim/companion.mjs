// One session's link to Python: the calls that both hosts make, and showing what comes back.
import { Bridge } from "./bridge.mjs";
import { cacheEntries, IdleWatch } from "./idle.mjs";
import installed from "./installed.mjs";
import { LastRequest, writeNote } from "./note.mjs";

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
  const repeat = (request, signal) => {
    const { ctx, host } = serving(request.session);
    return writeNote(ctx, request.progress, signal, (either) => host.repeat(ctx, request, either));
  };
  return (shared.bridge ??= new Bridge(installed, {
    handlers: { summarize: relay("summarize"), recordedRefs: relay("recordedRefs"), repeat },
    onProblem: (text, { session }, error) => serving(session)?.failed(error, text),
    view: withoutDetails,
  }));
}

export class Companion {
  /** The latest context, or none while another copy of the shim serves the session or it is closed. */
  ctx = null;
  session = null;
  idle = new IdleWatch(this);
  lastRequest = new LastRequest();
  #manager;
  #redraw;
  #lastReply;
  #told = new Set();
  /** The sessions that Python has heard of, and that the host does not save. */
  #unsaved = new Set();

  /** `host` holds the differences: `facts`, `history`, `summarize`, `repeat`, `returnToEditor`, `failRun`, `noted`. */
  constructor(api, host) {
    this.api = api;
    this.host = host;
    // Oh My Pi keeps no entry for a request that was too long.
    this.on("message_end", ({ message }) => void (message.role === "assistant" && (this.#lastReply = message)));
  }

  /** False if another copy has the session. */
  open(ctx) {
    if ((companionOf(ctx) ?? this) !== this) return false;
    // Subagents run in the same process, and have no screen or exit code of their own.
    this.isMain ??= shared.companions.size === 0;
    this.idle.stop();
    if (this.session) sharedBridge().forget(this.session);
    if (this.session !== ctx.sessionManager.getSessionId()) this.#endUnsaved();
    shared.companions.set((this.#manager = ctx.sessionManager), this);
    this.ctx = ctx;
    this.session = ctx.sessionManager.getSessionId();
    return true;
  }

  /** After a reload the same session opens again. */
  async close({ reason } = {}) {
    if (!this.ctx) return;
    clearTimeout(this.#redraw);
    this.idle.stop();
    shared.companions.delete(this.#manager);
    sharedBridge().forget(this.session);
    this.ctx = this.session = null;
    if (this.#unsaved.size && reason !== "reload") await this.#endUnsaved();
    if (!shared.companions.size) sharedBridge().close();
  }

  /** Python erases their archives. If it cannot now, it does at its next start. */
  #endUnsaved() {
    const ending = [...this.#unsaved].map((session) => sharedBridge().call("end", { session }));
    this.#unsaved.clear();
    return Promise.allSettled(ending);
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

  /** After an `ask` that was answered with patches. */
  patchedHistory() {
    return sharedBridge().patched(this.session, this.host.history(this.ctx));
  }

  async prepare(messages, params) {
    const options = { signal: this.ctx.signal };
    const outgoing = await sharedBridge().transform("prepare", this.#params(params), messages, options);
    this.#show(outgoing.result);
    if (this.ctx && !this.ctx.isIdle()) this.lastRequest.expect();
    return outgoing;
  }

  /** Cuts if the cache has expired. */
  compact() {
    return this.ask("compact");
  }

  command(name, words) {
    return this.ask("command", { name, arguments: words, busy: !this.ctx.isIdle() }, { deadline: LONG_DEADLINE });
  }

  /** After the session, its branch or its model has changed. */
  refresh() {
    this.lastRequest.forget();
    if (!this.ctx?.hasUI) return;
    this.ask("status").catch((error) => this.failed(error));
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
      this.#show(await this.call("glance"));
    } catch {}
  }

  #params(more) {
    const { cwd, model, sessionManager } = this.ctx;
    const { api, provider, id, contextWindow, promptCache } = model ?? {};
    // Some ways of branching change the id and fire no event.
    this.session = sessionManager.getSessionId();
    const source = sessionManager.getSessionFile();
    if (!source) this.#unsaved.add(this.session);
    return {
      session: this.session,
      source,
      isUnsaved: !source,
      project: cwd,
      now: Date.now(),
      printing: !this.ctx.hasUI,
      model: { api, provider, id, contextWindow, promptCache },
      speed: this.lastRequest.speed,
      entries: cacheEntries(this.ctx),
      refusal: this.#lastReply?.model === id ? this.#lastReply?.errorMessage : undefined,
      ...this.host.facts(this.ctx),
      ...more,
    };
  }
}
