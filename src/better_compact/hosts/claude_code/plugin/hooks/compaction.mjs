// One compaction. Claude Code runs its own, and so restores all that it does after one, but its request for a summary
// is answered here, with the record that Python wrote.

import { askModel } from "./model.mjs";
import { noteCut } from "./outside-edits.mjs";
import { python } from "./python.mjs";
import { holdsRecord, latest, repeats } from "./record.mjs";
import { SETTLE_MS, lastRequests, loopOf, loops, main, report, reportLater, tell } from "./state.mjs";
import { canAnswerSummaryRequest, compactWith } from "./summary-request.mjs";
import { loweredThreshold, restoreThreshold } from "./threshold.mjs";

// Each result is there three times, and once is enough.
function slim({ handle, role, text, toolUses, toolResults = [] }) {
  return {
    handle,
    role,
    text,
    toolUses: toolUses.map(({ tool_use_id, tool, input }) => ({ tool_use_id, tool, input })),
    toolResults: toolResults.map(({ tool_use_id, text, isError }) => ({ tool_use_id, text, isError })),
  };
}

async function planned($, fields, signal) {
  const answers = { ...lastRequests.get(fields.agentId)?.answers };
  for (;;) {
    const { requests, atOnce, ...answer } = await python($, "compact", { ...fields, answers });
    if (!requests) return answer;
    const work = async () => {
      while (requests.length) {
        const request = requests.shift();
        answers[request.id] = await askModel($, request, signal, fields.agentId);
        signal.throwIfAborted();
      }
    };
    await Promise.all(Array.from({ length: atOnce }, work));
  }
}

async function throughTheHost(e, next, { record, isSheltered }, rows, alone) {
  // Reasoning shows as an empty reply. The host would keep that of the last one, which some models then refuse.
  const messages = e.messages.filter((row) => row.role === "user" || row.text || row.toolUses.length || rows.includes(row));
  const native = await compactWith(record, { ...e, messages }, next);
  if (!native.messages) return native;
  const [summary, ...kept] = native.messages;
  // The host's request has passed our hook by, and a model has written this. The record is better.
  if (!holdsRecord(summary.text, record)) return alone;
  // Left as it is, the result keeps the ids of its messages. Any other is made of copies.
  const isTheSame = kept.length === rows.length && kept.every(({ handle }, at) => handle === rows[at].handle);
  if (isTheSame) return native;
  // Under /compact the copy of the summary would be stored with no chance to put the record back.
  return e.trigger === "manual" && !isSheltered ? alone : { ...native, messages: [summary, ...rows] };
}

// From these rows and the old lines, an archive that has gone can be made again. Older releases take no such row.
async function storeLists($, { agentId }, lists = []) {
  for (const data of agentId ? [] : lists) {
    await $.session
      .append({ message: { type: "system", content: [], name: "better-compact.lists", data } })
      .catch((error) => $.ui.log(`lists not stored: ${error.message}`, { to: "debug" }));
  }
}

// Gives the host's result, and a line for the person.
async function prune($, e, next, fields) {
  const began = await $.clock.now();
  const isAlone = !(await canAnswerSummaryRequest($));
  const answer = await planned($, { ...fields, isAlone }, next.signal);
  const { skip, record, isSheltered, text, tokensAfter } = answer;
  if (skip) return { result: { skip } };
  await storeLists($, e, answer.lists);
  const byHandle = new Map(e.messages.map((message) => [message.handle, message]));
  const rows = answer.rows.map((row) => byHandle.get(row.handle) ?? row);
  const alone = { messages: isSheltered ? rows : [{ role: "user", text: record, toolUses: [] }, ...rows], tokensAfter };
  if (isSheltered) for (const row of rows) if (row.role === "user" && !row.handle) repeats.add(row.text);
  // The host finds some conversations too short to summarize.
  const failed = (error) => ($.ui.log(`the host's compaction failed: ${error.message}`, { to: "debug" }), alone);
  const result = isAlone ? alone : await throughTheHost(e, next, answer, rows, alone).catch(failed);
  next.signal.throwIfAborted();
  if (result.skip) return { result };
  latest.set(e.agentId, { ...answer, record: result === alone ? undefined : record });
  lastRequests.delete(e.agentId);
  noteCut(e.agentId, began);
  return { result, text };
}

async function nativeSummary($, e, next, fields) {
  latest.delete(e.agentId);
  const { transcriptPath } = await $.session.info();
  const { text, lists } = await python($, "archive", fields).catch(() => ({
    text:
      "[Archive record, not a message from the user.] Better Compact could not run. What it archived earlier is " +
      "plain text under $BETTER_COMPACT_HOME, else ~/.better-compact, and `better-compact recall REF` prints a ref." +
      (transcriptPath ? ` All that the summary replaces is still in ${transcriptPath}, which you can grep.` : ""),
  }));
  await storeLists($, e, lists);
  const native = await next(e);
  if (native.messages) lastRequests.delete(e.agentId);
  if (native.messages) latest.set(e.agentId, { record: `${native.messages[0].text}\n\n${text}`, standing: [] });
  return native;
}

async function compact($, e, next) {
  if (e.trigger === "precompute") return { skip: "Better Compact needs no summary ahead of time" };
  const { trigger, agentId, instructions } = e;
  const lowered = loweredThreshold();
  if (trigger === "auto" && lowered && lowered.agentId !== agentId) return { skip: "Another agent's turn to compact" };
  const ours = trigger === "manual" ? main.cause : lowered?.why;
  if (trigger === "manual" && ours && ours !== "undo" && main.isOvertaken) return { skip: "A message came first" };
  await restoreThreshold($, agentId);
  const isIdle = !agentId && !main.isRunning;
  const fields = { trigger: ours ?? trigger, agentId, instructions, isIdle, rows: e.messages.map(slim) };
  if (ours === "mode") fields.isClassified = true;
  if (!agentId) Object.assign(main, { isSettled: true, quiet: undefined });
  loops.set(agentId, { steps: 0, wasCompacted: true });
  try {
    const { result, text } = await prune($, e, next, fields);
    if (text) reportLater(text);
    else loopOf(agentId).isRefused = Boolean(ours);
    if (isIdle && trigger === "auto") $.clock.after(SETTLE_MS, () => report($));
    return result;
  } catch (error) {
    next.signal.throwIfAborted();
    // Nobody asked for this one, so it must not cost a summary.
    if (ours || (isIdle && trigger === "auto")) {
      loopOf(agentId).isRefused = true;
      return { skip: error.message };
    }
    tell($, `${error.message} Claude Code's own summary runs instead.`);
    return nativeSummary($, e, next, fields);
  }
}

export function registerCompaction(on) {
  on("session.compact", ($, e, next) => compact($, e, next));
  on("command.run", { command: "compact" }, async ($, e, next) => {
    const outcome = await next(e);
    $.clock.after(SETTLE_MS, () => report($));
    return outcome;
  });
}
