// /better-compact-settings, and the status line. Python supplies the rows and the words, and saves each change.
import { createElement, insert, setProp } from "@opentui/solid";
import { createEffect, createSignal, onCleanup } from "solid-js";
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

  function statusLine() {
    const [line, setLine] = createSignal("");
    createEffect(() => {
      const session = api.route.current.params?.sessionID;
      // Read here, so that each reply draws the line again.
      const reply = session && api.state.session.messages(session).findLast(({ role }) => role === "assistant");
      if (!reply) return setLine("");
      if (!reply.time.completed) return;
      const known = api.state.provider.find(({ id }) => id === reply.providerID)?.models[reply.modelID];
      const model = { provider: reply.providerID, id: reply.modelID, name: known?.api?.id, sdk: known?.api?.npm };
      Object.assign(model, { limit: known?.limit, cacheTtl: known?.options?.cacheControl?.ttl });
      let timer;
      let isCurrent = true;
      async function draw() {
        const { status, redraw } = await ask("glance", { session, model }).catch(() => ({}));
        if (!isCurrent) return;
        setLine(status ?? "");
        // A cut can come after the cache has expired.
        timer = setTimeout(draw, (redraw ?? 60) * 1000).unref();
      }
      draw();
      onCleanup(() => ((isCurrent = false), clearTimeout(timer)));
    });
    const text = createElement("text");
    setProp(text, "fg", api.theme.current.textMuted);
    setProp(text, "marginLeft", 2);
    createEffect(() => setProp(text, "visible", Boolean(line())));
    insert(text, line);
    return text;
  }

  api.slots.register({ slots: { app_bottom: statusLine } });
  const command = { namespace: "palette", name: "better-compact.settings", slashName: "better-compact-settings" };
  const title = `${TITLE} settings`;
  api.keymap.registerLayer({ commands: [{ ...command, title, run: () => void showList().catch(complain) }] });
  api.lifecycle?.onDispose(() => bridge.close());
}

export default { id: "better-compact-settings", tui };
