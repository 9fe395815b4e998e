// Better Compact for pi.
import { getAgentDir } from "@earendil-works/pi-coding-agent";
import { addCommands, addRecallTool } from "./commands.mjs";
import { Companion } from "./companion.mjs";
import { summaryAnswer, summaryCall } from "./side-model.mjs";

export default function betterCompact(api) {
  // Oh My Pi also loads what is meant for pi, and has a shim of its own.
  if (api.pi) return;

  const companion = new Companion(api, {
    facts: (ctx) => ({
      agentDir: getAgentDir(),
      trusted: ctx.isProjectTrusted(),
      compaction: api.getSettings().compaction,
      retention: process.env.PI_CACHE_RETENTION,
    }),
    history: (ctx) => ctx.sessionManager.buildSessionProjection().messages,
    returnToEditor: (ctx, text) => ctx.ui.setEditorText(text),
    failRun: () => (process.exitCode = 1),
    async summarize({ model, modelRegistry }, request, signal) {
      const { messages, options } = summaryCall(api, model, request, signal);
      const reply = await modelRegistry.streamSimple(model, { systemPrompt: request.system, messages }, options).result();
      if (companion.ctx && reply.usage?.totalTokens) {
        api.appendUsage({ kind: "better_compact_summary", provider: model.provider, model: model.id, usage: reply.usage });
      }
      return summaryAnswer(reply);
    },
  });

  // Registered only now, since pi refuses a second copy's tool and renames both copies' commands.
  api.on("session_start", (_, ctx) => {
    if (!companion.open(ctx)) return;
    addCommands(api);
    addRecallTool(api);
    companion.refresh();
  });
  api.on("session_shutdown", () => companion.close());
  companion.on("session_tree", () => companion.refresh());
  companion.on("session_compact", () => companion.refresh());
  companion.on("model_select", () => companion.refresh());
  companion.on("agent_settled", () => void companion.idle.check());
  companion.on("cache_warming_decision", () => companion.call("warming").catch(() => undefined));
  companion.on("input", async (event) => ((await companion.idle.holds(event)) ? { action: "handled" } : undefined));

  // Any change made in `context` would fold later system messages into the first, and so rewrite the prefix.
  companion.on("context_with_system", async (event) => {
    const { messages } = await companion.prepare(event.messages);
    return messages === event.messages ? undefined : { messages };
  });

  companion.on("session_before_compact", async ({ reason, willRetry, branchEntries, signal }) => {
    const earlier = branchEntries.findLast((entry) => entry.type === "compaction");
    const { summary, firstKeptEntryId = branchEntries[0].id, details } = earlier ?? {};
    const params = { reason, willRetry, unchanged: { summary, firstKeptEntryId, details } };
    try {
      return (await companion.ask("host_compaction", params, { signal })).answer;
    } catch (error) {
      if (!signal.aborted) companion.warn(`${error.message} pi's own compaction runs instead.`);
    }
  });
}
