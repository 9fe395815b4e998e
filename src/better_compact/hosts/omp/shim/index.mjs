// Better Compact for Oh My Pi.
import { completeSimple } from "@oh-my-pi/pi-ai";
import { withMarkedTail } from "./cache-marker.mjs";
import { addCommand, addCommands, addRecallTool, saving } from "./commands.mjs";
import { Companion } from "./companion.mjs";
import { History, isOurs, matches } from "./history.mjs";
import { Hooks, patiently } from "./hooks.mjs";
import installed from "./installed.mjs";
import { Repeater } from "./repeat.mjs";
import { settingsReader } from "./settings.mjs";
import { summaryAnswer, summaryCall } from "./side-model.mjs";

const ENTRY_TYPE = "better-compact";
const COMPACTION_KEYS = ["enabled", "thresholdTokens", "thresholdPercent", "reserveTokens"];
const NOT_A_MESSAGE = /^\s*[/!$]/;

export default function betterCompact(api) {
  const history = new History(api.pi.buildSessionContext);
  const repeater = new Repeater();
  let owner;
  let reason = "manual";
  let hasTool = false;
  let setting;
  /** Why nothing is done in this version of Oh My Pi, if that is so. */
  let unsupported;

  const companion = new Companion(api, {
    facts(ctx) {
      if (unsupported) throw new Error(unsupported);
      // After a restart its first request to a Responses API lacks the reasoning that the last one had.
      const isAsBefore = companion.lastRequest.isKnown || !ctx.model?.api.endsWith("responses");
      return { ...factsOf(api, ctx, setting), repeats: isAsBefore && Boolean(sessionOf(api, ctx)?.runEphemeralTurn) };
    },
    history: (ctx) => history.whole(ctx),
    // The editor is cleared after the `input` event.
    returnToEditor: (ctx, text) => setTimeout(() => ctx.ui.setEditorText(text)),
    // A print run takes no notice of `process.exitCode`, and has no way to hold a prompt.
    failRun: () => companion.isMain && process.exit(1),
    recordedRefs: (ctx) => ctx.sessionManager.getEntries().flatMap((e) => (e.customType === ENTRY_TYPE && e.data) || []),
    noted({ entry, status, queued }) {
      if (entry) api.appendEntry(ENTRY_TYPE, entry);
      if ((status || queued) && !pruning.active) setPruning(true);
    },
    async summarize({ model, modelRegistry }, request, signal) {
      const { messages, options } = summaryCall(api, model, request, signal);
      const apiKey = await modelRegistry.getApiKey(model, request.session);
      const context = { systemPrompt: [request.system], messages };
      // Copilot bills each request that the person starts.
      return summaryAnswer(await completeSimple(model, context, { ...options, apiKey, initiatorOverride: "agent" }));
    },
    repeat(ctx, request, signal) {
      // A session that has never been cut may have no hooks yet.
      const wasActive = pruning.active;
      pruning.set(true);
      return repeater.send(sessionOf(api, ctx), request, signal).finally(() => pruning.set(wasActive));
    },
  });

  const pruning = new Hooks(companion, {
    context: patiently(
      async (event, ctx) => {
        const repeated = repeater.messagesFor(event.messages);
        if (repeated) return { messages: repeated };
        const whole = history.expanded(ctx, event.messages);
        const { messages, result } = await companion.prepare(whole, { expanded: whole !== event.messages });
        // Oh My Pi overwrites old results in its own file, so they are archived while the model answers.
        if (result) companion.call("archive").catch((error) => error.code === "failed" && companion.warn(error.message));
        return result || messages !== whole ? { messages } : undefined;
      },
      (event) => event.messages,
    ),
    before_provider_request({ payload }, ctx) {
      const isAnthropic = ctx.model?.api === "anthropic-messages" && Array.isArray(payload?.messages);
      const marked = isAnthropic ? withMarkedTail(payload) : payload;
      if (repeater.isSending) return companion.lastRequest.withQuestionOf(marked);
      companion.lastRequest.saw(marked);
      return marked;
    },
  });

  const answering = new Hooks(companion, {
    session_before_compact: patiently(async ({ preparation, branchEntries, customInstructions, signal }) => {
      const native = branchEntries.findLast((entry) => entry.type === "compaction" && !isOurs(entry));
      const earlier = { preserveData: { snapcompact: { ...native?.preserveData?.snapcompact, frames: undefined } } };
      try {
        const params = { reason, earlier, instructions: customInstructions };
        const { answer } = await companion.ask("host_compaction", params, { signal });
        if (!answer?.compaction) return answer;
        const { firstKept, ...entry } = answer.compaction;
        const firstKeptEntryId = branchEntries.find((each) => matches(each.message, firstKept)).id;
        return { compaction: { ...entry, firstKeptEntryId, tokensBefore: preparation.tokensBefore } };
      } catch (error) {
        if (!signal.aborted) companion.warn(`${error.message} Oh My Pi's own compaction runs instead.`);
      }
    }),
  });

  async function setPruning(active) {
    if (active === pruning.active) return;
    pruning.set(active);
    if (active && !hasTool) addRecallTool(api);
    else await api.setActiveTools(toggled(api.getActiveTools(), installed.recallName, active));
    hasTool = true;
  }

  async function chooseHooks() {
    try {
      goFirst(api, companion.ctx);
      const hooks = await companion.call("hooks", { owner });
      owner = hooks.owner;
      answering.set(hooks.answers);
      await setPruning(hooks.prunes);
    } catch (error) {
      companion.failed(error);
    }
  }

  async function whyUnsupported(ctx) {
    try {
      setting ??= await settingsReader(api.pi);
      factsOf(api, ctx, setting);
      history.whole(ctx);
    } catch (error) {
      const cause = `Oh My Pi ${api.pi.VERSION} lacks something that is needed (${error.message.split("\n")[0]})`;
      return `${cause}, so it runs as it would alone. Upgrade Better Compact.`;
    }
  }

  const on = (event, handler) => companion.on(event, (...given) => (unsupported ? undefined : handler(...given)));

  async function open(_, ctx) {
    unsupported = await whyUnsupported(ctx);
    if (!companion.open(ctx)) return;
    if (unsupported) return companion.warn(unsupported);
    owner = undefined;
    await chooseHooks();
    companion.refresh();
  }

  api.on("session_start", open);
  api.on("session_switch", open);
  api.on("session_branch", open);
  api.on("session_shutdown", () => companion.close());
  on("session_tree", () => companion.refresh());
  on("agent_end", () => void companion.idle.check());
  // The compaction event does not say why it came.
  on("auto_compaction_start", (event) => void (reason = event.reason));
  on("auto_compaction_end", () => void (reason = "manual"));

  // `input` fires only in the terminal, and for commands too. Every prompt passes the event after it.
  on("input", async (event) =>
    !NOT_A_MESSAGE.test(event.text) && (await companion.idle.holds(event)) ? { handled: true } : undefined,
  );
  on("before_agent_start", async ({ prompt }, ctx) => {
    await chooseHooks();
    const error = await companion.idle.beforeMessage(false);
    if (error && companion.isMain && !ctx.hasUI) companion.idle.hold(error, prompt, 0);
    else if (error) companion.warn(`Idle compaction failed. ${error.message}`);
  });

  addCommands(api);
  const modes = ["better-compact", "omp"];
  addCommand(api, "better-compact-mode", "Choose who compacts new sessions", saving("omp_compaction_owner"), modes);
}

