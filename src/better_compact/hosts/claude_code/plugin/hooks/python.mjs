// Each question is one run of the Python package, with a JSON object in and a JSON object out.

const PROTOCOL = 2;
const LONGEST_RUN_MS = 600_000;
const ON_PATH = "better-compact";

const told = new Set();
let offers;

export function tell($, text) {
  if (!told.has(text)) $.ui.log(text);
  told.add(text);
}

async function run($, input) {
  // The MCP server's entry names the program, so `install` has one place to pin.
  const { command, args } = JSON.parse(await $.fs.read(`${$.plugin.root}/.mcp.json`)).mcpServers.archive;
  const start = (program) =>
    $.process.run([...program, "claude", "--hook"], input).catch((error) => ({ stderr: error.message }));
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

export async function python($, method, fields, timeoutMs = LONGEST_RUN_MS) {
  const usage = await $.session.usage({ breakdown: "summary" });
  const { context, promptCache } = usage;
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
    threshold: await thresholdOf($, usage),
    categories: context.breakdown?.categories,
    cacheExpiresAt: promptCache?.expiresAt,
    status: state?.status,
    ...fields,
  });
  const { stdout, isStdoutTruncated } = await run($, { stdin, timeoutMs, cwd: project });
  if (isStdoutTruncated) throw new Error("The compacted conversation is over the 4 MB that a plugin can be handed.");
  const answer = JSON.parse(stdout);
  for (const warning of answer.warnings ?? []) tell($, warning);
  if (answer.error) throw new Error(answer.error);
  offers = answer.offers;
  return answer;
}

// What to add after a prompt, where the settings ask for that.
export async function offersFor($, prompt, timeoutMs) {
  const { offer } = offers ? await python($, "offer", { prompt }, timeoutMs) : {};
  return offer ? [offer] : [];
}
