// OpenCode 1's /better-compact-settings and status line. Python supplies the words, and saves each change.
import { Bridge } from "./bridge.mjs";
import installed from "./installed.mjs";
import { isForANote } from "./scratch.mjs";
import { statusLine } from "./status-line.mjs";

const TITLE = "Better Compact";

async function tui(api) {
  const bridge = new Bridge(installed);
  const { ui } = api;
  const ask = (method, params) => bridge.call(method, { project: api.state.path.directory, ...params });
  const toast = (message, variant) => ui.toast({ title: TITLE, message, variant, duration: 8_000 });
  const complain = (error) => toast(error.message, "error");

  async function showList(current) {
    const { rows, warnings } = await ask("dialog");
    if (!current && warnings.length) toast(warnings.join("\n"), "warning");
    const options = rows.map((row) => ({ value: row.name, title: row.title, category: row.section, footer: row.text }));
    const onSelect = ({ value }) => edit(rows.find(({ name }) => name === value));
    ui.dialog.replace(() => ui.DialogSelect({ title: `${TITLE} settings`, options, current, onSelect }));
  }

  function edit({ name, title, about, text, choices }) {
    const save = (text) =>
      ask("save", { name, text })
        .then((said) => toast(said, "success"), complain)
        .then(() => showList(name))
        .catch(complain);
    const options = choices.map((value) => ({ value, title: value, category: about }));
    ui.dialog.replace(() =>
      choices.length
        ? ui.DialogSelect({ title, options, current: text, onSelect: ({ value }) => save(value) })
        : ui.DialogPrompt({ title: `${title}: now ${text}`, placeholder: about, onConfirm: save }),
    );
  }

  function latestReply() {
    const session = api.route.current.params?.sessionID;
    const reply = session && api.state.session.messages(session).findLast(({ role }) => role === "assistant");
    if (!reply) return;
    const known = api.state.provider.find(({ id }) => id === reply.providerID)?.models[reply.modelID];
    const model = { provider: reply.providerID, id: reply.modelID, name: known?.api?.id, sdk: known?.api?.npm };
    Object.assign(model, { limit: known?.limit, cacheTtl: known?.options?.cacheControl?.ttl });
    return { isComplete: Boolean(reply.time.completed), glance: () => ask("glance", { session, model }) };
  }

  // OpenCode listens for Escape only during a run, and a command is not one.
  api.event.on("session.created", ({ properties: { info } }) => {
    const sessionID = info.parentID;
    if (!isForANote(info) || sessionID !== api.route.current.params?.sessionID) return;
    if ((api.state.session.status(sessionID)?.type ?? "idle") !== "idle") return;
    const escape = { key: "escape", cmd: () => void api.client.session.abort({ sessionID }).catch(complain) };
    const unbind = api.keymap.registerLayer({ bindings: [escape] });
    const off = api.event.on("session.deleted", ({ properties }) => properties.info.id === info.id && (unbind(), off()));
  });

  api.slots.register({ slots: { app_bottom: () => statusLine(api.theme.current.textMuted, latestReply) } });
  const command = { namespace: "palette", name: "better-compact.settings", slashName: "better-compact-settings" };
  const title = `${TITLE} settings`;
  api.keymap.registerLayer({ commands: [{ ...command, title, run: () => void showList().catch(complain) }] });
  api.lifecycle?.onDispose(() => bridge.close());
}

export default { id: "better-compact-settings", tui };
