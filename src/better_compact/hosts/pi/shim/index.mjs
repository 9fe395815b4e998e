// Better Compact for pi.
import { convertToLlm, getAgentDir } from "@earendil-works/pi-coding-agent";
import { addCommands, addRecallTool } from "./commands.mjs";
import { Companion } from "./companion.mjs";
import { summaryAnswer, summaryCall } from "./side-model.mjs";

export default function betterCompact(api) {
  // Oh My Pi also loads what is meant for pi, and has a shim of its own.
  if (api.pi) return;

  /** The last request's messages, as other extensions left them. */
  let seen = [];

  const companion = new Companion(api, {
    facts: (ctx) => ({
      agentDir: getAgentDir(),
      trusted: ctx.isProjectTrusted(),
      compaction: api.getSettings().compaction,
      oauth: Boolean(ctx.model && ctx.modelRegistry.isUsingOAuth(ctx.model)),
      retention: process.env.PI_CACHE_RETENTION,
    }),
    history: (ctx) => continued(seen, ctx.sessionManager.buildSessionProjection().messages),
    returnToEditor: (ctx, text) => ctx.ui.setEditorText(text),
    failRun: () => (process.exitCode = 1),
    async summarize({ model, modelRegistry }, request, signal) {
      const { messages, options } = summaryCall(api, model, request, signal);
      const reply = await ask(modelRegistry, model, { systemPrompt: request.system, messages }, options);
      return summaryAnswer(charged("better_compact_summary", model, reply));
    },
    async repeat({ model, modelRegistry }, { session, messages }, signal) {
      const { thinkingBudgets, transport, images } = api.getSettings();
      const level = api.getThinkingLevel();
      const context = { messages: convertToLlm(messages).map(images?.blockImages ? withoutImages : (each) => each) };
      const onPayload = (payload) => companion.lastRequest.withQuestionOf(payload);
      const reasoning = level === "off" ? undefined : level;
      const options = { signal, sessionId: session, reasoning, thinkingBudgets, transport, onPayload, maxRetries: 0 };
      return charged("better_compact_note", model, await ask(modelRegistry, model, context, options));
    },
  });

  function charged(kind, { provider, id }, reply) {
    if (companion.ctx && reply.usage?.totalTokens) api.appendUsage({ kind, provider, model: id, usage: reply.usage });
    return reply;
  }

  // Registered only now, since pi refuses a second copy's tool and renames both copies' commands.
  api.on("session_start", (_, ctx) => {
    if (!companion.open(ctx)) return;
    seen = [];
    addCommands(api);
    addRecallTool(api);
    companion.refresh();
  });
  api.on("session_shutdown", (event) => companion.close(event));
  companion.on("session_tree", () => companion.refresh());
  companion.on("session_compact", () => {
    seen = [];
    companion.refresh();
  });
  companion.on("model_select", () => companion.refresh());
  companion.on("agent_settled", () => void companion.idle.check());
  companion.on("cache_warming_decision", () => companion.call("warming").catch(() => undefined));
  companion.on("input", async (event) => ((await companion.idle.holds(event)) ? { action: "handled" } : undefined));

  // Any change made in `context` would fold later system messages into the first, and so rewrite the prefix.
  companion.on("context_with_system", async (event) => {
    const { messages } = await companion.prepare((seen = event.messages));
    return messages === event.messages ? undefined : { messages };
  });

  companion.on("before_provider_request", ({ payload }) => companion.lastRequest.saw(payload));

  companion.on("session_before_compact", async ({ reason, willRetry, branchEntries, preparation, signal }) => {
    const earlier = branchEntries.findLast((entry) => entry.type === "compaction");
    const { summary, firstKeptEntryId = branchEntries[0].id, details } = earlier ?? {};
    const params = { reason, willRetry, unchanged: { summary, firstKeptEntryId, details } };
    try {
      const { answer, patches } = await companion.ask("host_compaction", params, { signal });
      if (patches) {
        // pi adds its earlier summary by itself.
        const shown = companion.patchedHistory().filter(({ role }) => !["system", "compactionSummary"].includes(role));
        Object.assign(preparation, { messagesToSummarize: shown, turnPrefixMessages: [], isSplitTurn: false });
      }
      return answer;
    } catch (error) {
      if (!signal.aborted) companion.warn(`${error.message} pi's own compaction runs instead.`);
    }
  });
}

/** Copilot bills each request that the person starts, and pi takes any that ends in a user's message for one. */
function ask(modelRegistry, model, context, options) {
  const headers = model.provider === "github-copilot" ? { "X-Initiator": "agent" } : undefined;
  return modelRegistry.streamSimple(model, context, { ...options, headers }).result();
}

/** The history as the next request will start, which a plan must fit: what was `seen`, and what is `stored` after it. */
function continued(seen, stored) {
  const keyOf = ({ role, timestamp, toolCallId }) => `${role} ${timestamp} ${toolCallId}`;
  const places = new Map(stored.map((message, at) => [keyOf(message), at]));
  const last = seen.findLastIndex((message) => places.has(keyOf(message)));
  return last < 0 ? stored : [...seen.slice(0, last + 1), ...stored.slice(places.get(keyOf(seen[last])) + 1)];
}

/** As pi words it, so that the cache still matches. */
function withoutImages(message) {
  if (!Array.isArray(message.content)) return message;
  const blocks = message.content.filter((block, at, all) => block.type !== "image" || all[at - 1]?.type !== "image");
  const blocked = { type: "text", text: "Image reading is disabled." };
  return { ...message, content: blocks.map((block) => (block.type === "image" ? blocked : block)) };
}
