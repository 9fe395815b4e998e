// After a compaction the host no longer tells the model when someone changes a file that it has seen.

import { LONGEST_HOLD_MS, python } from "./python.mjs";
import { tell } from "./state.mjs";

// By agent: when each watched file was saved. Python is asked only while that is unknown, or once it has changed.
const watched = new Map();

export function noteCut(agentId, cutAfter) {
  watched.set(agentId, { cutAfter });
}

export function forgetFiles() {
  watched.delete(undefined);
}

async function isAsItWas($, [path, stamp]) {
  const { mtimeMs } = await $.fs.stat(path).catch(() => ({ mtimeMs: 0 }));
  return Math.abs(mtimeMs - stamp) <= 1;
}

async function ask($, agentId) {
  // Only a conversation that was resumed can hold a cut that this process did not make.
  if (!watched.has(agentId)) watched.set(agentId, agentId || !(await $.session.turns()) ? { stamps: {} } : {});
  const { stamps, cutAfter } = watched.get(agentId);
  if (stamps && (await Promise.all(Object.entries(stamps).map((each) => isAsItWas($, each)))).every(Boolean)) return [];
  // After a failure nothing is watched, so that no further step waits for another.
  watched.set(agentId, { stamps: {} });
  const answer = await python($, "files", { agentId, cutAfter }, LONGEST_HOLD_MS);
  watched.set(agentId, { stamps: answer.stamps, cutAfter });
  return answer.notes ?? [];
}

// What to tell the model with its next request.
export function newsOfFiles($, agentId) {
  return ask($, agentId).catch((error) => (tell($, error.message), []));
}
