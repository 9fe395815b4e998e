// The permission mode, and the permission for our own tools.

const OWN_TOOLS = /^mcp__plugin_better-compact_archive__(recall|search)$/;

// By agent. Older releases tell the mode only to classic hooks.
const modes = new Map();
let modeBeforePlan;

// Whether auto mode's classifier reads this agent's conversation. It goes on doing so in a plan mode that follows.
export async function isClassified($, agentId) {
  const { value: mode = modes.get(undefined) } = await $.state.get({ plugin: "engine", key: "mode" });
  if (mode !== "plan") modeBeforePlan = mode;
  return modeBeforePlan === "auto" || (agentId !== undefined && modes.get(agentId) === "auto");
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
