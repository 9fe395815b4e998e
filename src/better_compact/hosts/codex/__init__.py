"""Codex lets no hook change a request. So closed sessions are compacted in their files, and live ones by the proxy."""
