"""What a reply records of the request that it answered."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from better_compact.formats.base import Message


class Reply(NamedTuple):
    started: float
    """Seconds since the epoch."""
    input_tokens: int
    """Cached ones included."""


def usage_since(messages: Sequence[Message], prepared: float) -> int:
    """The provider's count for the request prepared at that time, or 0. A session can be wound back or run alone."""
    latest = [reply for reply in islice(_newest_first(messages), 2) if reply.started >= prepared]
    return latest[0].input_tokens if len(latest) == 1 else 0


def input_tokens(message: Message) -> int:
    usage = message.get("usage")
    counts = [usage.get(key) for key in ("input", "cacheRead", "cacheWrite")] if isinstance(usage, dict) else []
    return sum(count for count in counts if type(count) is int and 0 <= count < 10**9)


def _newest_first(messages: Sequence[Message]) -> Iterator[Reply]:
    for message in reversed(messages):
        if message["role"] == "assistant" and type(stamp := message.get("timestamp")) is int:
            yield Reply(stamp / 1000, input_tokens(message))
