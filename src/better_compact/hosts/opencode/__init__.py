"""The OpenCode plugin. `shim/` runs inside OpenCode and calls `child`; `host` installs it."""
