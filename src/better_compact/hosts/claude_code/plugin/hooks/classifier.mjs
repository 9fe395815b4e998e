// Keeps auto mode's classifier from a record that was written for another mode, and so shows it tool output.
// The person can switch while a reply is on its way, and the record can be rewritten only before the next request.

import { isGuarded } from "./guard.mjs";
import { noteClassifier } from "./permissions.mjs";
import { LONGEST_HOLD_MS, python } from "./python.mjs";
import { loopOf } from "./state.mjs";

const MAY_BE_OPEN = /\[Archive record (of the conversation so far|from Better Compact)/;
const AGAIN = {
  decision: "deny",
  reason:
    "Not run yet, and nobody has refused it: Better Compact first rewrites its record for auto mode. " +
    "Make the same call again.",
};
const ASK = {
  decision: "ask",
  reason: "Auto mode would read tool output in Better Compact's record, so you are asked. /compact rewrites the record.",
};

async function isExposed($, agentId) {
  const rows = await $.session.messages(agentId ? { agentId } : {});
  if (Array.isArray(rows) && !rows.some(({ role, text }) => role === "user" && MAY_BE_OPEN.test(text))) return false;
  // Anybody can type those words. The file tells who wrote them.
  const answer = await python($, "step", { agentId, isClassified: true }, LONGEST_HOLD_MS).catch(() => undefined);
  return !answer || answer.compact === "mode";
}

export function registerClassifier(on) {
  on("tool.judge", async ($, e, next) => {
    await noteClassifier($);
    // A compaction starts a new loop, so the answer holds for as long as this one does.
    const loop = loopOf(e.agentId);
    if (!(await (loop.isExposed ??= isExposed($, e.agentId)))) return next(e);
    loop.deniedAtStep ??= loop.steps;
    if (isGuarded() || loop.isRefused || loop.deniedAtStep !== loop.steps) return ASK;
    loop.answer = { compact: "mode" };
    return AGAIN;
  });
}
