"""The pi extension. `shim/` runs inside pi and calls `child`; `host` installs it."""
