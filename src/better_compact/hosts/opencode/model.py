"""What follows from OpenCode's description of a model: its window, OpenCode's own threshold, the cache's lifetime."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from better_compact.engine.models import known_window, usual_cache_ttl
from better_compact.hosts.bridge.protocol import Request
from better_compact.settings import Settings
from better_compact.summaries.exchange import EFFORTS, nearest_effort

_OUTPUT_CAP = 32_000
_RESERVE = 20_000
_MINUTES_5, _HOUR = 300, 3_600


@dataclass(frozen=True)
class Model:
    key: str = ""
    """provider/model, as messages name it."""
    name: str = ""
    """As the provider knows it."""
    sdk: str = ""
    context: int = 0
    input_limit: int = 0
    output_limit: int = 0
    reserved: int | None = None
    """`compaction.reserved` in OpenCode's configuration."""
    variant: str | None = None
    variants: tuple[str, ...] = ()
    long_cache: bool = False

    @classmethod
    def described_in(cls, request: Request) -> Self:
        facts = Request(request.maybe("model", dict) or {})
        limit: dict[str, Any] = facts.maybe("limit", dict) or {}
        return cls(
            key=f"{facts.maybe('provider', str)}/{facts.maybe('id', str)}",
            name=facts.maybe("name", str) or facts.maybe("id", str) or "",
            sdk=facts.maybe("sdk", str) or "",
            context=int(limit.get("context") or 0),
            input_limit=int(limit.get("input") or 0),
            output_limit=int(limit.get("output") or 0),
            reserved=request.maybe("reserved", int),
            variant=facts.maybe("variant", str),
            variants=tuple(facts.maybe("variants", list) or ()),
            long_cache=facts.maybe("cacheTtl", str) == "1h",
        )

    @cached_property
    def window(self) -> int | None:
        limits = [limit for limit in (self.context, self.input_limit) if limit > 0]
        return min(limits) if limits else known_window(self.name)

    @property
    def native_threshold(self) -> int | None:
        """OpenCode summarizes once a request and its reply together reach this."""
        cap = os.environ.get("OPENCODE_EXPERIMENTAL_OUTPUT_TOKEN_MAX", "")
        most = int(cap) if cap.isdecimal() and int(cap) else _OUTPUT_CAP
        output = min(self.output_limit, most) or most
        reserve = min(_RESERVE, output) if self.reserved is None else self.reserved
        threshold = self.input_limit - reserve if self.input_limit else self.context - output
        return threshold if self.context and threshold > 0 else None

    def cache_lifetime(self, settings: Settings) -> float | None:
        if self.long_cache:
            return _HOUR
        # Others who serve Anthropic's API are sent the same five-minute markers, but may keep a cache longer.
        marked = _MINUTES_5 if self.sdk == "@ai-sdk/anthropic" else None
        return usual_cache_ttl(self.name) or settings.cache_ttl or marked

    def variant_by_effort(self) -> dict[str, str | None]:
        """Where there is no level at or below the one wanted, the model's default is nearer than the session's."""
        nearest = {effort: nearest_effort(effort, self.variants) for effort in EFFORTS}
        return {effort: None if level == "inherit" else level for effort, level in nearest.items()} | {
            "inherit": self.variant
        }
