"""Codex and Claude Code summarize by themselves, often far short of the model's window. The proxy must cut first."""

import re

_ONE_STEP = 12_000
"""The agent counts the newest results before the proxy sees them."""
_CODEX_WINDOW, _CODEX_SHARE = 272_000, 0.9
_CLAUDE_CODE_WINDOW, _CLAUDE_CODE_LONG_WINDOW, _CLAUDE_CODE_RESERVE = 200_000, 400_000, 33_000
_LONG_IN_CLAUDE_CODE = re.compile(r"claude-(?!haiku)[a-z]+-(?:[5-9]|4[-.][7-9](?!\d))")


def codex_threshold(model: str | None, window: int) -> int:
    """`window` is what the person or the request stated, or 0. A larger one means that the agent was told so too."""
    return int(max(window, _CODEX_WINDOW) * _CODEX_SHARE) - _ONE_STEP


def claude_code_threshold(model: str | None, window: int) -> int:
    usual = _CLAUDE_CODE_LONG_WINDOW if _LONG_IN_CLAUDE_CODE.search(model or "") else _CLAUDE_CODE_WINDOW
    return max(window, usual) - _CLAUDE_CODE_RESERVE - _ONE_STEP


def no_threshold(model: str | None, window: int) -> None:
    """For an agent that we do not know."""
