"""One session at one moment: its settings, its model, and what its replies say of usage and the cache."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from better_compact.engine.breakdown import stored_plan
from better_compact.engine.calibration import Calibration
from better_compact.engine.idle import CacheUse, expiry_before_message
from better_compact.engine.models import UNKNOWN_WINDOW
from better_compact.engine.one_shot import Outcome
from better_compact.engine.policy import SHELL_WAY_BACK, Policy, Reason
from better_compact.errors import StoreError
from better_compact.formats.opencode.replies import Reply, replies_newest_first, tokens_before
from better_compact.hosts.bridge.sessions import Session
from better_compact.hosts.opencode.model import Model
from better_compact.hosts.opencode.plugin import RECALL_TOOL
from better_compact.settings import Settings
from better_compact.store.sessions import Pulse

_RECENT_REPLIES = 20
_USUAL_PROMPT, _LARGE_PROMPT = 12_000, 40_000
"""OpenCode's system prompt and tools, until a reply has told their size."""


@dataclass(frozen=True)
class Situation:
    session: Session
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

    @property
    def may_compact_idle(self) -> bool:
        return self.policy.automatic and self.settings.idle_enabled

    @cached_property
    def policy(self) -> Policy:
        if threshold := self.model.native_threshold:
            # OpenCode judges before we see the next request, and counts the reply too.
            threshold -= min(max((reply.output_tokens for reply in self._replies), default=0), threshold // 10)
            if self._replies and self.calibration == Calibration():
                threshold -= min(_USUAL_PROMPT, threshold // 4)
        policy = self.settings.policy(
            window=self.model.window or UNKNOWN_WINDOW,
            cache_ttl=self.model.cache_lifetime(self.settings),
            model=self.model.name,
            host_threshold=threshold,
            way_back=f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_WAY_BACK}",
        )
        return replace(policy, automatic=False) if self.refusal else policy

    @property
    def cache_uses(self) -> list[CacheUse]:
        """The last request that reached this model's cache, if any did."""
        replies = replies_newest_first(self.session.live.conversation.messages)
        arrived = (reply for reply in replies if reply.model == self.model.key and not reply.failed)
        return [CacheUse(reply.started, reply.model) for reply in islice(arrived, 1)]

    @property
    def expiry(self) -> float | None:
        """None where the cache's lifetime is not known, or nothing has been sent."""
        uses = self.cache_uses or [CacheUse(reply.started, reply.model, reply.failed) for reply in self._replies[:1]]
        return expiry_before_message(uses, self.model.key, self.model.cache_lifetime(self.settings))

    @cached_property
    def calibration(self) -> Calibration:
        if self._pulse is None:
            return self._calibration_from_history()
        if self._pulse.model != self.model.name:
            return Calibration()
        return Calibration(*self._pulse.calibration).observe(self._pulse.sent, self._usage)

    def prepare(self, reason: Reason | None, *, sending: bool) -> Outcome:
        live = self.session.live
        if self._pulse is None and self.calibration != Calibration():
            with suppress(StoreError):
                # A fork takes over its parent's plan only while it has no pulse.
                live.prepare(replace(self.policy, automatic=False), now=self.now, sending=False)
                pulse = Pulse(self._replies[0].started, self.model.name, 0, self.calibration)
                live.store.sessions.put_pulse(live.id, pulse)
        return live.prepare(self.policy, now=self.now, usage=self._usage, reason=reason, sending=sending)

    def _calibration_from_history(self) -> Calibration:
        """For a fork, or a session older than the plugin: good for one request, and forgotten at its reply."""
        live, reply = self.session.live, next((each for each in self._replies if each.input_tokens), None)
        if reply is None:
            return Calibration()
        history = live.conversation.history
        plan = stored_plan(live.store, live.id, history)
        sent = tokens_before(history, reply) - (plan.tokens_saved if plan else 0)
        # Far from our estimate, the reply was to a request under another plan.
        if not 0.6 * sent <= reply.input_tokens <= 1.5 * sent + _LARGE_PROMPT or sent <= 0:
            return Calibration(hidden=_USUAL_PROMPT)
        return Calibration(scale=min(reply.input_tokens / sent, 1), hidden=max(reply.input_tokens - sent, 0))

    @cached_property
    def _replies(self) -> list[Reply]:
        return list(islice(replies_newest_first(self.session.live.conversation.messages), _RECENT_REPLIES))

    @cached_property
    def _pulse(self) -> Pulse | None:
        return self.session.live.store.sessions.pulse(self.session.live.id)

    @property
    def _usage(self) -> int:
        """Only that of the very request which we prepared last. A session can go on without us, or be wound back."""
        at = self._pulse.at if self._pulse else -1
        return next((reply.input_tokens for reply in self._replies if reply.started <= at <= reply.ended), 0)
