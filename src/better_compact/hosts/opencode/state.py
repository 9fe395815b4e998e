"""What OpenCode tells of a session and its model, as a `HostState`."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

from better_compact.core.policy import SHELL_WAY_BACK, CacheUse, Calibration, HostState, Reading, expiry_before_message
from better_compact.formats.models import UNKNOWN_WINDOW, known_window, usual_cache_ttl
from better_compact.hosts.bridge.child import Mirror
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode.format import Reply, replies_newest_first, tokens_before
from better_compact.hosts.opencode.host import RECALL_TOOL
from better_compact.settings import SettingsSource
from better_compact.settings.model import Settings
from better_compact.summaries.exchange import EFFORTS, nearest_effort

_OUTPUT_CAP = 32_000
_RESERVE = 20_000
_MINUTES_5, _HOUR = 300, 3_600

_RECENT_REPLIES = 20
_USUAL_PROMPT, _LARGE_PROMPT = 12_000, 40_000
"""OpenCode's system prompt and tools, until a reply has told their size."""


# What follows from OpenCode's description of a model: its window, OpenCode's own threshold, the cache's lifetime.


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
        """What OpenCode's cache markers ask for. None leaves it to the person's setting, or the provider's habit."""
        if self.long_cache:
            return _HOUR
        # Others who serve Anthropic's API are sent the same five-minute markers, but may keep a cache longer.
        may_be_longer = (usual_cache_ttl(self.name) or settings.cache_ttl or _MINUTES_5) != _MINUTES_5
        return _MINUTES_5 if self.sdk == "@ai-sdk/anthropic" and not may_be_longer else None

    def variant_by_effort(self) -> dict[str, str | None]:
        """Where there is no level at or below the one wanted, the model's default is nearer than the session's."""
        nearest = {effort: nearest_effort(effort, self.variants) for effort in EFFORTS}
        return {effort: None if level == "inherit" else level for effort, level in nearest.items()} | {
            "inherit": self.variant
        }


# One session at one moment: its settings, its model, and what its replies say of usage and the cache.


@dataclass(frozen=True)
class Call:
    session: Mirror
    source: SettingsSource
    settings: Settings
    model: Model
    is_subagent: bool
    now: float

    @property
    def is_served(self) -> bool:
        return self.settings.enabled and (self.settings.allow_subagents or not self.is_subagent)

    @property
    def refusal(self) -> str:
        """Why no new plan may be made here, even on request. Empty if one may."""
        if not self.settings.enabled:
            return "Better Compact is off: `enabled` is false."
        if not self.is_served:
            return "Subagents' sessions are left alone: `experimental.allowSubAgents` is false."
        if self.settings.permission == "deny":
            return 'Compaction is not permitted: `compress.permission` is "deny".'
        if not self.model.window:
            return f"The window of {self.model.key} is not known. Set its `limit.context` in OpenCode's configuration."
        return ""

    @cached_property
    def state(self) -> HostState:
        last = self.session.last_request
        state = HostState(
            window=self.model.window or UNKNOWN_WINDOW,
            model=self.model.name,
            now=self.now,
            # Only that of the very request which we prepared last. A session can go on without us, or be wound back.
            usage=next(
                (each.input_tokens for each in self._replies if last and each.started <= last.at <= each.ended), 0
            ),
            calibration=None if last else self._calibration_from_history(),
            cache_ttl=self.model.cache_lifetime(self.settings),
            way_back=f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_WAY_BACK}",
        )
        if threshold := self.model.native_threshold:
            # OpenCode judges before we see the next request, and counts the reply too.
            threshold -= min(max((reply.output_tokens for reply in self._replies), default=0), threshold // 10)
            if self._replies and self.session.policy(state).calibration == Calibration():
                threshold -= min(_USUAL_PROMPT, threshold // 4)
        uses = self.cache_uses or [CacheUse(reply.started, reply.model, reply.failed) for reply in self._replies[:1]]
        expiry = expiry_before_message(uses, self.model.key, self.session.cache(state).lifetime)
        return replace(state, threshold=threshold, cache_expiry=expiry)

    @property
    def cache_uses(self) -> list[CacheUse]:
        """The last request that reached this model's cache, if any did."""
        replies = replies_newest_first(self.session.conversation.messages)
        arrived = (reply for reply in replies if reply.model == self.model.key and not reply.failed)
        return [CacheUse(reply.started, reply.model) for reply in islice(arrived, 1)]

    def _calibration_from_history(self) -> Calibration | None:
        """For a fork, or a session older than the plugin: good for one request, and forgotten at its reply."""
        if (reply := next((each for each in self._replies if each.input_tokens), None)) is None:
            return None
        plan = self.session.stored_plan()
        sent = tokens_before(self.session.conversation.history, reply) - (plan.tokens_saved if plan else 0)
        # Far from our estimate, the reply was to a request under another plan.
        if not 0.6 * sent <= reply.input_tokens <= 1.5 * sent + _LARGE_PROMPT or sent <= 0:
            return Calibration(hidden=_USUAL_PROMPT)
        reading = Reading(sent, reply.input_tokens)
        return Calibration.recorded(reading, reading, scales=(0.6, 1), most_hidden=math.inf)

    @cached_property
    def _replies(self) -> list[Reply]:
        return list(islice(replies_newest_first(self.session.conversation.messages), _RECENT_REPLIES))
