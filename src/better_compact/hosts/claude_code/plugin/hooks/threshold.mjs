// Starts a compaction before a request: the host's threshold is lowered for a moment, and it compacts by itself.
// A message that was held and sent again would lose its mentions and pictures, and no other compaction may start
// inside a turn.

// While the threshold is lowered: why, for which agent, and the person's own values.
let lowered;

export function loweredThreshold() {
  return lowered;
}

export async function lowerThreshold($, why, agentId) {
  const now = (lowered = { why, agentId });
  now.isOver = new Promise((resolve) => (now.end = resolve));
  now.percent = await $.env.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE");
  now.window = await $.env.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW");
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "1");
  // With some models the host has no threshold until a window is named.
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", now.window ?? String((await $.session.usage()).context.window));
}

export async function restoreThreshold($, agentId) {
  if (!lowered || lowered.agentId !== agentId) return;
  const { percent, window, end } = lowered;
  await $.env.set("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", percent);
  await $.env.set("CLAUDE_CODE_AUTO_COMPACT_WINDOW", window);
  lowered = undefined;
  end();
}
