// Calls of Claude Code's API. Every decision is made in Python: see ../../live/.

const PROTOCOL = 1;
const LONGEST_RUN_MS = 600_000;
const LONGEST_HOLD_MS = 20_000;
const SUMMARY_MS = 180_000;
const SETTLE_MS = 100;
const OWN_TOOLS = /^mcp__plugin_better-compact_archive__(recall|search)$/;

const told = new Set();
// The host draws the kept messages anew, so a report waits until they stand, or it would scroll away.
const reports = [];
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
// While the host's threshold is lowered for a message: why, and the person's own values.
let lowered;
let timer;
let watches = 0;

function tell($, text) {
  if (!told.has(text)) $.ui.log(text);
  told.add(text);
}

function report($) {
  for (const text of reports.splice(0)) $.ui.log(text);
}

async function python($, method, fields, timeoutMs = LONGEST_RUN_MS) {
  // The MCP server's entry names the program, so `install` has one place to pin.
  const { command, args } = JSON.parse(await $.fs.read(`${$.plugin.root}/.mcp.json`)).mcpServers.archive;
  const { context, promptCache } = await $.session.usage({ breakdown: "summary" });
  const { transcriptPath, state } = await $.session.info();
  const project = await $.session.root();
  const stdin = JSON.stringify({
    v: PROTOCOL,
    method,
    session: await $.session.id(),
    project,
    model: await $.session.model(),
    file: transcriptPath,
    window: context.window,
    tokens: context.tokens,
    threshold: context.breakdown?.autoCompactThreshold,
    categories: context.breakdown?.categories,
    cacheExpiresAt: promptCache?.expiresAt,
    status: state?.status,
    ranOn,
    ...fields,
  });
  const run = await $.process
    .run([command, ...args.slice(0, -1), "claude", "--hook"], { stdin, timeoutMs, cwd: project })
    .catch((error) => ({ exitCode: 1, stderr: error.message }));
  if (run.exitCode !== 0) {
    const remedy =
      command === "better-compact"
        ? "Install the better-compact Python package so that this command is on PATH, for example with " +
          "`pipx install .` in its repository, and restart Claude Code."
        : "If the package has moved, run `better-compact install claude-code` again.";
    throw new Error(`Cannot run ${command} (${run.stderr.trim().split("\n").at(-1)}). ${remedy}`);
  }
  if (run.isStdoutTruncated) throw new Error("The compacted conversation is over the 4 MB that a plugin can be handed.");
  const answer = JSON.parse(run.stdout);
  for (const warning of answer.warnings ?? []) tell($, warning);
  if (answer.error) throw new Error(answer.error);
  return answer;
}

async function summarize($, { system, prompt, max_tokens: maxTokens, effort }) {
  const request = { model: await $.session.model(), system, prompt, maxTokens, timeoutMs: SUMMARY_MS };
  const reply = await $.model
    .complete(effort === "inherit" ? request : { ...request, effort })
    .catch((error) => ({ error: error.message }));
  if (!reply.isAnswered) return { error: reply.error ?? reply.reason, status: reply.status };
  const { input_tokens, output_tokens } = reply.usage;
  const stop_reason = output_tokens < maxTokens ? "stop" : "max_tokens";
  return { text: reply.text, model: reply.model, input_tokens, output_tokens, stop_reason };
}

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

async function prune($, e, fields, signal) {
  const answers = {};
  for (;;) {
    const { requests, atOnce, skip, rows, text, tokensAfter } = await python($, "compact", { ...fields, answers });
    if (skip) return { skip };
    if (rows) {
      reports.push(text);
      const byHandle = new Map(e.messages.map((message) => [message.handle, message]));
      return { messages: rows.map((row) => byHandle.get(row.handle) ?? row), tokensAfter };
    }
    const work = async () => {
      while (requests.length) {
        const request = requests.shift();
        answers[request.id] = await summarize($, request);
        signal.throwIfAborted();
      }
    };
    await Promise.all(Array.from({ length: atOnce }, work));
  }
}

