"""What OpenCode tells of a session and its model, as a `HostState`."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from better_compact.core.calibration import Calibration, Metered, tokens_before
from better_compact.core.host_state import SHELL_RECALL_HINT, CacheUse, HostState
from better_compact.core.options import Options
from better_compact.formats import caching
from better_compact.formats.model_table import UNKNOWN_WINDOW, known_window
from better_compact.formats.models import usual_cache_ttl
from better_compact.formats.refusals import limit_named_in, rules_shown_in
from better_compact.hosts.bridge.child import Mirror
from better_compact.hosts.opencode.events import Facts, Limit, ModelFacts
from better_compact.hosts.opencode.folders import compaction_buffer
from better_compact.hosts.opencode.host import RECALL_TOOL
from better_compact.hosts.opencode.replies import Reply, errors_of, replies_newest_first, reply_to
from better_compact.settings import SettingsSource
from better_compact.settings.model import Settings
from better_compact.summaries.exchange import EFFORTS, nearest_effort

_OUTPUT_CAP = 32_000
_RESERVE = 20_000
_BUFFER_SHARE, _LEAST_BUFFER = 0.15, 16_000
_LARGEST_OUTPUT = 13_000
"""OpenCode cuts a tool's output at 50 kB."""
_MINUTES_5 = 300
_DURATION = re.compile(r"(\d{1,9})(ms|s|m|h|d)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600, "d": 86_400}
_ANTHROPIC_SDKS = ("@ai-sdk/anthropic", "@opencode/ai/providers/anthropic")

_RECENT_REPLIES, _RECENT_ITEMS = 20, 100
_USUAL_PROMPT, _LARGE_PROMPT = 12_000, 40_000
"""OpenCode's system prompt and tools, until a reply has told their size."""


@dataclass(frozen=True)
class Model:
    """What follows from OpenCode's description of a model: its window, OpenCode's threshold, the cache's lifetime."""

    version: int = 1
    key: str = ""
    """provider/model, as messages name it."""
    name: str = ""
    """As the provider knows it."""
    sdk: str = ""
    context: int = 0
    input_limit: int = 0
    output_limit: int = 0
    reserved: int | str | None = None
    """`compaction.reserved` or `compaction.buffer` in OpenCode's configuration."""
    variant: str | None = None
    variants: tuple[str, ...] = ()
    cache_ttl: float | None = None
    """What the model's options ask for."""
    speed: str = ""
    """OpenCode offers a fast or a priority tier as a model of its own, with the same name for the provider."""

    @classmethod
    def described_in(cls, event: Facts) -> Self:
        facts = event.model or ModelFacts()
        limit = facts.limit or Limit()
        duration = _DURATION.fullmatch(facts.cache_ttl or "")
        return cls(
            version=event.version,
            key=f"{facts.provider}/{facts.id}",
            name=facts.name or facts.id or "",
            sdk=facts.sdk or "",
            context=int(limit.context or 0),
            input_limit=int(limit.input or 0),
            output_limit=int(limit.output or 0),
            reserved=event.reserved if event.version == 1 else compaction_buffer(Path(event.project)),
            speed=facts.speed or "",
            variant=facts.variant,
            variants=tuple(facts.variants or ()),
            cache_ttl=int(duration[1]) * _SECONDS_IN[duration[2]] if duration else None,
        )

    @cached_property
    def window(self) -> int | None:
        limits = [limit for limit in (self.context, self.input_limit) if limit > 0]
        return min(limits) if limits else known_window(self.name)

    @property
    def native_threshold(self) -> int | None:
        """OpenCode summarizes once a request and its reply together reach this."""
        return self._threshold_of_version_1() if self.version == 1 else self._threshold_of_version_2()

    def _threshold_of_version_1(self) -> int | None:
        cap = os.environ.get("OPENCODE_EXPERIMENTAL_OUTPUT_TOKEN_MAX", "")
        most = int(cap) if cap.isdecimal() and int(cap) else _OUTPUT_CAP
        output = min(self.output_limit, most) or most
        reserve = self.reserved if isinstance(self.reserved, int) else min(_RESERVE, output)
        threshold = self.input_limit - reserve if self.input_limit else self.context - output
        return threshold if self.context and threshold > 0 else None

    def _threshold_of_version_2(self) -> int | None:
        limit, buffer = min(filter(None, (self.context, self.input_limit)), default=0), self.reserved
        if isinstance(buffer, str):
            percent = re.fullmatch(r"(\d{1,3}(?:\.\d+)?)%", buffer)
            buffer = round(limit * float(percent[1]) / 100) if percent else None
        if buffer is None or buffer >= limit:
            buffer = max(int(limit * _BUFFER_SHARE), _LEAST_BUFFER if limit >= 2 * _LEAST_BUFFER else 0)
        return limit - buffer or None

    def cache_lifetime(self, settings: Settings) -> float | None:
        """What OpenCode's cache markers ask for. None leaves it to the person's setting, or the provider's habit."""
        if self.cache_ttl and self.cache_ttl > _MINUTES_5:
            return self.cache_ttl
        # Others who serve Anthropic's API are sent the same five-minute markers, but may keep a cache longer.
        may_be_longer = (usual_cache_ttl(self.name) or settings.cache_ttl or _MINUTES_5) != _MINUTES_5
        return _MINUTES_5 if self.sdk in _ANTHROPIC_SDKS and not may_be_longer else None

    def variant_by_effort(self) -> dict[str, str | None]:
        """Where there is no level at or below the one wanted, the model's default is nearer than the session's."""
        nearest = {effort: nearest_effort(effort, self.variants) for effort in EFFORTS}
        return {effort: None if level == "inherit" else level for effort, level in nearest.items()} | {
            "inherit": self.variant
        }


@dataclass(frozen=True)
class Call:
    """One session at one moment: its settings, its model, and what its replies say of usage and the cache."""

    session: Mirror
    source: SettingsSource
    settings: Settings
    model: Model
    facts: Facts
    now: float

    @property
    def is_subagent(self) -> bool:
        return bool(self.facts.parent)

    @cached_property
    def options(self) -> Options:
        return replace(self.settings.options, automatic=False) if self.refusal else self.settings.options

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
        last = self.session.store.sessions.last_request(self.session.id)
        answer = reply_to(last.at, self._replies) if last else None
        own = (each for each in self._replies if each.model == self.model.key)
        counts = [caching.Counted(each.input_tokens, each.cached_tokens) for each in own]
        errors = [*self.facts.errors, *errors_of(self.session.conversation.messages, self.model.key)]
        state = HostState(
            window=self.model.window or UNKNOWN_WINDOW,
            model=self.model.name,
            now=self.now,
            usage=answer.input_tokens if answer else 0,
            calibration=None if last else self._calibration_from_history(),
            cache_ttl=self.model.cache_lifetime(self.settings),
            has_cache=caching.has_cache(self.model.name, counts),
            why_no_note=caching.why_no_note(counts),
            speed=self.model.speed,
            overflow=limit_named_in(self.facts.refusal),
            learned_rules=rules_shown_in(errors),
            recall_hint=f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_RECALL_HINT}",
        )
        if threshold := self.model.native_threshold:
            threshold -= self._room_for_a_step(threshold)
            if self._replies and not self.session.status(state).is_calibrated:
                threshold -= min(_USUAL_PROMPT, threshold // 4)
        latest = [CacheUse(each.started, each.model == self.model.key, each.failed) for each in self._replies[:1]]
        return replace(state, threshold=threshold, cache_uses=self.cache_uses or latest or None)

    @property
    def cache_uses(self) -> list[CacheUse]:
        """The last request that reached this model's cache, if any did."""
        replies = replies_newest_first(self.session.conversation.messages)
        arrived = (reply for reply in replies if reply.model == self.model.key and not reply.failed)
        return self.with_repetition([CacheUse(reply.started) for reply in islice(arrived, 1)])

    def with_repetition(self, uses: list[CacheUse]) -> list[CacheUse]:
        """A later request that repeated the history has refreshed the cache."""
        repeated = self.facts.repeated_at
        return [CacheUse(repeated)] if uses and repeated and repeated > uses[-1].started else uses

    def _room_for_a_step(self, threshold: int) -> int:
        """OpenCode judges before we see the next request. Version 1 counts the reply, and version 2 its results too."""
        if self.model.version == 1:
            return min(max((reply.output_tokens for reply in self._replies), default=0), threshold // 10)
        steps = Counter[int]()
        for item in self.session.conversation.history.items[-_RECENT_ITEMS:]:
            if item.step is not None:
                steps[item.step] += item.tokens
        return min(max([_LARGEST_OUTPUT, *steps.values()]), threshold // 4)

    def _calibration_from_history(self) -> Calibration | None:
        """For a fork, or a session older than the plugin: good for one request, and forgotten at its reply."""
        if (reply := next((each for each in self._replies if each.input_tokens), None)) is None:
            return None
        plan = self.session.status(HostState(window=UNKNOWN_WINDOW)).plan
        history, saved = self.session.conversation.history, plan.tokens_saved if plan else 0
        sent = tokens_before(history, reply.at) - saved
        # Far from our estimate, the reply was to a request under another plan.
        if not 0.6 * sent <= reply.input_tokens <= 1.5 * sent + _LARGE_PROMPT or sent <= 0:
            return Calibration(hidden=_USUAL_PROMPT)
        return Calibration.recorded(history, [Metered(reply.at, reply.input_tokens)], overhead=-saved, is_fresh=True)

    @cached_property
    def _replies(self) -> list[Reply]:
        return list(islice(replies_newest_first(self.session.conversation.messages), _RECENT_REPLIES))
