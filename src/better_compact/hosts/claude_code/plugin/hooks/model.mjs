// Has the session's model answer what Python asks for: a hand-over note, or a summary.

import { lastRequests } from "./state.mjs";

const NOTE_MS = 60_000;
const SUMMARY_MS = 180_000;

function answerFrom(reply, signal) {
  if (reply.reason === "aborted") return { error: signal.aborted ? "it was cancelled" : "no answer came in time" };
  if (!reply.isAnswered && reply.reason !== "empty-reply") {
    return { error: [reply.status, reply.error ?? reply.reason].filter(Boolean).join(" "), status: reply.status };
  }
  const { input_tokens, output_tokens, cache_read_input_tokens: read, cache_creation_input_tokens: written } = reply.usage;
  return {
    text: reply.text,
    model: reply.model,
    stop_reason: reply.content?.some(({ type }) => type === "tool_use") ? "tool_use" : "stop",
    input_tokens: input_tokens + (read ?? 0) + (written ?? 0),
    cached_tokens: read,
    output_tokens,
  };
}

async function summary($, { system, prompt, max_tokens: maxTokens, effort }, signal) {
  const request = { model: await $.session.model(), system, prompt, maxTokens, timeoutMs: SUMMARY_MS };
  const answer = answerFrom(await $.model.complete(effort === "inherit" ? request : { ...request, effort }), signal);
  return answer.output_tokens >= maxTokens ? { ...answer, stop_reason: "max_tokens" } : answer;
}

// A fork knows only the main conversation, and goes on after a call that it has denied. Older releases have no other way.
async function forked($, prompt) {
  const stop = new AbortController();
  let limit;
  const late = new Promise((resolve) => (limit = $.clock.after(NOTE_MS, () => resolve({ reason: "aborted" }))));
  try {
    return await Promise.race([$.model.fork({ prompt }, { signal: stop.signal }), late]);
  } finally {
    limit.cancel();
    stop.abort();
  }
}

// The last request goes out again as it was, so that it is read from the cache. No call in the answer is run.
async function note($, { prompt }, signal, agentId) {
  $.ui.status(`${agentId ? "A subagent" : "The agent"} is writing its hand-over note…`);
  try {
    const reply = await $.model.complete({ from: agentId ? { agentId } : {}, prompt, timeoutMs: NOTE_MS }).catch(() => {
      if (signal.aborted) return { reason: "aborted" };
      return agentId ? { reason: "Claude Code could not repeat the subagent's request" } : forked($, prompt);
    });
    return answerFrom(reply, signal);
  } finally {
    $.ui.status(undefined);
  }
}

export async function askModel($, request, signal, agentId) {
  const last = lastRequests.get(agentId);
  const asked = request.repeats ? note($, request, signal, agentId) : summary($, request, signal);
  const answer = await asked.catch((error) => ({ error: error.message }));
  // The compaction may be interrupted, and the next one must not pay for the same note.
  if (request.repeats && last) last.answers[request.id] = answer;
  return answer;
}
