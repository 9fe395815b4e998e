"""What a reply of pi or Oh My Pi records of the request that it answered."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from better_compact.formats import Message
from better_compact.formats.caching import Counted


class _Reply(NamedTuple):
    started: float
    """Seconds since the epoch."""
    input_tokens: int
    """Cached ones included."""


def usage_since(messages: Sequence[Message], prepared: float) -> int:
    """The provider's count for the request prepared at that time, or 0. A session can be wound back or run alone."""
    latest = [reply for reply in islice(_newest_first(messages), 2) if reply.started >= prepared]
    return latest[0].input_tokens if len(latest) == 1 else 0


def counts_in(messages: Sequence[Message]) -> Iterator[Counted]:
    """Newest first."""
    for message in reversed(messages):
        if message.get("role") == "assistant":
            yield Counted(input_tokens(message), _sum_of(message, "cacheRead", "cacheWrite"))


def input_tokens(message: Message) -> int:
    return _sum_of(message, "input", "cacheRead", "cacheWrite")


def _sum_of(message: Message, *keys: str) -> int:
    usage = message.get("usage")
    counts = [usage.get(key) for key in keys] if isinstance(usage, dict) else []
    return sum(count for count in counts if type(count) is int and 0 <= count < 10**9)


def has_usage(message: Message) -> bool:
    was_answered = message["role"] == "assistant" and message.get("stopReason") not in ("aborted", "error")
    return was_answered and input_tokens(message) > 0


def with_size_after(reply: Message, before: int, after: int) -> Message:
    """The reply once its context has shrunk. Only the total changes, so cost reports still add up."""
    total = max(after, input_tokens(reply) * after // max(before, 1))
    return {**reply, "usage": {**reply["usage"], "totalTokens": total}}


def _newest_first(messages: Sequence[Message]) -> Iterator[_Reply]:
    for message in reversed(messages):
        if message["role"] == "assistant" and type(stamp := message.get("timestamp")) is int:
            yield _Reply(stamp / 1000, input_tokens(message))
