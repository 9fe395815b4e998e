"""The real hosts, each set up in a sandbox to talk only to the scripted model server."""

from .base import Host
from .claude_code import ClaudeCode
from .codex import Codex
from .omp import Omp
from .opencode import OpenCode, OpenCode2
from .pi import Pi

__all__ = ["ClaudeCode", "Codex", "Host", "Omp", "OpenCode", "OpenCode2", "Pi"]
