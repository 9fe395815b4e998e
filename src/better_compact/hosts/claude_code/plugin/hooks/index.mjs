// Calls of Claude Code's API: when to ask Python, and how to start a compaction. Python decides.

import { forgetCompactions, nativeSummary, noteReply, prune, registerCompaction, slim } from "./compaction.mjs";
import { offersFor, python, tell } from "./python.mjs";

const LONGEST_HOLD_MS = 20_000;
const LONGEST_WAIT_MS = 5_000;
const SETTLE_MS = 100;
// Timers stand still while a machine sleeps, so the clock is read again this often.
const TICK_MS = 30_000;
// The host stops a turn in which three compactions each come sooner than this after the last.
const LEAST_STEPS = 3;
const CHARACTERS_PER_TOKEN = 3;
const OWN_TOOLS = /^mcp__plugin_better-compact_archive__(recall|search)$/;
const COMMANDS = /^better-compact:(status|preset|max-tokens|pin|unpin)$/;

// A report waits until the compacted conversation stands, or it would be drawn in the wrong place.
const reports = [];
// By agent, with none for the main conversation: its requests since the last compaction, and Python's last answer.
const loops = new Map();
let isInteractive = false;
let isRunning = false;
// The model of this process's latest answered turn in this session.
let ranOn;
// Set by a compaction and cleared by a turn, so that one which frees nothing is not tried again and again.
let isSettled = false;
// Why we queued the /compact that is to come. Absent for the person's own.
let cause;
// Until then Python has said that a message needs no compaction, so none waits for it.
let quietUntil = 0;
// While the host's threshold is lowered: why, for which agent, and the person's own values.
let lowered;
// The main conversation's last limit, for the first step of a turn, which has no answer yet.
let knownLimit;
let timer;
let watches = 0;

function report($) {
  for (const text of reports.splice(0)) $.ui.log(text);
}

function loopOf(agentId) {
  if (!loops.has(agentId)) loops.set(agentId, { steps: LEAST_STEPS });
  return loops.get(agentId);
}

