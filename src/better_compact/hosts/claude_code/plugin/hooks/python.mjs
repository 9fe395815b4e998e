// Each question is one run of the Python package, with a JSON object in and a JSON object out. `events.py` has both.

import { isClassified } from "./permissions.mjs";
import { lastRequests, main, tell, tellLater } from "./state.mjs";

const PROTOCOL = 3;
const LONGEST_RUN_MS = 600_000;
// A message or a step waits no longer than this.
export const LONGEST_HOLD_MS = 20_000;
const QUOTAS = ["five_hour", "seven_day"];
const ON_PATH = "better-compact";

let offers;
let isUnsaved = false;

export async function run($, input, flag = "--hook") {
  // The MCP server's entry names the program, so `install` has one place to pin.
  const { command, args } = JSON.parse(await $.fs.read(`${$.plugin.root}/.mcp.json`)).mcpServers.archive;
  const start = (program) =>
    $.process.run([...program, "claude", flag], input).catch((error) => ({ stderr: error.message }));
  const pinned = await start([command, ...args.slice(0, -1)]);
  if (pinned.exitCode === 0) return pinned;
  // One that timed out or was interrupted did start.
  const hasMoved = command !== ON_PATH && /ENOENT|not found|No module named/i.test(pinned.stderr);
  const found = hasMoved && (await start([ON_PATH]));
  if (found.exitCode === 0) return found;
  const remedy =
    command === ON_PATH
      ? "Install the better-compact Python package so that this command is on PATH, for example with " +
        "`pipx install .` in its repository, and restart Claude Code."
      : "If the package has moved, run `better-compact install claude-code` again.";
  throw new Error(`Cannot run ${command} (${pinned.stderr.trim().split("\n").at(-1)}). ${remedy}`);
}

// The host can settle on a lower threshold with a process's first request. Until then, the last process's stands in.
async function thresholdOf($, { context: { breakdown }, promptCache }) {
  const key = `threshold of ${await $.session.model()}`;
  const stated = breakdown?.autoCompactThreshold;
  if (!stated || ["env", "settings"].includes(breakdown.autocompactSource)) return stated;
  const known = await $.store.get(key);
  if (promptCache && known !== stated) await $.store.set(key, stated);
  return promptCache ? stated : Math.min(known ?? stated, stated);
}

// Only a subscription's replies tell of its quotas. Until this process has had one, the last process's word stands in.
async function isSubscription($, { rateLimits = [], promptCache }) {
  const known = (await $.store.get("isSubscription")) ?? false;
  const hasQuota = rateLimits.some(({ kind }) => QUOTAS.includes(kind));
  if (!hasQuota && !promptCache) return known;
  if (known !== hasQuota) await $.store.set("isSubscription", hasQuota);
  return hasQuota;
}

export async function python($, method, fields = {}, timeoutMs = LONGEST_RUN_MS) {
  const usage = await $.session.usage({ breakdown: "summary" });
  const { context, promptCache } = usage;
  const { transcriptPath } = await $.session.info();
  const project = await $.session.root();
  const model = await $.session.model();
  const last = lastRequests.get(fields.agentId);
  const stdin = JSON.stringify({
    v: PROTOCOL,
    method,
    session: await $.session.id(),
    project,
    model,
    file: transcriptPath,
    window: context.window,
    tokens: main.isRestored ? undefined : context.tokens,
    threshold: await thresholdOf($, usage),
    categories: context.breakdown?.categories,
    cacheExpiresAt: promptCache?.expiresAt,
    ranOn: main.ranOn,
    // Another model has nothing cached.
    lastRequest: last && (fields.agentId || last.model === model) ? { reply: last.reply, sentAt: last.sentAt } : undefined,
    isSubscription: await isSubscription($, usage),
    isClassified: await isClassified($, fields.agentId),
    ...fields,
  });
  const { stdout, isStdoutTruncated } = await run($, { stdin, timeoutMs, cwd: project });
  if (isStdoutTruncated) throw new Error("The compacted conversation is over the 4 MB that a plugin can be handed.");
  const answer = JSON.parse(stdout);
  for (const warning of answer.warnings ?? []) answer.record ? tellLater(warning) : tell($, warning);
  if (answer.error) throw new Error(answer.error);
  offers = answer.offers;
  isUnsaved ||= Boolean(answer.isUnsaved);
  return answer;
}

// Python erases the archive of a session that the host does not save. If it cannot now, it does at its next start.
export async function endUnsaved($) {
  if (isUnsaved) await python($, "end").catch(() => {});
  isUnsaved = false;
}

// What to add after a prompt, where the settings ask for that.
export async function offersFor($, prompt) {
  const { note } = offers ? await python($, "offer", { prompt }, LONGEST_HOLD_MS) : {};
  return note ? [note] : [];
}
