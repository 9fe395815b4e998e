// /better-compact-settings. Python supplies the rows and saves each change.
import { Bridge } from "./bridge.mjs";
import installed from "./installed.mjs";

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

  const command = { namespace: "palette", name: "better-compact.settings", slashName: "better-compact-settings" };
  const title = `${TITLE} settings`;
  api.keymap.registerLayer({ commands: [{ ...command, title, run: () => void showList().catch(complain) }] });
  api.lifecycle?.onDispose(() => bridge.close());
}

export default { id: "better-compact-settings", tui };