async function compact($, e, next) {
  if (e.trigger === "precompute") return { skip: "Better Compact needs no summary ahead of time" };
  const { trigger, agentId, instructions } = e;
  if (trigger === "auto" && lowered && lowered.agentId !== agentId) return { skip: "Another agent's turn to compact" };
  const ours = trigger === "manual" ? cause : lowered?.why;
  await restoreThreshold($, agentId);
  const isIdle = !agentId && !isRunning;
  const fields = { trigger: ours ?? trigger, agentId, instructions, isIdle, rows: e.messages.map(slim) };
  if (!agentId) isSettled = true;
  loops.set(agentId, { steps: 0 });
  try {
    const { result, text } = await prune($, e, next, fields);
    if (text) reports.push(text);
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

// Between turns.

// `$.session.compact()` would pass over this plugin's own hook, and no command may be run from inside a hook.
async function queueCompaction($, args, why) {
  await $.clock.sleep(0);
  cause = why;
  try {
    await $.command.run({ command: "compact", args });
  } catch (error) {
    if (!why) $.ui.log(`Not compacted: ${error.message}`);
  } finally {
    cause = undefined;
    report($);
  }
}

function stopWatching() {
  timer?.cancel();
  watches++;
}

// Python runs once the clock has passed `askAt`, and not before.
function watchAfter($, ms, askAt = 0) {
  stopWatching();
  const own = watches;
  // Without a terminal, a queued command would take the place of the run's result.
  if (!isInteractive || isRunning || isSettled) return;
  timer = $.clock.after(ms, async () => {
    const left = askAt - (await $.clock.now());
    const isBusy = askAt && ((await $.session.info()).state?.status ?? "idle") !== "idle";
    if (own !== watches || isSettled) return;
    if (left > 0 || isBusy) return watchAfter($, left > 0 ? Math.min(left, TICK_MS) : TICK_MS, askAt);
    const answer = await python($, "watch", { ranOn }).catch((error) => tell($, error.message));
    if (!answer || own !== watches || isSettled) return;
    quietUntil = answer.quietUntil ?? Infinity;
    $.ui.log(`between turns: ${JSON.stringify(answer)}`, { to: "debug" });
    if (answer.compact) await queueCompaction($, "", answer.compact);
    else if (answer.askAt) watchAfter($, SETTLE_MS, answer.askAt);
  });
}

// Before a request. The host's threshold is lowered for a moment, and it compacts by itself. A message that was held and
// sent again would lose its mentions and pictures, and no other compaction may start inside a turn.

async function lowerThreshold($, why, agentId) {
  const now = (lowered = { why, agentId });
  now.isOver = new Promise((resolve) => (now.end = resolve));
  now.percent = await $.env.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE");
  now.window = await $.env.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW");
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "1");
  // With some models the host has no threshold until a window is named.
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", now.window ?? String((await $.session.usage()).context.window));
}

async function restoreThreshold($, agentId) {
  if (!lowered || lowered.agentId !== agentId) return;
  const { percent, window, end } = lowered;
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", percent);
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", window);
  lowered = undefined;
  end();
}

async function beforeMessage($) {
  const { tokens } = (await $.session.usage()).context;
  const isQuiet = ranOn === (await $.session.model()) && (await $.clock.now()) < quietUntil;
  if (!tokens || isQuiet || isSettled || lowered) return;
  const busy = (await $.agent.list()).some(({ status }) => ["pending", "running", "waiting"].includes(status));
  const { compact: why } = await python($, "message", { busy, ranOn }, LONGEST_HOLD_MS);
  if (why && !lowered) await lowerThreshold($, why);
}

async function within($, ms, promise, otherwise) {
  let limit;
  const late = new Promise((resolve) => (limit = $.clock.after(ms, () => resolve(otherwise))));
  return Promise.race([promise, late]).finally(() => limit.cancel());
}

async function afterTools($, { agent_id: agentId, tool_calls: calls }) {
  const loop = loopOf(agentId);
  const returned = JSON.stringify(calls.map((call) => call.tool_response)).length;
  const tokens = (loop.tokens ?? 0) + Math.round(returned / CHARACTERS_PER_TOKEN);
  const pauseMs = Math.round((await $.clock.now()) - loop.sentAt) || 0;
  const ask = () =>
    python($, "step", { agentId, tokens, pauseMs }, LONGEST_HOLD_MS).then(
      (answer) => ({ ...answer, steps: loop.steps }),
      (error) => (tell($, error.message), {}),
    );
  // An answer that is slow is taken up at a later step.
  let answer = await within($, LONGEST_WAIT_MS, loop.answer, {});
  // The threshold is every agent's, so they take turns.
  while (lowered) await lowered.isOver;
  if (loop.steps >= LEAST_STEPS && !loop.isRefused && !answer?.compact) {
    if (!agentId) knownLimit = answer?.limit ?? knownLimit;
    const isUrgent = tokens > (agentId ? answer?.limit : knownLimit) || pauseMs > answer?.pauseMs;
    // Any other question runs beside the next request, so that no step waits for it.
    if (isUrgent || !answer || tokens > answer.askAbove || loop.steps >= answer.steps + answer.askAfter) loop.answer = ask();
    if (isUrgent) answer = await loop.answer;
  }
  while (lowered) await lowered.isOver;
  if (answer?.compact && !loop.isRefused) await lowerThreshold($, answer.compact, agentId);
}

async function* step($, e, next) {
  const loop = loopOf(e.agentId);
  // Where the host's automatic compaction is off, the lowered threshold has started none.
  if (lowered && lowered.agentId === e.agentId) loop.isRefused = true;
  await restoreThreshold($, e.agentId);
  report($);
  loop.steps++;
  loop.sentAt = await $.clock.now();
  const reply = yield* next(e);
  if (reply.usage) {
    const { input_tokens, cache_read_input_tokens, cache_creation_input_tokens, output_tokens } = reply.usage;
    loop.tokens = input_tokens + (cache_read_input_tokens ?? 0) + (cache_creation_input_tokens ?? 0) + output_tokens;
    await noteReply($, e.agentId);
  }
  return reply;
}

async function answerCommand($, { command, args }) {
  quietUntil = 0;
  for (const loop of loops.values()) loop.answer = undefined;
  const { text, note } = await python($, command.split(":")[1], { args }).catch((error) => ({ text: error.message }));
  if (note) await $.session.append({ message: { type: "user", content: [{ type: "text", text: note }] } });
  return { text, isTextDisplayOnly: true };
}

export function register(on) {
  registerCompaction(on);
  on("session.compact", ($, e, next) => compact($, e, next));

  on("command.run", { command: "compact" }, async ($, e, next) => {
    const outcome = await next(e);
    $.clock.after(SETTLE_MS, () => report($));
    return outcome;
  });
  on("command.run", { command: "better-compact:compact" }, ($, e) => {
    $.session.waitUntil(queueCompaction($, e.args), { label: "compaction" });
    return { text: "Compacting.", isTextDisplayOnly: true };
  });
  on("command.run", { command: COMMANDS }, ($, e) => answerCommand($, e));

  // Both tools only read the archive. A rule or a hook that asks or denies still stands.
  on("tool.check", { tool: OWN_TOOLS }, async ($, e, next) => {
    const verdict = await next(e);
    const isDefault = verdict.decision === "ask" && !(verdict.rule || verdict.hook || verdict.plugin || verdict.ceiling);
    return isDefault ? { decision: "allow" } : verdict;
  });

  on("session.start", ($, e, next) => {
    isInteractive = e.isInteractive;
    watchAfter($, 0);
    return next(e);
  });
  on("session.load", async ($, e, next) => {
    await restoreThreshold($);
    const loaded = await next(e);
    if (!loaded.skip) {
      [ranOn, isSettled] = [undefined, false];
      loops.delete(undefined);
      forgetCompactions();
    }
    watchAfter($, SETTLE_MS);
    return loaded;
  });
  on("turn.start", ($, e, next) => {
    if (!e.agentId) {
      [isRunning, quietUntil] = [true, 0];
      stopWatching();
    }
    return next(e);
  });
  on("turn.step", async function* ($, e, next) {
    return yield* step($, e, next);
  });
  on("classic.PostToolBatch", async ($, e, next) => {
    // The person's own hooks run first, and never see the lowered threshold.
    const result = await next(e);
    await afterTools($, e);
    return result;
  });
  on("turn.complete", async ($, e, next) => {
    report($);
    await restoreThreshold($, e.agentId);
    loops.delete(e.agentId);
    if (!e.agentId) {
      // A turn that was interrupted before any reply has warmed no cache.
      if ((await $.session.usage()).promptCache) ranOn = await $.session.model();
      [isRunning, isSettled] = [false, false];
      watchAfter($, SETTLE_MS);
    }
    return next(e);
  });
  on("prompt.submit", async ($, e, next) => {
    if (e.turnId || isRunning) return next(e);
    // A compaction that a watch queued now would run after this turn, and break the cache that the turn has warmed.
    stopWatching();
    await beforeMessage($).catch((error) => tell($, error.message));
    const offered = await offersFor($, e.text, LONGEST_HOLD_MS).catch((error) => (tell($, error.message), []));
    const entered = await next(offered.length ? { ...e, context: [...(e.context ?? []), ...offered] } : e);
    if (entered.drop !== undefined) {
      await restoreThreshold($);
      watchAfter($, SETTLE_MS);
    }
    return entered;
  });
}
