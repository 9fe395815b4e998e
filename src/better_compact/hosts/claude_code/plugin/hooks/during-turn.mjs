// Asks Python whether to compact before the next request of a turn, the main conversation's or a subagent's.

import { isClassified } from "./permissions.mjs";
import { LONGEST_HOLD_MS, python } from "./python.mjs";
import { lastRequests, loopOf, loops, main, report, tell } from "./state.mjs";
import { noteReply } from "./summary-request.mjs";
import { lowerThreshold, loweredThreshold, restoreThreshold } from "./threshold.mjs";

const LONGEST_WAIT_MS = 5_000;
// The host stops a turn in which three compactions each come sooner than this after the last.
const LEAST_STEPS = 3;
const CHARACTERS_PER_TOKEN = 3;

// The main conversation's last limit serves the first step of a turn, which has no answer yet.
let knownLimit;

async function within($, ms, promise, otherwise) {
  let limit;
  const late = new Promise((resolve) => (limit = $.clock.after(ms, () => resolve(otherwise))));
  return Promise.race([promise, late]).finally(() => limit.cancel());
}

// The threshold is every agent's, so they take turns.
async function untilThresholdIsFree() {
  while (loweredThreshold()) await loweredThreshold().isOver;
}

// The organization's guard skips this hook, so nothing is ordered under it.
export async function afterTools($, { agent_id: agentId, tool_calls: calls }) {
  const loop = loopOf(agentId);
  const returned = JSON.stringify(calls.map((call) => call.tool_response)).length;
  const tokens = (loop.tokens ?? 0) + Math.round(returned / CHARACTERS_PER_TOKEN);
  const pauseMs = Math.round((await $.clock.now()) - loop.sentAt) || 0;
  const ids = calls.flatMap((call) => call.tool_use_id ?? []);
  const ask = () =>
    python($, "step", { agentId, tokens, pauseMs, calls: ids }, LONGEST_HOLD_MS).then(
      (answer) => ({ ...answer, steps: loop.steps }),
      (error) => (tell($, error.message), {}),
    );
  // An answer that is slow is taken up at a later step.
  let answer = await within($, LONGEST_WAIT_MS, loop.answer, {});
  await untilThresholdIsFree();
  const isTooSoon = loop.wasCompacted && loop.steps < LEAST_STEPS;
  const wasClassified = loop.isClassified;
  loop.isClassified = await isClassified($, agentId);
  const hasEnteredAuto = loop.isClassified && !wasClassified;
  if (isTooSoon && hasEnteredAuto) {
    // That rewrite comes only once, so it cannot be one of three.
    if ((await ask()).compact === "mode") answer = { compact: "mode" };
  } else if (!isTooSoon && !loop.isRefused && !answer?.compact) {
    if (!agentId) knownLimit = answer?.limit ?? knownLimit;
    const isOverLimit = tokens > (agentId ? answer?.limit : knownLimit);
    const isUrgent = isOverLimit || pauseMs > answer?.pauseMs || hasEnteredAuto;
    const isStale = !answer || tokens > answer.askAbove || loop.steps >= answer.steps + answer.askAfter;
    // A question that is not urgent runs beside the next request, so that no step waits for it.
    if (isUrgent || isStale) loop.answer = ask();
    if (isUrgent) answer = await loop.answer;
  }
  await untilThresholdIsFree();
  if (answer?.compact && !loop.isRefused) await lowerThreshold($, answer.compact, agentId);
}

async function* step($, e, next) {
  const loop = loopOf(e.agentId);
  // Where the host's automatic compaction is off, the lowered threshold has started none.
  if (loweredThreshold() && loweredThreshold().agentId === e.agentId) loop.isRefused = true;
  await restoreThreshold($, e.agentId);
  report($);
  loop.steps++;
  loop.sentAt = await $.clock.now();
  loop.model = await $.session.model();
  loop.isClassified ??= await isClassified($, e.agentId);
  const reply = yield* next(e);
  if (reply.usage) {
    // The totals add up all rounds, as when an advisor was consulted. The context is that of the model's last one.
    const usage = reply.usage.iterations?.findLast(({ type }) => /^(fallback_)?message$/.test(type)) ?? reply.usage;
    const { input_tokens, cache_read_input_tokens, cache_creation_input_tokens, output_tokens } = usage;
    loop.tokens = input_tokens + (cache_read_input_tokens ?? 0) + (cache_creation_input_tokens ?? 0) + output_tokens;
    if (!e.agentId) main.isRestored = false;
    await noteReply($);
  }
  return reply;
}

export async function endLoop($, agentId) {
  report($);
  await restoreThreshold($, agentId);
  loops.delete(agentId);
  if (agentId) lastRequests.delete(agentId);
}

export function registerDuringTurn(on) {
  on("turn.step", async function* ($, e, next) {
    return yield* step($, e, next);
  });
}
