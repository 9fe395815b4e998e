"""The lines of a Claude Code session file, one message each."""

from better_compact.formats.claude_code.entries import ClaudeCodeFormat

FORMAT = ClaudeCodeFormat()