async function nativeSummary($, e, next, fields) {
  const { transcriptPath } = await $.session.info();
  const { text } = await python($, "archive", fields).catch(() => ({
    text:
      "[Archive record, not a message from the user.] Better Compact could not run. What it archived earlier is " +
      "plain text under $BETTER_COMPACT_HOME, else ~/.better-compact, and `better-compact recall REF` prints a ref." +
      (transcriptPath ? ` All that the summary replaces is still in ${transcriptPath}, which you can grep.` : ""),
  }));
  const native = await next(e);
  if (!native.messages) return native;
  return { ...native, messages: native.messages.toSpliced(1, 0, { role: "user", text, toolUses: [] }) };
}

async function compact($, e, next) {
  if (e.trigger === "precompute") return { skip: "Better Compact needs no summary ahead of time" };
  const { trigger, agentId, instructions } = e;
  const ours = agentId ? undefined : trigger === "manual" ? cause : lowered?.why;
  await restoreThreshold($);
  const fields = { trigger: ours ?? trigger, agentId, instructions, rows: e.messages.map(slim) };
  if (!agentId) isSettled = true;
  try {
    return await prune($, e, fields, next.signal);
  } catch (error) {
    next.signal.throwIfAborted();
    // Nobody asked for this one, so it must not cost a summary.
    if (ours) return { skip: error.message };
    tell($, `${error.message} Claude Code's own summary runs instead.`);
    return nativeSummary($, e, next, fields);
  }
}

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

function watchAfter($, ms) {
  stopWatching();
  const own = watches;
  // Without a terminal, a queued command would take the place of the run's result.
  if (!isInteractive || isRunning || isSettled) return;
  timer = $.clock.after(ms, async () => {
    const answer = await python($, "watch").catch((error) => tell($, error.message));
    if (!answer || own !== watches || isSettled) return;
    quietUntil = answer.quietUntil ?? Infinity;
    $.ui.log(`between turns: ${JSON.stringify(answer)}`, { to: "debug" });
    if (answer.compact) await queueCompaction($, "", answer.compact);
    else if (answer.waitMs) watchAfter($, answer.waitMs);
  });
}

// A message that is held and sent again would lose its mentions and pictures. So none is held: the host's threshold
// is lowered for a moment, and the host compacts by itself between taking the message and sending it.
async function beforeMessage($) {
  const { tokens, window } = (await $.session.usage()).context;
  const isQuiet = ranOn === (await $.session.model()) && (await $.clock.now()) < quietUntil;
  if (!tokens || isQuiet || isSettled || lowered) return;
  const busy = (await $.agent.list()).some(({ status }) => ["pending", "running", "waiting"].includes(status));
  const { compact: why } = await python($, "message", { busy }, LONGEST_HOLD_MS);
  if (!why) return;
  lowered = {
    why,
    percent: await $.env.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"),
    window: await $.env.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW"),
  };
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "1");
  // With some models the host has no threshold until a window is named.
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", lowered.window ?? String(window));
}

async function restoreThreshold($) {
  if (!lowered) return;
  const { percent, window } = lowered;
  lowered = undefined;
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", percent);
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", window);
}

async function answerCommand($, method, args) {
  const { text } = await python($, method, { args }).catch((error) => ({ text: error.message }));
  return { text, isTextDisplayOnly: true };
}

export function register(on) {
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
  on("command.run", { command: "better-compact:status" }, ($, e) => answerCommand($, "status", e.args));
  on("command.run", { command: "better-compact:preset" }, ($, e) => {
    quietUntil = 0;
    return answerCommand($, "preset", e.args);
  });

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
    if (!loaded.skip) [ranOn, isSettled] = [undefined, false];
    watchAfter($, SETTLE_MS);
    return loaded;
  });
  on("session.state", { status: "idle" }, ($, e, next) => {
    watchAfter($, SETTLE_MS);
    return next(e);
  });
  on("turn.start", ($, e, next) => {
    if (!e.agentId) {
      [isRunning, quietUntil] = [true, 0];
      stopWatching();
    }
    return next(e);
  });
  on("turn.complete", async ($, e, next) => {
    report($);
    if (!e.agentId) {
      await restoreThreshold($);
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
    const entered = await next(e);
    if (entered.drop !== undefined) {
      await restoreThreshold($);
      watchAfter($, SETTLE_MS);
    }
    return entered;
  });
  // Where the host's automatic compaction is off, no compaction has put the threshold back.
  on("session.append", { door: "response" }, async ($, e, next) => {
    await restoreThreshold($);
    return next(e);
  });
}
