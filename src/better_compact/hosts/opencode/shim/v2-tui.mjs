// OpenCode 2's terminal UI: the commands' answers, /better-compact-settings, and the status line.
import { createElement, insert, setProp } from "@opentui/solid";
import { createSignal } from "solid-js";
import { PROGRESS_SHOWN } from "./handover.mjs";
import { statusLine } from "./status-line.mjs";
import { RPC, TITLE } from "./v2-rpc.mjs";

function setup(opencode) {
  const { ui, data } = opencode;
  const plugin = opencode.client.rpc(RPC);
  const shownSession = () => ui.router.current().sessionID;
  const toast = (message, variant) =>
    ui.toast.show({ title: TITLE, message, variant, duration: variant === "warning" ? 15_000 : 8_000 });
  /** The session in which a command waits for a hand-over note. */
  const [waiting, setWaiting] = createSignal();

  // The server runs one copy of the plugin for each folder.
  function ask(method, input, session = shownSession()) {
    const location = (session && data.session.get(session)?.location) || data.location.default();
    return plugin[method](input, { location });
  }

  function showAnswer(answer) {
    ui.dialog.show(() => {
      const box = createElement("scrollbox");
      const text = createElement("text");
      const height = Math.min(answer.split("\n").length + 4, Math.floor(opencode.renderer.height * 0.8));
      for (const [name, value] of Object.entries({ height, paddingLeft: 2, paddingRight: 2, focused: true })) {
        setProp(box, name, value);
      }
      setProp(text, "fg", opencode.theme.text.base);
      insert(text, `${TITLE}\n\n${answer}`);
      insert(box, text);
      return box;
    });
    ui.dialog.set({ size: "xlarge", centered: true });
  }

  async function editSettings() {
    for (let current; ; ) {
      const { rows, warnings } = await ask("dialog", {});
      if (!current && warnings.length) toast(warnings.join("\n"), "warning");
      const options = rows.map((row) => ({ value: row.name, title: row.title, category: row.section, footer: row.text }));
      current = await ui.dialog.select({ title: `${TITLE} settings`, options, current });
      if (current === undefined) return;
      const text = await valueFor(rows.find(({ name }) => name === current));
      const saved = text !== undefined && (await ask("save", { name: current, text }));
      if (saved) toast(saved.text, saved.variant);
    }
  }

  function valueFor({ title, about, text, choices }) {
    if (!choices.length) return ui.dialog.prompt({ title: `${title}: now ${text}`, placeholder: about });
    const options = choices.map((value) => ({ value, title: value, category: about }));
    return ui.dialog.select({ title, options, current: text });
  }

  ui.slot({
    append: "prompt.footer.status",
    render: (footer) =>
      statusLine(opencode.theme.text.muted, () => {
        const session = footer.sessionID;
        const reply = session && data.session.message.list(session).findLast(({ type }) => type === "assistant");
        const glance = () => ask("glance", { session, model: reply.model }, session);
        return reply && { isComplete: Boolean(reply.time.completed), glance };
      }),
  });

  opencode.keymap.layer(() => ({
    mode: "global",
    commands: [
      {
        id: "better-compact.settings",
        title: `${TITLE} settings`,
        palette: true,
        slash: { name: "better-compact-settings" },
        run: () => void editSettings().catch((error) => toast(error.message, "error")),
      },
    ],
  }));

  // OpenCode listens for Escape only during a run, and a command is not one.
  opencode.keymap.layer(() => ({
    enabled: Boolean(waiting()) && waiting() === shownSession(),
    priority: 1,
    commands: [{ bind: "escape", title: "Cut without a note", run: () => void ask("cancel", { session: waiting() }) }],
  }));

  return plugin.events.on("said", ({ data: { session, text, variant, id, progress } }) => {
    if (progress === "command") setWaiting(session);
    else if (session === waiting()) setWaiting();
    // Every terminal UI on this server hears it.
    if (!shownSession() || data.session.root(session) !== data.session.root(shownSession())) return;
    if (progress) return ui.toast.show({ message: text, variant, duration: PROGRESS_SHOWN });
    if (!id) return toast(text, variant);
    showAnswer(text);
    ask("shown", { id }, session).catch(() => {});
  });
}

export default { id: "better-compact-settings", setup };
