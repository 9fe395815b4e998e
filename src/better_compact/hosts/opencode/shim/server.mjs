// OpenCode 1's hooks, each handed on to Python. A hook that throws fails the person's turn.
import { Bridge } from "./bridge.mjs";
import { Handovers, PROGRESS_SHOWN } from "./handover.mjs";
import installed from "./installed.mjs";
import { OpenCode, data, isSameModel, modelOf, view } from "./opencode.mjs";
import { AGENT, DEFINITION, Scratch } from "./scratch.mjs";
import { setup } from "./v2-server.mjs";

const COMMAND = "better-compact";
const AFFINITY_HEADERS = ["x-session-affinity", "X-Session-Id"];
const recall = { ...installed.recall, name: installed.recallName };

const lastReplyIn = (messages) => messages.findLast(({ info }) => info.role === "assistant")?.info.id;

async function server(context) {
  const opencode = new OpenCode(context);
  const { client, project } = opencode;
  const scratch = new Scratch(client);
  const handovers = new Handovers();
  /**
   * For each session: its `model`, the `variants` by effort, whether its last request `reached` Python,
   * the provider's `refusal` of it, the idle `timer`, and whether OpenCode is `summarizing` it.
   */
  const states = new Map();
  const state = (id) => states.get(id) ?? states.set(id, {}).get(id);
  const told = new Set();
  let disposed = false;

  const bridge = new Bridge(installed, {
    view,
    onProblem: (text) => opencode.warn(text),
    handlers: {
      summarize(request, signal) {
        const { model, variants } = state(request.session);
        return scratch.summarize(request, model, variants?.[request.effort] ?? undefined, signal);
      },
      async repeat({ session, messages, progress }, signal) {
        const last = handovers.requestAfter(session, lastReplyIn(messages));
        const request = { session, messages: last ? [...last, messages.at(-1)] : messages };
        const parent = await opencode.session(session);
        opencode.print(progress, process.stderr);
        const showProgress = () => opencode.show({ message: progress, variant: "info", duration: PROGRESS_SHOWN });
        return handovers.write(session, signal, showProgress, (either) => scratch.repeat(request, parent, either));
      },
    },
  });

  const safely =
    (hook) =>
    async (...given) => {
      try {
        if (!disposed) await hook(...given);
      } catch (error) {
        if (!disposed && !told.has(error.message)) opencode.warn(`${error.message} OpenCode goes on as usual.`);
        told.add(error.message);
      }
    };

  async function beforeRequest(messages, session) {
    const model = modelOf(messages);
    const refusal = isSameModel(model, state(session).model) ? state(session).refusal : undefined;
    const held = Object.assign(state(session), { model, refusal: undefined });
    handovers.expect(session);
    const facts = await opencode.facts(session, held.model);
    const { messages: outgoing, result } = await bridge.transform("prepare", { ...facts, refusal }, messages);
    Object.assign(held, { reached: Boolean(result), variants: result?.variants ?? held.variants });
    opencode.relay(result);
    const prompt = result?.hide_recall && messages.findLast(({ info }) => info.role === "user");
    if (prompt) prompt.info.tools = { ...prompt.info.tools, [recall.name]: false };
    scratch.sweep((sessions) => bridge.call("leftovers", { sessions }));
    handovers.remember(session, lastReplyIn(outgoing), [...outgoing]);
    return outgoing;
  }

  async function beforeScratchRequest(messages, session) {
    const request = scratch.requests.get(session);
    if (messages.length > 1) await scratch.stop(session);
    if (request.tools) messages[0].info.tools = request.tools;
    return request.messages ?? messages;
  }

  async function beforeNativeSummary(messages, session) {
    const [providerID, ...rest] = opencode.config.agent?.compaction?.model?.split("/") ?? [];
    const model = providerID ? { providerID, modelID: rest.join("/") } : modelOf(messages);
    const facts = await opencode.facts(session, model);
    const result = await bridge.call("native_input", { ...facts, messages: messages.map(view) });
    opencode.relay(result);
    return result.messages ?? messages;
  }

  /** A call between requests, with the history as the next request would have it. */
  async function withHistory(method, session, params) {
    const [info, stored] = await Promise.all([
      opencode.session(session),
      data(client.session.messages({ path: { id: session } })),
    ]);
    const outline = stored.map((each) => view({ ...each, parts: each.parts.filter((p) => p.type === "compaction") }));
    const messages = (await bridge.call("in_context", { outline, revert: info.revert })).map((at) => stored[at]);
    const facts = await opencode.facts(session, modelOf(messages));
    const result = await bridge.sync(method, { ...facts, ...params, busy: await opencode.isBusy(session) }, messages);
    opencode.relay(result);
    return result;
  }

  const whileIdle = safely(async (session) => {
    const held = states.get(session);
    if (!held?.reached) return;
    let result = await bridge.call("idle", await opencode.facts(session, held.model));
    opencode.relay(result);
    if (result.due) result = await withHistory("idle", session);
    clearTimeout(held.timer);
    if (result.wait && !disposed) held.timer = setTimeout(whileIdle, result.wait * 1000, session).unref();
  });

  async function answer(session, text) {
    const { agent, model, revert } = await opencode.session(session);
    // A stored message would give a running turn one more request, and would make an undo final.
    if (revert || (await opencode.isBusy(session))) return opencode.toast(text, "info", 15_000);
    opencode.print(text);
    const body = {
      noReply: true,
      parts: [{ type: "text", text, ignored: true }],
      agent,
      model: model && { providerID: model.providerID, modelID: model.id },
      variant: model?.variant === "default" ? undefined : model?.variant,
    };
    await data(client.session.prompt({ path: { id: session }, body }));
  }

  return {
    config: safely(async (config) => {
      opencode.config = config;
      (config.agent ??= {})[AGENT] = { ...DEFINITION };
      const started = await bridge.call("start", { project }, { deadline: 10_000 }).catch(() => ({ commands: true }));
      const description = installed.commandDescription;
      if (started.commands) (config.command ??= {})[COMMAND] = { template: "Better Compact", description };
    }),

    "chat.message": safely(async ({ sessionID }, { message }) => {
      if (scratch.requests.has(sessionID)) return;
      const facts = await opencode.facts(sessionID, message.model);
      // The request that follows reports any failure.
      const result = await bridge.call("prompt", facts).catch(() => {});
      opencode.relay(result);
      const before = states.get(sessionID)?.model;
      const isNewModel = before && !isSameModel(before, message.model);
      if (result?.goes_first) await opencode.pauseOwnCompaction(isNewModel);
    }),

    "experimental.chat.messages.transform": safely(async (_, { messages }) => {
      opencode.resumeOwnCompaction();
      const session = messages[0]?.info.sessionID;
      const isScratch = scratch.requests.has(session);
      if (!session || (!isScratch && messages[0].info.agent === AGENT)) return;
      const before = isScratch ? beforeScratchRequest : state(session).summarizing ? beforeNativeSummary : beforeRequest;
      const outgoing = await before(messages, session);
      // OpenCode ignores a new array.
      if (outgoing === messages) return;
      messages.length = 0;
      for (const message of outgoing) messages.push(message);
    }),

    async "experimental.session.compacting"({ sessionID }) {
      if (scratch.requests.has(sessionID)) await scratch.stop(sessionID);
      // The transform hook is called next, with nothing to tell it from a request.
      state(sessionID).summarizing = true;
    },

    "experimental.chat.system.transform": safely(({ sessionID }, { system }) => {
      const request = scratch.requests.get(sessionID);
      const at = request ? system.findIndex((text) => text.startsWith(DEFINITION.prompt)) : -1;
      // The project's instructions are for the agent, and would be paid for with each summary.
      if (at >= 0) system[at] = request.system;
    }),

    async "chat.params"({ sessionID, agent }, output) {
      if (agent === "compaction") state(sessionID).summarizing = false;
      const request = scratch.requests.get(sessionID);
      request?.signal.throwIfAborted();
      if (request && output.maxOutputTokens > request.max_tokens) output.maxOutputTokens = request.max_tokens;
      // OpenAI finds a cache by a key, which OpenCode takes from the session's id.
      for (const [name, value] of Object.entries(request?.messages ? output.options : {})) {
        if (value === sessionID) output.options[name] = request.session;
      }
    },

    async "chat.headers"({ sessionID, model }, { headers }) {
      const request = scratch.requests.get(sessionID);
      if (!request?.messages) return;
      // A gateway sends each session to the machine that has its cache.
      const own = model.providerID.startsWith("opencode") ? ["x-opencode-session"] : AFFINITY_HEADERS;
      const others = Object.keys(headers).filter((name) => headers[name] === sessionID);
      for (const name of ["x-opencode-session-id", ...own, ...others]) headers[name] = request.session;
    },

    async "tool.execute.before"({ sessionID }) {
      const request = scratch.requests.get(sessionID);
      if (!request) return;
      request.hasCalled = true;
      request.stop();
      throw new Error("A hand-over note runs no tool.");
    },

    async "command.execute.before"({ command, sessionID, arguments: words }) {
      if (command !== COMMAND) return;
      handovers.expect(sessionID);
      const { text } = await withHistory("command", sessionID, { arguments: words }).catch((error) => ({
        text: `Better Compact failed: ${error.message}`,
      }));
      await safely(answer)(sessionID, text);
      // Nothing else keeps OpenCode from sending a command to the model.
      throw new Error("Better Compact has answered this command.");
    },

    event: safely(async ({ event: { type, properties } }) => {
      const session = properties?.sessionID ?? properties?.info?.id;
      const status = type === "session.status" && properties.status.type;
      if (status === "idle") handovers.cancel(session);
      if (!states.has(session)) return;
      if (type === "session.error") state(session).refusal ??= properties.error?.data?.message;
      if (status || type === "session.deleted") clearTimeout(states.get(session).timer);
      if (status === "idle") {
        state(session).summarizing = false;
        await whileIdle(session);
      } else if (type === "session.deleted") {
        states.delete(session);
        bridge.forget(session);
      }
    }),

    tool: {
      [recall.name]: {
        description: recall.description,
        args: recall.parameters.properties,
        async execute(given, { sessionID, abort }) {
          const params = { session: sessionID, project, arguments: given };
          const { text, images } = await bridge.call("recall", params, { signal: abort });
          const attachments = images.map(({ mimeType, data }) => ({
            type: "file",
            mime: mimeType,
            url: `data:${mimeType};base64,${data}`,
          }));
          return { output: text, attachments };
        },
      },
    },

    // OpenCode would call every argument required.
    "tool.definition": safely(({ toolID }, output) => {
      if (toolID === recall.name) output.jsonSchema = recall.parameters;
    }),

    async dispose() {
      disposed = true;
      for (const { timer } of states.values()) clearTimeout(timer);
      bridge.close();
      await Promise.race([scratch.settled(), new Promise((resolve) => setTimeout(resolve, 5_000).unref())]);
    },
  };
}

// Version 1 calls `server`, and version 2 calls `setup`.
export default { id: "better-compact", server, setup };
