"""Claude Code's session files."""

from better_compact.files.claude_code.session import ClaudeCodeFile

FILE_TYPE = ClaudeCodeFile
