// The plugin holds only calls of Claude Code's API, and Python decides. Each module has one job.

import { endTurn, registerBetweenTurns, startTurn, switchConversation } from "./between-turns.mjs";
import { registerClassifier } from "./classifier.mjs";
import { registerCommands } from "./commands.mjs";
import { registerCompaction } from "./compaction.mjs";
import { afterTools, endLoop, registerDuringTurn } from "./during-turn.mjs";
import { registerEdits } from "./edits.mjs";
import { noteClassicHook, tellOfGuard } from "./guard.mjs";
import { newsOfFiles } from "./outside-edits.mjs";
import { noteMode, registerPermissions } from "./permissions.mjs";
import { endUnsaved } from "./python.mjs";
import { forgetRecordIfGone, registerRecord } from "./record.mjs";
import { registerSummaryRequest } from "./summary-request.mjs";
import { registerTrimming } from "./trimming.mjs";

export function register(on) {
  registerTrimming(on);
  registerPermissions(on);
  registerClassifier(on);
  registerSummaryRequest(on);
  registerRecord(on);
  registerCompaction(on);
  registerDuringTurn(on);
  registerBetweenTurns(on);
  registerCommands(on);
  registerEdits(on);

  // The host takes only one hook for an event, so those that several modules need are here.
  on("classic.SessionStart", async ($, e, next) => {
    noteClassicHook();
    const started = await next(e);
    if (!["startup", "compact"].includes(e.source)) await switchConversation($);
    return started;
  });
  on("classic.UserPromptSubmit", ($, e, next) => {
    noteClassicHook();
    noteMode(e);
    return next(e);
  });
  on("classic.PostToolBatch", async ($, e, next) => {
    noteClassicHook();
    noteMode(e);
    // The person's own hooks run first, and never see the lowered threshold.
    const result = await next(e);
    const news = await newsOfFiles($, e.agent_id);
    await afterTools($, e);
    return news.length ? { ...result, additionalContext: [...(result?.additionalContext ?? []), ...news] } : result;
  });
  on("session.end", async ($, e, next) => {
    await endUnsaved($);
    return next(e);
  });
  on("turn.start", async ($, e, next) => {
    if (!e.agentId) {
      startTurn();
      await forgetRecordIfGone($);
    }
    return next(e);
  });
  on("turn.complete", async ($, e, next) => {
    await endLoop($, e.agentId);
    tellOfGuard($);
    if (!e.agentId) await endTurn($);
    return next(e);
  });
}
