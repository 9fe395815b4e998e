"""Whether a conversation is read from a prompt cache, by what the provider counted of its requests."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple, Self

from better_compact.core.prices import LONG_TTL
from better_compact.formats.models import family_of

NOT_MARKED = "the conversation is not marked for the prompt cache, so asking would cost as much as a new request"
NONE_REPORTED = "the provider reports no use of a prompt cache, so one would cost as much as a new request"

REPLIES_JUDGED = 3
_REPLIES_SEARCHED = 12
"""A failed request has no count, and some servers never give one."""
_LEAST_CACHED = 4_096
"""Some models cache no shorter prompt, though it is marked."""
_BESIDE_THE_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens")


class Counted(NamedTuple):
    """What the provider counted of one request."""

    input_tokens: int = 0
    """The whole prompt, cached parts too."""
    cached_tokens: int = 0
    """Those that were read from the cache or written to it."""
    lifetime: float | None = None
    """Of what was written, where that is Anthropic's longer one."""

    @classmethod
    def of(cls, usage: Mapping[str, Any]) -> Self | None:
        """From an answer's `usage`, in any of the three APIs. None where that does not tell the request's size."""
        # The totals add up all rounds, as when an advisor was consulted. The first round held just the request.
        usage = next((each for each in usage.get("iterations") or () if each.get("type") == "message"), usage)
        # Tools that run on the server add each of their rounds to the count.
        if any((usage.get("server_tool_use") or {}).values()):
            return None
        beside = sum(usage.get(key) or 0 for key in _BESIDE_THE_INPUT)
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        within = (details.get("cached_tokens") or 0) + (details.get("cache_write_tokens") or 0)
        tokens = usage.get("prompt_tokens") or (usage.get("input_tokens") or 0) + beside
        if not (isinstance(tokens, int) and 0 < tokens < 10**9):
            return None
        return cls(tokens, max(beside, within), lifetime_in(usage.get("cache_creation") or {}))

    @property
    def was_cached(self) -> bool:
        """A marker on the system prompt alone covers too little."""
        return 2 * self.cached_tokens >= self.input_tokens > 0


class RecentCounts:
    """Of one session, for a driver whose history holds none. Where writes are not reported, one miss proves nothing."""

    def __init__(self) -> None:
        self.newest_first: tuple[Counted, ...] = ()

    def add(self, counted: Counted | None) -> None:
        if counted and counted.input_tokens:
            self.newest_first = (counted, *self.newest_first)[:REPLIES_JUDGED]

    @property
    def show_a_cache(self) -> bool:
        return any(each.was_cached for each in self.newest_first)


def lifetime_in(writes: Mapping[str, Any]) -> float | None:
    return LONG_TTL if writes.get("ephemeral_1h_input_tokens") else None


def caches_only_on_request(model: str | None) -> bool:
    """Other makers cache by themselves, even where they imitate Anthropic's format, and some do not report it."""
    return family_of(model) == "claude"


def has_cache(model: str | None, newest_first: Iterable[Counted]) -> bool:
    """False only where it is known that each request pays the full input price."""
    newest = _newest(newest_first)
    if not (caches_only_on_request(model) and newest and newest[0].input_tokens >= _LEAST_CACHED):
        return True
    return any(each.was_cached for each in newest)


def why_no_note(newest_first: Iterable[Counted]) -> str:
    """A note is asked for only while there is a sign that its request will be read from a cache."""
    newest = _newest(newest_first)
    return NONE_REPORTED if len(newest) == REPLIES_JUDGED and not any(each.cached_tokens for each in newest) else ""


def _newest(newest_first: Iterable[Counted]) -> list[Counted]:
    counted = (each for each in islice(newest_first, _REPLIES_SEARCHED) if each.input_tokens)
    return list(islice(counted, REPLIES_JUDGED))
