// Asks Python whether to compact while the session is idle, and before a message.

import { isGuarded } from "./guard.mjs";
import { forgetFiles, newsOfFiles } from "./outside-edits.mjs";
import { isClassified } from "./permissions.mjs";
import { LONGEST_HOLD_MS, offersFor, python } from "./python.mjs";
import { SETTLE_MS, lastRequests, loops, main, report, tell } from "./state.mjs";
import { lowerThreshold, loweredThreshold, restoreThreshold } from "./threshold.mjs";

// Timers stand still while a machine sleeps, so the clock is read again this often.
const TICK_MS = 30_000;
const MOST_TRIES = 50;

let isInteractive = false;
let timer;
let watches = 0;

// A timer can fire before the host has taken in the answer to the command that set it. Until then it runs no other.
async function runWhenFree($, command, tries = MOST_TRIES) {
  try {
    await $.command.run(command);
  } catch (error) {
    if (!tries || !/called from a command\.run hook/.test(error.message)) throw error;
    await $.clock.sleep(SETTLE_MS);
    await runWhenFree($, command, tries - 1);
  }
}

// `$.session.compact()` would pass over this plugin's own hook.
export async function queueCompaction($, args, why) {
  Object.assign(main, { cause: why, isOvertaken: false });
  try {
    await runWhenFree($, { command: "compact", args });
  } catch (error) {
    $.ui.log(`Not compacted: ${error.message}`, !why || why === "undo" ? {} : { to: "debug" });
  } finally {
    main.cause = undefined;
    report($);
  }
}

// An answer holds only while these do. A rewind changes the count, and raises no event in older releases.
async function facts($) {
  return JSON.stringify([(await $.session.usage()).context.tokens, await $.session.model(), await isClassified($)]);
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
  if (!isInteractive || main.isRunning || main.isSettled) return;
  timer = $.clock.after(ms, async () => {
    const left = askAt - (await $.clock.now());
    const status = (await $.session.info()).state?.status ?? "idle";
    if (own !== watches || main.isSettled || (isGuarded() && main.ranOn)) return;
    if (left > 0) return watchAfter($, Math.min(left, TICK_MS), askAt);
    if (askAt && status !== "idle") return watchAfter($, TICK_MS, askAt);
    const asked = await facts($);
    const answer = await python($, "watch", { status }).catch((error) => tell($, error.message));
    if (!answer || own !== watches || main.isSettled) return;
    // A message can still get ahead of the compaction that is queued now, and must then be cut itself.
    main.quiet = answer.compact ? undefined : { facts: asked, until: answer.quietUntil ?? Infinity };
    $.ui.log(`between turns: ${JSON.stringify(answer)}`, { to: "debug" });
    if (answer.rewindHint) $.ui.log(answer.rewindHint);
    if (answer.compact && !isGuarded()) await queueCompaction($, "", answer.compact);
    else if (answer.askAt) watchAfter($, SETTLE_MS, answer.askAt);
  });
}

async function beforeMessage($) {
  const { tokens } = (await $.session.usage()).context;
  const isQuiet = main.quiet?.facts === (await facts($)) && (await $.clock.now()) < main.quiet.until;
  // A new session and one that was just compacted have no count, and only a change of mode can matter there.
  const hasNews = tokens || main.isRestored || ((await isClassified($)) && (await $.session.turns()));
  const isCompacting = main.cause && main.isSettled;
  if (!hasNews || isQuiet || isCompacting || isGuarded() || loweredThreshold()) return;
  const busy = (await $.agent.list()).some(({ status }) => ["pending", "running", "waiting"].includes(status));
  const { compact: why } = await python($, "message", { busy }, LONGEST_HOLD_MS);
  if (why && !loweredThreshold()) await lowerThreshold($, why);
}

// A resume, a branch or /clear has put another conversation in this one's place.
export async function switchConversation($) {
  await restoreThreshold($);
  Object.assign(main, { ranOn: undefined, isSettled: false, quiet: undefined });
  loops.delete(undefined);
  lastRequests.delete(undefined);
  forgetFiles();
  watchAfter($, SETTLE_MS);
}

export function startTurn() {
  Object.assign(main, { isRunning: true, quiet: undefined, isOvertaken: Boolean(main.cause) });
  stopWatching();
}

export async function endTurn($) {
  // A turn that was interrupted before any reply has warmed no cache.
  if ((await $.session.usage()).promptCache) main.ranOn = await $.session.model();
  Object.assign(main, { isRunning: false, isSettled: false });
  watchAfter($, SETTLE_MS);
}

export function registerBetweenTurns(on) {
  on("session.start", ($, e, next) => {
    isInteractive = e.isInteractive;
    watchAfter($, 0);
    return next(e);
  });
  on("prompt.submit", async ($, e, next) => {
    if (e.turnId || main.isRunning) return next(e);
    // A compaction that a watch queued now would run after this turn, and break the cache that the turn has warmed.
    stopWatching();
    await beforeMessage($).catch((error) => tell($, error.message));
    const offered = await offersFor($, e.text).catch((error) => (tell($, error.message), []));
    const added = [...(await newsOfFiles($)), ...offered];
    const entered = await next(added.length ? { ...e, context: [...(e.context ?? []), ...added] } : e);
    if (entered.drop !== undefined) {
      await restoreThreshold($);
      watchAfter($, SETTLE_MS);
    }
    return entered;
  });
}