function sessionOf(api, ctx) {
  const agents = api.pi.AgentRegistry?.global().list() ?? [];
  return agents.find((agent) => agent.session?.sessionManager === ctx.sessionManager)?.session;
}

/** We put back what our entries cover. An extension that masks messages, and ran before us, would never see that. */
function goFirst(api, ctx) {
  const extensions = sessionOf(api, ctx)?.extensionRunner?.extensions ?? [];
  const at = extensions.indexOf(api.extension);
  if (at > 0) extensions.unshift(...extensions.splice(at, 1));
}

function factsOf(api, ctx, setting) {
  const retention = setting("providers.cacheRetention");
  const active = new Set(api.getActiveTools());
  const tools = api.getAllTools().filter((tool) => active.has(tool.name));
  return {
    agentDir: api.pi.getAgentDir(),
    compaction: Object.fromEntries(COMPACTION_KEYS.map((key) => [key, setting(`compaction.${key}`)])),
    fixed: [...ctx.getSystemPrompt(), tools.map((tool) => tool.description).join("\n")],
    retention: retention === "auto" ? process.env.PI_CACHE_RETENTION : retention,
    oauth: Boolean(ctx.model && ctx.modelRegistry.isUsingOAuth(ctx.model)),
    server: process.env.ANTHROPIC_BASE_URL || ctx.model?.baseUrl,
    // A call of ours would not pass through Oh My Pi's masking of secrets.
    private: Boolean(setting("secrets.enabled")),
  };
}

const toggled = (names, name, present) => [...names.filter((each) => each !== name), ...(present ? [name] : [])];
