// Better Compact for Oh My Pi.
import { completeSimple } from "@oh-my-pi/pi-ai";
import { withMarkedTail } from "./cache-marker.mjs";
import { addCommand, addCommands, addRecallTool, saving } from "./commands.mjs";
import { Companion } from "./companion.mjs";
import { History, isOurs, matches } from "./history.mjs";
import { Hooks } from "./hooks.mjs";
import installed from "./installed.mjs";
import { summaryAnswer, summaryCall } from "./side-model.mjs";

const ENTRY_TYPE = "better-compact";
const NOT_A_MESSAGE = /^\s*[/!$]/;

export default function betterCompact(api) {
  const history = new History(api.pi.buildSessionContext);
  let owner;
  let reason = "manual";
  let hasTool = false;

  const companion = new Companion(api, {
    facts: (ctx) => factsOf(api, ctx),
    history: (ctx) => history.whole(ctx),
    // The editor is cleared after the `input` event.
    returnToEditor: (ctx, text) => setTimeout(() => ctx.ui.setEditorText(text)),
    // A print run takes no notice of `process.exitCode`, and has no way to hold a prompt.
    failRun: () => companion.isMain && process.exit(1),
    recordedRefs: (ctx) => ctx.sessionManager.getEntries().flatMap((e) => (e.customType === ENTRY_TYPE && e.data) || []),
    noted({ entry, status }) {
      if (entry) api.appendEntry(ENTRY_TYPE, entry);
      if (status && !pruning.active) setPruning(true);
    },
    async summarize({ model, modelRegistry }, request, signal) {
      const { messages, options } = summaryCall(api, model, request, signal);
      const apiKey = await modelRegistry.getApiKey(model, request.session);
      return summaryAnswer(await completeSimple(model, { systemPrompt: [request.system], messages }, { ...options, apiKey }));
    },
  });

  const pruning = new Hooks(companion, {
    async context(event, ctx) {
      const whole = history.expanded(ctx, event.messages);
      const { messages, result } = await companion.prepare(whole, { expanded: whole !== event.messages });
      // Oh My Pi overwrites old results in its own file, so they are archived while the model answers.
      if (result) companion.call("archive").catch((error) => error.code === "failed" && companion.warn(error.message));
      return result || messages !== whole ? { messages } : undefined;
    },
    before_provider_request: ({ payload }, ctx) =>
      ctx.model?.api === "anthropic-messages" && Array.isArray(payload?.messages) ? withMarkedTail(payload) : undefined,
  });

  const answering = new Hooks(companion, {
    async session_before_compact({ preparation, branchEntries, customInstructions, signal }) {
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
    },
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
      const hooks = await companion.call("hooks", { owner });
      owner = hooks.owner;
      answering.set(hooks.answers);
      await setPruning(hooks.prunes);
    } catch (error) {
      companion.failed(error);
    }
  }

  async function open(_, ctx) {
    if (!companion.open(ctx)) return;
    owner = undefined;
    await chooseHooks();
    companion.refresh();
  }

  api.on("session_start", open);
  api.on("session_switch", open);
  api.on("session_branch", open);
  api.on("session_shutdown", () => companion.close());
  companion.on("session_tree", () => companion.refresh());
  companion.on("agent_end", () => void companion.idle.check());
  // The compaction event does not say why it came.
  companion.on("auto_compaction_start", (event) => void (reason = event.reason));
  companion.on("auto_compaction_end", () => void (reason = "manual"));

  // `input` fires only in the terminal, and for commands too. Every prompt passes the event after it.
  companion.on("input", async (event) =>
    !NOT_A_MESSAGE.test(event.text) && (await companion.idle.holds(event)) ? { handled: true } : undefined,
  );
  companion.on("before_agent_start", async ({ prompt }, ctx) => {
    await chooseHooks();
    const error = await companion.idle.beforeMessage(false);
    if (error && companion.isMain && !ctx.hasUI) companion.idle.hold(error, prompt, 0);
    else if (error) companion.warn(`Idle compaction failed. ${error.message}`);
  });

  addCommands(api);
  const modes = ["better-compact", "omp"];
  addCommand(api, "better-compact-mode", "Choose who compacts new sessions", saving("omp_compaction_owner"), modes);
}

function factsOf(api, ctx) {
  const { settings, getAgentDir } = api.pi;
  const { enabled, thresholdTokens, thresholdPercent, reserveTokens } = settings.getGroup("compaction");
  const retention = settings.get("providers.cacheRetention");
  const active = new Set(api.getActiveTools());
  const tools = api.getAllTools().filter((tool) => active.has(tool.name));
  return {
    agentDir: getAgentDir(),
    compaction: { enabled, thresholdTokens, thresholdPercent, reserveTokens },
    fixed: [...ctx.getSystemPrompt(), tools.map((tool) => tool.description).join("\n")],
    retention: retention === "auto" ? process.env.PI_CACHE_RETENTION : retention,
    oauth: Boolean(ctx.model && ctx.modelRegistry.isUsingOAuth(ctx.model)),
    server: process.env.ANTHROPIC_BASE_URL || ctx.model?.baseUrl,
    // A call of ours would not pass through Oh My Pi's masking of secrets.
    private: Boolean(settings.get("secrets.enabled")),
  };
}

const toggled = (names, name, present) => [...names.filter((each) => each !== name), ...(present ? [name] : [])];
