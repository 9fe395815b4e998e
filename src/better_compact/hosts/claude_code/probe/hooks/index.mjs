// Tells `install` and `doctor` whether an organization's guard skips the hooks of a personal plugin.

let isHeard = false;

export function register(on) {
  on("classic.SessionStart", ($, e, next) => {
    isHeard = true;
    return next(e);
  });
  on("session.start", async ($, e, next) => {
    // A plugin that the organization enables is not a personal one.
    const { enabledPlugins = {} } = await $.settings.read({ source: "policy" });
    const isAllowed = Object.entries(enabledPlugins).some(([id, isOn]) => isOn && id.startsWith("better-compact@"));
    await $.fs.write(await $.env.get("BETTER_COMPACT_VERDICT"), isHeard || isAllowed ? "heard" : "guarded");
    return next(e);
  });
}
