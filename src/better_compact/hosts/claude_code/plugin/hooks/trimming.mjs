// Moves what the person does not use out of view, and keeps it in reach. `trimming.py` decides.
// The host takes one hook for an event and a matcher, so these have matchers that let everything through.

import { run } from "./python.mjs";
import { tell } from "./state.mjs";

const LONGEST_WAIT_MS = 8_000;
const LONGEST_RUN_MS = 600_000;
const LONGEST_TASK = 20_000;
const SORT_OF = { skill_listing: "skill", agent_listing_delta: "agent" };

// By id. A resume, a branch or /clear puts another session in the place of the first.
const sessions = new Map();

// On any failure the request goes out as the host made it.
async function ask($, method, fields, timeoutMs = LONGEST_WAIT_MS) {
  try {
    const [session, project, info] = await Promise.all([$.session.id(), $.session.root(), $.session.info()]);
    const stdin = JSON.stringify({ method, session, project, file: info.transcriptPath, ...fields });
    const answer = JSON.parse((await run($, { stdin, timeoutMs, cwd: project }, "--trim")).stdout);
    if (answer.error) throw new Error(answer.error);
    return answer;
  } catch (error) {
    tell($, error.message);
    return {};
  }
}

async function choose($) {
  const [tools, commands, rows] = await Promise.all([$.tool.list(), $.command.list(), $.session.messages()]);
  const hasBegun = rows.some(({ role }) => role === "assistant");
  const last = hasBegun ? await $.session.messages({ last: 1 }).catch(() => []) : [];
  const answer = await ask($, "choose", {
    tools: tools.filter((tool) => !tool.mcp && !tool.registeredBy).map(({ name }) => name),
    commands: commands.filter(({ source }) => source !== "mcp").map(({ name }) => name),
    hasBegun,
    lastRow: last.at?.(-1)?.uuid,
  });
  if (answer.isBehind) ask($, "catch-up", {}, LONGEST_RUN_MS);
  return { isNamed: hasBegun, ...answer };
}

async function open($) {
  const choice = { unused: {}, shortened: {}, deferred: [] };
  const chosen = await choose($).catch((error) => tell($, error.message));
  return { choice, lists: [], brought: [], prompt: "", tasks: new Map(), ...chosen };
}

async function current($) {
  const id = await $.session.id();
  if (!sessions.has(id)) sessions.set(id, open($));
  return sessions.get(id);
}

// Newer releases list the skills before they store a subagent's first message.
async function taskOf($, { tasks }, agentId) {
  const rows = await $.session.messages({ agentId });
  return rows[0]?.text ?? tasks.get((await $.agent.list()).find(({ id }) => id === agentId)?.description) ?? "";
}

// The breakdown has the host describe its tools, and shows whether its search is on.
async function deferredTools($, { choice }) {
  if (!choice.unused.tool?.length) return [];
  const { categories = [] } = (await $.session.usage({ breakdown: "summary" })).context.breakdown ?? {};
  return categories.some(({ isDeferred }) => isDeferred) ? choice.deferred.toSorted() : [];
}

// The host names a tool among the deferred ones only if it was described before the prompt came.
async function describeEarly($) {
  const session = await current($);
  await deferredTools($, session);
  session.isNamed = true;
}

// A session can begin in other ways, too late for that.
async function namesOfTools($) {
  const session = await current($);
  const names = session.isNamed ? [] : await deferredTools($, session);
  session.isNamed = true;
  return names.length ? [`These deferred tools are available via ToolSearch too: ${names.join(", ")}`] : [];
}

