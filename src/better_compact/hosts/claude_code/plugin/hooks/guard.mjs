// An organization's guard skips a personal plugin's compaction hook, and its classic hooks too. A compaction that we
// ordered there would be the host's paid summary. So we order one only after a classic hook has reached us.

import { tell } from "./state.mjs";

export const GUARDED =
  "Your organization's guard keeps personal plugins out of compaction, so Better Compact starts no cut here, and " +
  "Claude Code compacts in its own way. An administrator can allow it in managed settings: `better-compact doctor` " +
  "says how.";

let isHeard = false;

export function isGuarded() {
  return !isHeard;
}

export function noteClassicHook() {
  isHeard = true;
}

// A plugin that was reloaded has missed the session's start, so only a whole turn without such a hook is proof.
export function tellOfGuard($) {
  if (!isHeard) tell($, GUARDED);
}
