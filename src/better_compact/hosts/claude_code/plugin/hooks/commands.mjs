// The plugin's slash commands. None of them reaches the model.

import { queueCompaction } from "./between-turns.mjs";
import { GUARDED, isGuarded } from "./guard.mjs";
import { python } from "./python.mjs";
import { SETTLE_MS, loops, main } from "./state.mjs";

// Python answers every command that needs nothing of the host.
const ANSWERED_BY_PYTHON = /^better-compact:(?!compact$|rewind$)/;

function shown(text) {
  return { text, isTextDisplayOnly: true };
}

// No command may be run from inside a command's hook.
async function afterThisCommand($, ms, work) {
  const isHeadless = !(await isInTerminal($));
  const done = new Promise((resolve) => $.clock.after(ms, () => resolve(work())));
  // A headless run must wait for the work before it exits. In the terminal of older releases, that would hold the turn.
  if (isHeadless) $.session.waitUntil(done, { label: "a command" });
}

async function isInTerminal($) {
  return (await $.session.surfaces()).includes("terminal");
}

async function answer($, { command, args }) {
  // A command may change the settings, on which Python's last answers rest.
  main.quiet = undefined;
  for (const loop of loops.values()) loop.answer = undefined;
  const fields = { name: command.split(":")[1], args, isGuarded: isGuarded() };
  const { text, note, compact } = await python($, "command", fields).catch((error) => ({ text: error.message }));
  if (compact) await afterThisCommand($, 0, () => queueCompaction($, "", compact));
  // Auto mode's classifier would take a row that we append for the person's words. It gets no command's context.
  return note ? { ...shown(text), context: [note] } : shown(text);
}

// The host ignores changes to the file of a session that is open, so it is told to resume that same session.
export async function reloadSession($) {
  main.isRestored = true;
  const id = await $.session.id();
  try {
    await $.session.load({ id });
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    // Older releases lack that call, and resume only a session that is not the open one.
    await $.command.run({ command: "clear", args: "" });
    await $.command.run({ command: "resume", args: id });
  }
}

async function rewind($) {
  if ((await python($, "rewind")).isSo) await reloadSession($);
  await $.command.run({ command: "rewind", args: "" });
}

export function registerCommands(on) {
  on("command.run", { command: ANSWERED_BY_PYTHON }, ($, e) => answer($, e));
  on("command.run", { command: "better-compact:compact" }, async ($, e) => {
    if (isGuarded()) return shown(GUARDED);
    await afterThisCommand($, 0, () => queueCompaction($, e.args));
    return shown("Compacting.");
  });
  on("command.run", { command: "better-compact:rewind" }, async ($) => {
    if (!(await isInTerminal($))) return shown("Only Claude Code's terminal has /rewind.");
    if (main.isRunning) return shown("Wait for the turn to end, or interrupt it.");
    const failed = (error) => $.ui.log(`Not rewound: ${error.message}`);
    // The host first stores the lines of this very command.
    await afterThisCommand($, 3 * SETTLE_MS, () => rewind($).catch(failed));
    return shown("Undoing the cuts. If the context is then large, it is cut again before your next message.");
  });
}
