// What the modules share about the open session.

// The host draws and stores what it was given within this time.
export const SETTLE_MS = 100;

export const main = {
  isRunning: false,
  // The model of this process's latest answered turn in this session.
  ranOn: undefined,
  // Why we queued the /compact that is to come. It is absent for the person's own.
  cause: undefined,
  // A turn began while that /compact was waiting, so its reason may no longer hold.
  isOvertaken: false,
  // A compaction sets it and a turn clears it, so that the idle timer does not try one again and again.
  isSettled: false,
  // While the session has these `facts`, Python has said that no message needs a compaction `until` that time.
  quiet: undefined,
  // The cuts were undone, so the host's count is too low until the next reply.
  isRestored: false,
};

// By agent, with none for the main conversation: its requests since the last compaction, and Python's last answer.
export const loops = new Map();

export function loopOf(agentId) {
  if (!loops.has(agentId)) loops.set(agentId, { steps: 0 });
  return loops.get(agentId);
}

// By agent: the answered request that the host can repeat, and what a hand-over note for it has come to.
export const lastRequests = new Map();

export function noteLastRequest({ agentId, uuid: reply }) {
  const { sentAt, model } = loopOf(agentId);
  if (sentAt) lastRequests.set(agentId, { reply, sentAt, model, answers: {} });
}

const told = new Set();
const reports = [];

export function tell($, text) {
  if (!told.has(text)) $.ui.log(text);
  told.add(text);
}

// A report waits until the compacted conversation stands, or it would be drawn in the wrong place.
export function reportLater(text) {
  reports.push(text);
}

export function tellLater(text) {
  if (!told.has(text)) reportLater(text);
  told.add(text);
}

export function report($) {
  for (const text of reports.splice(0)) $.ui.log(text);
}
