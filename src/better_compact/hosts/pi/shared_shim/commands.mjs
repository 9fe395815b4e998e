// The slash commands and the recall tool.
import { getSettingsListTheme } from "@earendil-works/pi-coding-agent";
import { SettingsList } from "@earendil-works/pi-tui";
import { companionOf } from "./companion.mjs";
import installed from "./installed.mjs";

/** `run` returns the text to show. */
export function addCommand(api, name, description, run, choices = []) {
  api.registerCommand(name, {
    description,
    getArgumentCompletions: (typed) => {
      const open = choices.filter((choice) => choice.startsWith(typed) && choice !== typed);
      return open.length ? open.map((value) => ({ value, label: value })) : null;
    },
    async handler(args, ctx) {
      const companion = companionOf(ctx);
      companion.ctx = ctx;
      try {
        companion.say(await run(companion, args ?? "", ctx));
      } catch (error) {
        companion.say(`Better Compact: ${error.message}`, "error");
        if (!ctx.hasUI) companion.host.failRun();
      }
    },
  });
}

export const saving = (name) => async (companion, value) => (await companion.call("save", { name, value })).text;

export function addCommands(api) {
  for (const { name, typed, about, choices } of installed.commands) {
    const run = async (companion, words) => (await companion.command(name, words)).text;
    addCommand(api, typed, about, name === "settings" ? settings : run, choices);
  }
}

export function addRecallTool(api) {
  api.registerTool({
    ...installed.recall,
    name: installed.recallName,
    label: "Recall",
    // Oh My Pi would otherwise only list the tool in its prompt, and ask before running it.
    loadMode: "essential",
    approval: "read",
    async execute(_id, args, signal, _onUpdate, ctx) {
      const { text, images } = await companionOf(ctx).call("recall", { arguments: args }, { signal });
      return { content: [{ type: "text", text }, ...images.map((image) => ({ type: "image", ...image }))], details: {} };
    },
  });
}

async function settings(companion, _, ctx) {
  const { rows, text } = await companion.call("settings");
  if (ctx.mode !== "tui") return text;
  let saved = Promise.resolve("");
  await ctx.ui.custom((tui, theme, _keys, done) => {
    const change = (name, value) => {
      saved = saved.then(() => saving(name)(companion, value)).catch((error) => undo(error));
    };
    const undo = async (error) => {
      companion.say(`Better Compact: ${error.message}`, "error");
      const stored = await companion.call("settings").catch(() => ({ rows: [] }));
      for (const row of stored.rows) list.updateValue(row.name, row.text);
      tui.requestRender();
    };
    const items = rows.map(({ name, title, about, text, choices, steps }) => ({
      id: name,
      label: title,
      description: about,
      currentValue: text,
      values: [...choices, ...steps],
    }));
    const list = new SettingsList(items, items.length, getSettingsListTheme(), change, () => done());
    return {
      render: (width) => [theme.fg("accent", theme.bold("Better Compact".slice(0, width))), "", ...list.render(width)],
      invalidate: () => list.invalidate(),
      handleInput(data) {
        list.handleInput(data);
        tui.requestRender();
      },
    };
  });
  const last = await saved;
  companion.idle.check("opened");
  return last;
}
