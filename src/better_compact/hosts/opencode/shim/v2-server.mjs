// OpenCode 2's hooks, each handed on to Python. A hook that throws fails the person's turn.
import { appendFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { Bridge } from "./bridge.mjs";
import installed from "./installed.mjs";
import { SideQuestions } from "./v2-handover.mjs";
import { Limits } from "./v2-limits.mjs";
import { forModel, grouped, ungrouped } from "./v2-messages.mjs";
import { RPC } from "./v2-rpc.mjs";

const TURN_ENDS = /^session\.execution\.(succeeded|failed|interrupted)$/;
const TIME_TO_SHOW = 2_000;
const recall = { ...installed.recall, name: installed.recallName };

const isSame = (model, other) => model?.providerID === other.providerID && model?.id === other.id;

/** Plugins cannot write to OpenCode's log, so ours lies beside it. */
function log(text) {
  const data = process.env.XDG_DATA_HOME || join(homedir(), ".local/share");
  const line = `${new Date().toISOString()} ${text}\n`;
  appendFile(join(data, "opencode/log/better-compact.log"), line, { mode: 0o600 }).catch(() => {});
}

export async function setup(opencode) {
  const project = opencode.location.directory;
  /**
   * For each session: its `model`, the `variants` by effort, whether its last request `reached` Python,
   * when its history was last sent outside a turn (`repeatedAt`), and the idle `timer`.
   */
  const states = new Map();
  const state = (id) => states.get(id) ?? states.set(id, {}).get(id);
  const told = new Set();
  const unshown = new Map();
  const ended = new AbortController();
  const handovers = new SideQuestions(opencode.session);
  const limits = new Limits(opencode.model);

  const bridge = new Bridge(installed, {
    onProblem: (text, { session }) => warn(session, text),
    handlers: {
      async summarize({ session, system, prompt, effort }) {
        const { model, variants } = state(session);
        const lent = { ...model, variant: variants?.[effort] ?? undefined };
        return opencode.generate.text({ prompt: `${system}\n\n${prompt}`, model: lent });
      },
      repeat: (request, signal) =>
        handovers.repeat(request, signal, (progress) => say(request.session, request.progress, { variant: "info", progress })),
    },
  });

  const rpc = await opencode.rpc.register(RPC, {
    dialog: () => bridge.call("dialog", { project }),
    save: (row) =>
      bridge.call("save", { ...row, project }).then(
        (text) => ({ text, variant: "success" }),
        (error) => ({ text: error.message, variant: "error" }),
      ),
    glance: async ({ session, model }) => bridge.call("glance", await facts(session, model)),
    shown: async ({ id }) => (unshown.get(id)?.(true), {}),
    cancel: async ({ session }) => (handovers.cancel(session), {}),
  });

  const say = (session, text, more) => rpc.events.emit("said", { session, text, ...more }).catch(() => {});

  function warn(session, text) {
    log(`${session} ${text}`);
    say(session, text, { variant: "warning" });
  }

  function relay(session, result) {
    // Each toast replaces the one before it.
    if (result?.warnings?.length) warn(session, [result.notice, ...result.warnings].filter(Boolean).join("\n"));
    else if (result?.notice) say(session, result.notice, { variant: "info" });
    if (result?.log) log(`${session} request ${JSON.stringify(result.log)}`);
  }

  const safely = (hook) => async (event) => {
    try {
      if (!ended.signal.aborted) await hook(event);
    } catch (error) {
      if (!told.has(error.message)) warn(event.sessionID, `${error.message} OpenCode goes on as usual.`);
      told.add(error.message);
    }
  };

  /** What each call about a session tells Python. A model's settings hold its key, and stay here. */
  async function facts(session, { providerID, id, variant } = {}) {
    const [info, models] = await Promise.all([opencode.session.get({ sessionID: session }), opencode.model.list()]);
    const known = models.data.find((model) => model.providerID === providerID && model.id === id);
    const model = {
      provider: providerID,
      id,
      variant,
      name: known?.modelID,
      sdk: known?.package,
      limit: limits.real(providerID, id) ?? known?.limit,
      variants: known?.variants.map((each) => each.id),
      speed: String(known?.body?.speed ?? known?.body?.service_tier ?? ""),
      cacheTtl: known?.settings?.cache?.ttl,
    };
    const busy = info.time.busy > (info.time.idle ?? 0);
    return { session, project, version: 2, parent: info.parentID, model, busy, repeatedAt: state(session).repeatedAt };
  }

  /** Sends a request's messages as Python's answer has them. */
  async function rewrite(method, event, params) {
    const { sessionID, messages } = event;
    const [about, stored] = await Promise.all([facts(sessionID, event.model), opencode.session.context({ sessionID })]);
    const groups = grouped(messages, stored);
    const errors = stored.flatMap(({ model, error }) => (error?.message && isSame(model, event.model) ? [error.message] : []));
    const { messages: outgoing, result } = await bridge.transform(method, { ...about, errors, ...params }, groups);
    if (outgoing !== groups) event.messages = ungrouped(outgoing, messages);
    if (result?.hide_recall) delete event.tools[recall.name];
    relay(sessionID, result);
    return result;
  }

  /** A call between requests, with the history as the next request would have it. */
  async function withHistory(method, sessionID, params) {
    const [info, stored] = await Promise.all([
      opencode.session.get({ sessionID }),
      opencode.session.context({ sessionID }),
    ]);
    const undone = stored.findIndex(({ id }) => id === info.revert?.messageID);
    const messages = undone < 0 ? stored : stored.slice(0, undone);
    const replied = messages.findLast(({ type }) => type === "assistant");
    const model = info.model ?? replied?.model ?? (await opencode.model.default()).data ?? undefined;
    const about = await facts(sessionID, model);
    const result = await bridge.sync(method, { ...about, ...params }, forModel(messages, model));
    relay(sessionID, result);
    return result;
  }

  async function lastReplyOf(sessionID) {
    return (await opencode.session.context({ sessionID })).findLast(({ type }) => type === "assistant");
  }

  const whileIdle = safely(async ({ sessionID }) => {
    const held = states.get(sessionID);
    if (!held?.reached) return;
    let result = await bridge.call("idle", await facts(sessionID, held.model));
    relay(sessionID, result);
    if (result.due) result = await withHistory("idle", sessionID);
    clearTimeout(held.timer);
    if (result.wait) held.timer = setTimeout(whileIdle, result.wait * 1000, { sessionID }).unref();
  });

  async function answer({ sessionID, prompt }) {
    handovers.expect(sessionID);
    const { text } = await withHistory("command", sessionID, { arguments: prompt.text }).catch((error) => ({
      text: `Better Compact failed: ${error.message}`,
    }));
    const id = crypto.randomUUID();
    const wasShown = await new Promise((resolve) => {
      unshown.set(id, resolve);
      setTimeout(resolve, TIME_TO_SHOW, false).unref();
      say(sessionID, text, { id });
    });
    unshown.delete(id);
    // The model is sent every stored message. So an error is the only way to a client that lacks our dialog.
    if (!wasShown) throw new Error(text);
  }

  await opencode.session.hook(
    "prompt",
    safely(async ({ sessionID }) => {
      const { model } = await opencode.session.get({ sessionID });
      const before = states.get(sessionID)?.model ?? (await lastReplyOf(sessionID))?.model;
      if (!model || !before || isSame(model, before)) return;
      const about = await facts(sessionID, model);
      // The request that follows reports any failure.
      const result = await bridge.call("prompt", about).catch(() => {});
      relay(sessionID, result);
      if (result?.goes_first) await limits.lift(sessionID, about.model);
    }),
  );

  await opencode.session.hook(
    "context",
    safely(async (event) => {
      const held = Object.assign(state(event.sessionID), { model: event.model });
      clearTimeout(held.timer);
      await limits.restore(event.sessionID);
      const result = await handovers.during(event, () => rewrite("prepare", event));
      Object.assign(held, { reached: Boolean(result), variants: result?.variants ?? held.variants });
    }),
  );

  // A side question, or a request that keeps the cache warm, has to start as the turn's requests do.
  await opencode.session.hook(
    "generate",
    safely(async (event) => {
      if (handovers.fillIn(event)) return;
      await rewrite("replay", event);
      state(event.sessionID).repeatedAt = Date.now() / 1000;
    }),
  );

  await opencode.session.hook(
    "compaction",
    safely((event) => rewrite("replay", event, { summarizing: true })),
  );

  await opencode.tool.transform((tools) =>
    tools.add({
      name: recall.name,
      description: recall.description,
      input: recall.parameters,
      // Otherwise the model could call it only from a script.
      options: { codemode: false },
      async execute(given, { sessionID, signal }) {
        const params = { session: sessionID, project, arguments: given };
        const { text, images } = await bridge.call("recall", params, { signal });
        const files = images.map(({ mimeType: mime, data }) => ({ type: "file", mime, uri: `data:${mime};base64,${data}` }));
        return { content: [{ type: "text", text }, ...files] };
      },
    }),
  );

  const started = await bridge.call("start", { project }, { deadline: 10_000 }).catch(() => ({ commands: true }));
  const command = { name: "better-compact", description: installed.commandDescription, execute: answer };
  if (started.commands) await opencode.command.transform((commands) => commands.add(command));

  (async () => {
    for await (const { type, data } of opencode.event.subscribe({ signal: ended.signal })) {
      if (TURN_ENDS.test(type)) limits.restore(data.sessionID);
      if (!states.has(data?.sessionID)) continue;
      if (TURN_ENDS.test(type)) {
        handovers.cancel(data.sessionID);
        whileIdle(data);
      }
      if (type !== "session.deleted") continue;
      clearTimeout(states.get(data.sessionID).timer);
      states.delete(data.sessionID);
      bridge.forget(data.sessionID);
    }
  })().catch(() => {});

  return () => {
    ended.abort();
    for (const { timer } of states.values()) clearTimeout(timer);
    bridge.close();
  };
}
