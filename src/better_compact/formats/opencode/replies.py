"""What OpenCode recorded of each request to the model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from better_compact.formats.base import Message
from better_compact.history.items import History


class Reply(NamedTuple):
    at: int
    """The index of its message."""
    model: str
    """provider/model"""
    started: float
    ended: float
    """Seconds. The end includes its tool calls, and is 0 while it runs."""
    input_tokens: int
    """Cached ones too."""
    output_tokens: int
    failed: bool


def replies_newest_first(messages: Sequence[Message]) -> Iterator[Reply]:
    """Not the native summary, whose request shares nothing with the rest, nor a command that the person ran."""
    for at in reversed(range(len(messages))):
        info = messages[at]["info"]
        error = _at(info, "error", "name")
        asked = error or any(part["type"] == "step-start" for part in messages[at]["parts"])
        if info["role"] != "assistant" or info.get("summary") or not asked:
            continue
        tokens = info.get("tokens")
        yield Reply(
            at=at,
            model=f"{info.get('providerID')}/{info.get('modelID')}",
            started=_number(info, "time", "created") / 1000,
            ended=_number(info, "time", "completed") / 1000,
            input_tokens=_number(tokens, "input") + sum(_number(tokens, "cache", key) for key in ("read", "write")),
            output_tokens=_number(tokens, "output") + _number(tokens, "reasoning"),
            failed=error not in (None, "MessageAbortedError"),
        )


def tokens_before(history: History, reply: Reply) -> int:
    return sum(item.tokens for item in history.items if item.place.message < reply.at)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(value: Any, *keys: str) -> int:
    found = _at(value, *keys)
    return int(found) if isinstance(found, int | float) and 0 < found < 2**53 else 0
