// After a compaction the host takes every file for unread, and refuses a Claude 4 model's edit of it.

import { LONGEST_HOLD_MS, python } from "./python.mjs";

const UNREAD = /has not been read yet/;

// Has the host read the file, if the edit would have run without the cut. The model sees none of that.
async function readAgain($, { file_path, agentId }) {
  // The person must not be asked to allow a read that the agent did not make.
  if ((await $.tool.check({ tool: "Read", input: { file_path } })).decision !== "allow") return false;
  if (!(await python($, "refused-edit", { path: file_path, agentId }, LONGEST_HOLD_MS)).isSo) return false;
  // After a whole read, the host would tell the model that its view of the file is current.
  const read = await $.agent.call({ tool: "Read", input: { file_path, offset: 1, limit: 1 }, agentId });
  return !read.deny && !read.isError;
}

export function registerEdits(on) {
  // An edit names the exact text that it replaces. A Write does not, so its refusal stands.
  on("tool.call", { tool: "Edit" }, async ($, e, next) => {
    const outcome = await next(e);
    const isUnread = outcome.isError && UNREAD.test(outcome.text ?? "");
    return isUnread && (await readAgain($, e).catch(() => false)) ? next(e) : outcome;
  });
}
