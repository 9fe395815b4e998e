"""Claude Code: its closed sessions, and its plugin."""
