"""Which of the person's arguments to Claude Code still apply when a session is reopened."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

SWITCHES = frozenset(
    {"-c", "--continue", "-p", "--print", "-h", "--help", "-v", "--version", "--verbose", "--bare", "--brief", "--ide"}
    | {"--allow-account-switch", "--allow-dangerously-skip-permissions", "--dangerously-skip-permissions"}
    | {"--ax-screen-reader", "--bg", "--background", "--chrome", "--no-chrome", "--desktop", "--tmux"}
    | {"--disable-slash-commands", "--exclude-dynamic-system-prompt-sections", "--fork-session"}
    | {"--forward-subagent-text", "--include-hook-events", "--include-partial-messages", "--replay-user-messages"}
    | {"--no-session-persistence", "--restricted", "--safe-mode", "--strict-mcp-config"}
)
"""Flags with no value. Any flag that is named in neither set is taken to have one."""
LISTS = frozenset(
    {"--add-dir", "--allowedTools", "--allowed-tools", "--disallowedTools", "--disallowed-tools"}
    | {"--betas", "--file", "--mcp-config", "--tools"}
)
_CHOOSE_A_SESSION = frozenset(
    {"-c", "--continue", "-r", "--resume", "--session-id", "--fork-session", "--from-pr", "--teleport"}
    | {"-w", "--worktree", "--tmux"}
)
_TAKE_ANY_TEXT = frozenset({"--system-prompt", "--append-system-prompt", "-n", "--name"})


def lasting(arguments: Sequence[str]) -> list[str]:
    """Without the first prompt, which was sent already, and without the flags that chose or made the session."""
    return [word for flag, words in _options(arguments) if flag not in _CHOOSE_A_SESSION for word in words]


def flags_in(arguments: Sequence[str]) -> set[str]:
    return {flag for flag, _ in _options(arguments)}


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    rest = list(arguments)
    while rest and (word := rest.pop(0)) != "--":
        if not word.startswith("-") or word == "-":
            continue
        if not word.startswith("--") and len(word) > 2:
            # Short flags run together, as in -cp, or hold their value, as in -rID.
            if word[:2] in SWITCHES:
                rest[:0] = [word[:2], f"-{word[2:]}"]
            else:
                yield word[:2], [word]
            continue
        flag, has_value, _ = word.partition("=")
        values = [] if has_value or flag in SWITCHES else list(takewhile(lambda each: not each.startswith("-"), rest))
        if flag not in LISTS:
            values = rest[:1] if flag in _TAKE_ANY_TEXT and not has_value else values[:1]
        del rest[: len(values)]
        yield flag, [word, *values]
