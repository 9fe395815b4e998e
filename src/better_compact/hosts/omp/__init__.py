"""The Oh My Pi extension. `shim/` runs inside it and calls `child`; `host` installs it."""