async function shorten($, { type, agentId }, text) {
  const session = await current($);
  const { choice } = session;
  if (!choice.unused[SORT_OF[type]]?.length) return text;
  const { skills, agents = [] } = (await $.session.usage({ breakdown: "summary" })).context.breakdown ?? {};
  const found = type === "skill_listing" ? (skills?.skillFrontmatter ?? []) : agents;
  const sources = Object.fromEntries(found.map((each) => [each.name ?? each.agentType, each.source]));
  const prompt = agentId ? await taskOf($, session, agentId) : session.prompt;
  const listing = { type, text };
  const answer = await ask($, "shorten", { choice, listing, sources, prompt, isSubagent: Boolean(agentId) });
  if (!agentId) {
    Object.assign(choice.shortened, answer.shortened);
    session.lists.push(listing);
    // The host lists them again after a compaction, which has taken away what earlier prompts brought.
    session.brought = [];
    // Newer releases store only our text. So the full one goes in a row that the model never reads, for a resume.
    if (answer.text && answer.text !== text) {
      await $.session
        .append({ message: { type: "system", content: [], name: "better-compact.list", data: listing } })
        .catch(() => {});
    }
  }
  return answer.text ?? text;
}

async function broughtBy($, prompt) {
  const session = await current($);
  const { choice, lists } = session;
  session.prompt = prompt;
  if (!Object.values(choice.shortened).flatMap(Object.keys).length) return [];
  // A context that has shrunk was cut or wound back.
  const { tokens = 0 } = (await $.session.usage()).context;
  if (tokens < session.tokens) session.brought = [];
  session.tokens = tokens;
  const { notes = [], brought = [] } = await ask($, "bring", { choice, lists, prompt, brought: session.brought });
  session.brought.push(...brought);
  return notes;
}

// Nothing is stored of a session that the host does not store.
async function store($) {
  const session = await current($);
  const text = JSON.stringify(session.choice);
  if (!session.path || session.stored === text) return;
  if (!(await $.fs.exists((await $.session.info()).transcriptPath))) return;
  session.stored = text;
  await $.fs.write(session.path, text);
}

export function registerTrimming(on) {
  on("session.start", { cwd: /^/ }, async ($, e, next) => {
    await describeEarly($);
    return next(e);
  });

  on("command.run", { command: "clear" }, async ($, e, next) => {
    const cleared = await next(e);
    await describeEarly($);
    return cleared;
  });

  on("tool.describe", async ($, e, next) => {
    const described = await next(e);
    const { choice } = await current($);
    const isPlaced = e.isDeferred || typeof described.isDeferred === "boolean" || e.provider?.plugin !== "engine";
    if (isPlaced || !choice.unused.tool?.includes(e.tool)) return described;
    if (!choice.deferred.includes(e.tool)) choice.deferred.push(e.tool);
    return { ...described, isDeferred: true };
  });

  on("prompt.attachment", { type: Object.keys(SORT_OF) }, async ($, e, next) => {
    const attached = await next(e);
    return attached.text ? { ...attached, text: await shorten($, e, attached.text) } : attached;
  });

  on("prompt.submit", { text: /^/ }, async ($, e, next) => {
    const notes = [...(await namesOfTools($)), ...(await broughtBy($, e.text))];
    return next(notes.length ? { ...e, context: [...(e.context ?? []), ...notes] } : e);
  });

  on("agent.spawn", { prompt: /^/ }, async ($, e, next) => {
    const { tasks } = await current($);
    tasks.set(e.description, `${tasks.get(e.description) ?? ""}\n${e.prompt}`.slice(-LONGEST_TASK));
    return next(e);
  });

  on("session.append", { door: /^response$/ }, async ($, e, next) => {
    const appended = await next(e);
    await store($).catch((error) => tell($, error.message));
    return appended;
  });

  on("command.run", { command: ["better-compact:status", "better-compact:context"] }, async ($, e, next) => {
    const [status, session] = await Promise.all([next(e), current($)]);
    const fields = { command: e.command, choice: session.choice, deferred: await deferredTools($, session) };
    const { text } = await ask($, "tell", fields, LONGEST_RUN_MS);
    return text ? { ...status, text: `${status.text}\n\n${text}` } : status;
  });
}
