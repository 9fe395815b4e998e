// How OpenCode 2's terminal UI reaches the plugin, which runs in its server.

const anything = { type: "object" };

export const TITLE = "Better Compact";
export const RPC = {
  id: "better-compact",
  methods: Object.fromEntries(
    ["dialog", "save", "glance", "shown", "cancel"].map((name) => [name, { input: anything, output: anything }]),
  ),
  events: { said: { schema: anything } },
};
