// Reads Oh My Pi's own settings. Version 18.3 replaced `settings.get` with a registry.

/** Gives a function from a setting's id to its present value. */
export async function settingsReader({ settings }) {
  if (typeof settings.get === "function") return (id) => settings.get(id);
  const { lookup } = await import("@oh-my-pi/pi-coding-agent/config/registry");
  return (id) => lookup(id).get(settings);
}
