"""How a session stands, for its status and its commands."""

from collections.abc import Iterable
from functools import cached_property

from better_compact.core.calibration import Calibration
from better_compact.core.ledger import Account, Request
from better_compact.core.plan import Plan
from better_compact.core.text import one_line
from better_compact.core.timing import Decision, Moment, Situation, decide
from better_compact.engine.bookkeeping import Bookkeeper, Glance
from better_compact.engine.breakdown import Breakdown, break_down
from better_compact.engine.handover import why_never
from better_compact.engine.planning import Planning
from better_compact.engine.prompt_cache import PromptCache
from better_compact.engine.report import Report
from better_compact.formats.model_table import is_assumed, known_window
from better_compact.store import SessionRecord


class Status:
    def __init__(self, planning: Planning, cache: PromptCache, books: Bookkeeper) -> None:
        self.cache = cache
        self._planning, self._policy, self._books = planning, planning.policy, books

    @property
    def record(self) -> SessionRecord:
        return self._planning.record

    @cached_property
    def plan(self) -> Plan | None:
        """The one that the next request would replay."""
        return self._planning.plans.peek(self._planning.conversation.history)

    @cached_property
    def report(self) -> Report:
        """How the next request would go out."""
        return self._planning.report(self.plan, self.plan, None)

    @cached_property
    def account(self) -> Account:
        """The cuts that were really made, and what they have saved."""
        return self._books.account(self.cache.host)

    def account_from(self, requests: Iterable[Request]) -> Account:
        """The same, for a host that stores our cuts, from the requests that its file records."""
        return self._books.account(self.cache.host, list(requests))

    @cached_property
    def breakdown(self) -> Breakdown:
        policy, history = self._policy, self._planning.conversation.history
        return break_down(history, self.plan, overhead=policy.host.overhead, calibration=policy.calibration)

    def next_cut(self, moment: Moment) -> Decision:
        """By the clock and the host's own count alone. If a cut may be due, `prepare` decides with the history."""
        situation = Situation(
            policy=self._policy,
            moment=moment,
            is_held=self.record.is_paused,
            tokens=self._policy.host.tokens,
            cache_expiry=self.cache.expiry,
        )
        return decide(situation)

    def glance(self, opening: str = "") -> Glance:
        """The status line. It needs no history. `opening` replaces its words for the context's size."""
        return self._books.glance(self.cache, opening)

    @property
    def is_calibrated(self) -> bool:
        """Whether a reply has told the size of what we are not shown."""
        return self._policy.calibration != Calibration()

    @property
    def limit(self) -> int:
        """The most that a request may hold."""
        return self._policy.limit

    @property
    def cache_left(self) -> float | None:
        """Seconds, below 0 once it has expired. None where that is not known."""
        return None if self.cache.expiry is None else self.cache.expiry - self.cache.host.now

    @property
    def assumed(self) -> tuple[str, ...]:
        """What is not known of the model, and is taken to be as usual."""
        host, lifetime = self.cache.host, self.cache.lifetime
        unknown = {
            "window": is_assumed(host.model) and host.window == known_window(host.model),
            "prices": self._policy.drops_all_work and self.cache.list_prices is None,
            "cache lifetime": lifetime and not (host.cache_ttl or self.cache.options.cache_ttl),
        }
        return tuple(name for name, is_unknown in unknown.items() if is_unknown)

    @cached_property
    def last_cut(self) -> Plan | None:
        """For a host whose history is rewritten: the stored plan whose notice stands in it, if there is one."""
        plans = map(self._planning.store.sessions.plan, self.record.plans) if self.notice else ()
        return next((plan for plan in plans if plan and plan.notice == self.notice), None)

    @property
    def notice(self) -> str:
        return self._planning.conversation.history.notice

    @property
    def why_no_note(self) -> str:
        """Empty where a warm cut asks for a hand-over note."""
        return why_never(self._planning)

    @property
    def remarks(self) -> list[str]:
        remarks = []
        if cap := self._policy.options.max_tokens:
            remarks.append(f"maxTokens is {cap:,}.")
        if self._policy.drops_all_work and (weight := self._policy.cache_read_weight) is not None:
            why = "cacheReadWeight" if self._policy.options.cache_read_weight is not None else "a subscription"
            remarks.append(f"A cached token is taken to count {weight:g} of a new one ({why}).")
        if pins := self.record.pins:
            remarks.append(f"Pinned: {one_line(', '.join(pins), 300)}.")
        if assumed := self.assumed:
            remarks.append(f"Not known for this model, and taken to be as usual: {', '.join(assumed)}.")
        return remarks

    @property
    def cuts_when_idle(self) -> bool:
        options = self._policy.options
        return options.automatic and options.cuts_when_cold and not self.record.is_paused

    @property
    def rule(self) -> str:
        policy = self._policy
        if self.record.is_paused:
            return "paused in this session, so it compacts only when asked"
        if not policy.options.automatic:
            return "compacts only when asked"
        if policy.drops_all_work:
            return f"compacts when it pays, and at {policy.trigger:,} at the latest"
        return f"compacts at {policy.trigger:,}, down to {policy.target():,}"
