// The permission mode, and the permission for our own tools.

const OWN_TOOLS = /^mcp__plugin_better-compact_archive__(recall|search)$/;

// By agent. Older releases tell the mode only to classic hooks.
const modes = new Map();
let modeBeforePlan;

async function modeOf($) {
  const { value: mode = modes.get(undefined) } = await $.state.get({ plugin: "engine", key: "mode" });
  return mode;
}

async function planKey($) {
  return `classifies plans of ${await $.session.model()}`;
}

// Whether auto mode's classifier reads this agent's conversation.
export async function isClassified($, agentId) {
  const mode = await modeOf($);
  if (mode !== "plan") modeBeforePlan = mode;
  if (modeBeforePlan === "auto" || (agentId !== undefined && modes.get(agentId) === "auto")) return true;
  return mode === "plan" && (await $.store.get(await planKey($))) === true;
}

// It serves plan mode too, wherever auto mode is on offer. Only its being asked there tells us that.
export async function noteClassifier($) {
  if ((await modeOf($)) === "plan" && !(await isClassified($))) await $.store.set(await planKey($), true);
}

export function noteMode({ agent_id, permission_mode }) {
  modes.set(agent_id, permission_mode);
}

export function registerPermissions(on) {
  // Both tools only read the archive. A rule or a hook that asks or denies still stands.
  on("tool.check", { tool: OWN_TOOLS }, async ($, e, next) => {
    const verdict = await next(e);
    const isDefault = verdict.decision === "ask" && !(verdict.rule || verdict.hook || verdict.plugin || verdict.ceiling);
    return isDefault ? { decision: "allow" } : verdict;
  });
}
