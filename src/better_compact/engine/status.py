"""How a session stands: its prompt cache, a report on each request, its status, and its entries in the ledger."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from heapq import nlargest
from itertools import accumulate
from typing import Any, NamedTuple

from better_compact.core.history import History, Item, Kind
from better_compact.core.ledger import REDRAW_SECONDS, Account, Balance, Cut, Request, status_line
from better_compact.core.plan import Plan, size_under, sizes_under
from better_compact.core.policy import Calibration, Check, HostState, Options, Policy, Reason, while_idle
from better_compact.core.text import one_line, ref_of
from better_compact.errors import StoreError
from better_compact.formats.models import UNKNOWN_WINDOW, is_assumed, known_window, list_prices, usual_cache_ttl
from better_compact.store import LastRequest, Ledger
from better_compact.summaries.exchange import Spending

# What the provider still holds of a session: its prompt cache, and the prefix that its reasoning is bound to.


@dataclass(frozen=True)
class PromptCache:
    options: Options
    host: HostState
    last: LastRequest | None

    @property
    def lifetime(self) -> float | None:
        """The host's word, else the person's, else the provider's usual one."""
        stated = self.options.cache_ttl if self.host.cache_ttl is None else self.host.cache_ttl
        return usual_cache_ttl(self.host.model) if stated is None else stated

    @property
    def expiry(self) -> float | None:
        """None where the lifetime is not known, or nothing has been sent."""
        if self.host.cache_expiry is not None:
            return None if self.host.cache_expiry == math.inf else self.host.cache_expiry
        return self.last.at + self.lifetime if self.last and self.lifetime is not None else None

    @property
    def has_expired(self) -> bool:
        return self.expiry is not None and self.host.now > self.expiry

    @property
    def is_for_another_model(self) -> bool:
        return self.last is not None and self.last.model != (self.host.model or "")

    @property
    def invites_a_cut(self) -> bool:
        """Whether to cut before a message is sent, because that is free."""
        return self._cuts_when_cold and self.expiry is not None and self.host.now >= self.expiry

    def while_idle(self, *, busy: bool) -> Check:
        """For a session that has run since it was opened. One that was opened cold waits for a message."""
        return while_idle(self.expiry if self._cuts_when_cold else None, now=self.host.now, busy=busy)

    def why_reasoning_is_stale(
        self, policy: Policy, instructions: list[str], plan: Plan | None, *, plan_was_lost: bool
    ) -> Reason | None:
        """A plan still fits once a system message has changed, but the reasoning that is bound to it does not."""
        if not policy.binds_reasoning:
            return None
        count, digest = self.last.instructions if self.last else (0, "")
        differ = plan and 0 < count <= len(instructions) and summed_up(instructions[:count]) != (count, digest)
        if plan_was_lost or differ:
            return Reason.HISTORY_CHANGE
        return Reason.MODEL_CHANGE if plan and not plan.voids_reasoning and self.is_for_another_model else None

    @property
    def _cuts_when_cold(self) -> bool:
        return self.options.automatic and self.options.cuts_when_cold


def instructions_in(history: History, policy: Policy) -> list[str]:
    """The refs of the system messages, where reasoning is bound to them."""
    return [item.ref for item in history.items if item.kind is Kind.SYSTEM] if policy.binds_reasoning else []


def summed_up(instructions: list[str]) -> tuple[int, str]:
    return len(instructions), ref_of("".join(instructions).encode())


# What a session tells of itself: a report on each request, and its status.

_KINDS = {
    Kind.SYSTEM: "system prompt and tools",
    Kind.PROMPT: "typed text",
    Kind.RECORD: "archive records",
    Kind.REMINDER: "reminders",
    Kind.SKILL: "skills",
    Kind.EVENT: "files and notices",
    Kind.SPEECH: "assistant text",
    Kind.REASONING: "reasoning",
    Kind.CALL: "tool traffic",
    Kind.RESULT: "tool traffic",
}
_LONGEST_NAME = 80


@dataclass(frozen=True, kw_only=True)
class Report:
    """Token figures are estimates. They count the system prompt and tools, and follow reported usage, where given."""

    raw_tokens: int
    """The whole history, with no plan."""
    tokens_before: int
    """What would have been sent under the previous plan."""
    tokens_after: int
    target: int
    trigger: int
    window: int
    reason: str | None = None
    """Why a new plan was made. None if none was."""
    stages: dict[str, int] = field(default_factory=dict)
    """What each stage of a new plan freed."""
    transcript: str | None = None
    summaries: int = 0
    """How many records hold a side model's summary."""
    summaries_pending: int = 0
    """Still being written. They wait for the next plan or a cold cache."""
    summary_spending: Spending = field(default_factory=Spending)
    """What the side model has cost this session so far, in this process."""
    warnings: tuple[str, ...] = ()
    """Failures that the request survived. Each is reported once."""

    @property
    def compacted(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        return {"compacted": self.compacted, **asdict(self)}


class Share(NamedTuple):
    name: str
    """Session text, on one line. It may still hold control characters."""
    raw: int
    sent: int
    """Under the plan. With none, the same as `raw`."""
    items: int = 0


@dataclass(frozen=True)
class Breakdown:
    """Where the tokens are. Each list is ordered by what is sent, largest first."""

    kinds: tuple[Share, ...]
    """They add up to the whole request."""
    tools: tuple[Share, ...]
    largest: tuple[Share, ...]

    @property
    def raw(self) -> int:
        return sum(share.raw for share in self.kinds)

    @property
    def sent(self) -> int:
        return sum(share.sent for share in self.kinds)


def break_down(
    history: History,
    plan: Plan | None = None,
    *,
    overhead: int = 0,
    calibration: Calibration = Calibration(),  # noqa: B008
    largest: int = 8,
) -> Breakdown:
    """`plan` must fit `history`. `overhead` is that of `HostState`."""

    def share(name: str, raw: int, sent: int, items: int = 1) -> Share:
        return Share(name, round(raw * calibration.scale), round(sent * calibration.scale), items)

    sized = list(zip(history.items, sizes_under(history, plan), strict=True))
    fixed = calibration.real(overhead)
    records = plan.note_tokens if plan else 0
    kinds = [Share(_KINDS[item.kind], item.tokens, sent, 1) for item, sent in sized]
    unseen = (
        round(size_under(history, each).thoughts * calibration.thought / calibration.scale) for each in (None, plan)
    )
    kinds += [Share(_KINDS[Kind.REASONING], *unseen)]
    kinds += [Share(_KINDS[Kind.RECORD], 0, records, len(plan.folds) + 1 if plan else 0)]
    tools = (Share(item.part.name, item.tokens, sent, 1) for item, sent in sized if item.kind is Kind.CALL)
    biggest = nlargest(largest, sized, key=lambda each: (each[1], each[0].tokens))
    return Breakdown(
        kinds=_totals([*(share(*total) for total in _totals(kinds)), Share(_KINDS[Kind.SYSTEM], fixed, fixed)]),
        tools=tuple(share(one_line(name, _LONGEST_NAME), *sizes) for name, *sizes in _totals(tools)),
        largest=tuple(share(_label(item), item.tokens, sent) for item, sent in biggest),
    )


def _totals(shares: Iterable[Share]) -> tuple[Share, ...]:
    sums: dict[str, Share] = {}
    for name, raw, sent, items in shares:
        old = sums.get(name, Share(name, 0, 0))
        sums[name] = Share(name, old.raw + raw, old.sent + sent, old.items + items)
    return tuple(sorted((each for each in sums.values() if each.raw or each.sent), key=lambda s: (-s.sent, -s.raw)))


def _label(item: Item) -> str:
    if item.kind is Kind.CALL:
        return one_line(f"{item.part.name} {item.action.subject}", _LONGEST_NAME)
    return one_line(f"{_KINDS[item.kind]}: {item.part.content[: _LONGEST_NAME * 4]}", _LONGEST_NAME)


@dataclass(frozen=True)
class Status:
    """A session as it stands. Each host draws it in its own way."""

    policy: Policy
    history: History
    plan: Plan | None
    report: Report
    """How the next request would go out."""
    cache: PromptCache
    pins: tuple[str, ...]
    account: Account = Account()  # noqa: RUF009
    """The cuts that were really made, and what they have saved."""

    @property
    def cache_ttl(self) -> float | None:
        return self.cache.lifetime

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
            "prices": self.policy.drops_all_work and list_prices(host.model, lifetime) is None,
            "cache lifetime": lifetime and not (host.cache_ttl or self.cache.options.cache_ttl),
        }
        return tuple(name for name, is_unknown in unknown.items() if is_unknown)

    @cached_property
    def breakdown(self) -> Breakdown:
        policy = self.policy
        return break_down(self.history, self.plan, overhead=policy.host.overhead, calibration=policy.calibration)

    @property
    def stages(self) -> dict[str, int]:
        """What the plan's last cut freed."""
        plan, scale = self.plan, self.policy.calibration.scale
        return shares_of(round((plan.tokens_before - plan.tokens_after) * scale), plan.stages) if plan else {}

    @property
    def remarks(self) -> list[str]:
        """For every host to show."""
        assumed = f"Not known for this model, and taken to be as usual: {', '.join(self.assumed)}."
        cap, pins = self.policy.options.max_tokens, one_line(", ".join(self.pins), 300)
        said = (cap and f"maxTokens is {cap:,}.", pins and f"Pinned: {pins}.", self.assumed and assumed)
        return [remark for remark in said if isinstance(remark, str) and remark]

    @property
    def stubs(self) -> int:
        return sum(edit.text is not None for edit in self.plan.edits) if self.plan else 0

    @property
    def cuts_when_idle(self) -> bool:
        return self.policy.options.automatic and self.policy.options.cuts_when_cold

    @property
    def rule(self) -> str:
        if not self.policy.options.automatic:
            return "compacts only when asked"
        if self.policy.drops_all_work:
            return f"compacts when it pays, and at {self.report.trigger:,} at the latest"
        return f"compacts at {self.report.trigger:,}, down to {self.report.target:,}"


def shares_of(total: int, stages: Sequence[tuple[str, int]]) -> dict[str, int]:
    """What each stage freed, net of the notice and in the provider's tokens, so that they add up to `total`."""
    whole = sum(freed for _, freed in stages)
    ends = [round(total * end / whole) for end in accumulate(freed for _, freed in stages)] if total > 0 else []
    return {name: end - start for (name, _), start, end in zip(stages, [0, *ends], ends, strict=False) if end > start}


# Writes a session's cuts and requests into the store's ledger.


class Glance(NamedTuple):
    """For a host's status area."""

    status: str | None
    redraw: float | None
    """Seconds until it is out of date by itself."""


class Bookkeeper:
    """An entry that cannot be written is lost: no request or compaction fails over it."""

    def __init__(self, ledger: Ledger, session: str) -> None:
        self._ledger, self._session = ledger, session
        self._spent = 0.0
        self._rewrite: Cut | None = None

    def account(self) -> Account:
        return Account(tuple(self._ledger.cuts(self._session)), self._ledger.balance(self._session) or Balance())

    def glance(self, cache: PromptCache, opening: str) -> Glance:
        """From the store alone, so that a process that holds no history can draw it."""
        host, last, ttl, expiry = cache.host, cache.last, cache.lifetime, cache.expiry
        if last is None:
            return Glance(opening or None, None)
        tokens, balance = last.calibration.real(last.sent, last.thoughts), self._ledger.balance(self._session)
        if balance and balance.is_rewriting and (cuts := self._ledger.cuts(self._session)):
            tokens = cuts[-1].after
        if expiry is None and ttl:
            expiry = last.at + ttl
        left, prices = None if expiry is None else expiry - host.now, list_prices(host.model, ttl)
        window = None if host.window == UNKNOWN_WINDOW else host.window
        line = status_line(tokens, window, left, prices.at(tokens) if prices else None, balance, opening)
        return Glance(line, min(left, REDRAW_SECONDS) if left and left > 0 else None)

    def note(self, report: Report, policy: Policy, cache: PromptCache, *, sending: bool) -> None:
        """A live session's request, or a cut between two."""
        if not (report.compacted or (sending and report.transcript)):
            return
        host = policy.host
        if report.compacted:
            self._log(report)
        with suppress(StoreError):
            balance = self._ledger.balance(self._session) or Balance()
            if report.compacted:
                self._ledger.add(self._session, cut := self._cut(report, policy))
                had_plan = report.tokens_before != report.raw_tokens
                balance = (balance if had_plan else balance.level()).after_cut(cut)
            if sending:
                prices = list_prices(host.model, cache.lifetime)
                balance = balance.after_request(Request(host.now, report.tokens_after, cache.has_expired, prices))
            self._ledger.put_balance(self._session, balance)

    def expect_rewrite(self, report: Report, policy: Policy) -> None:
        """A rewrite may be tried several times, or be refused. It is a cut only once `note_rewrite` says so."""
        self._rewrite = self._cut(report, policy) if report.compacted else None

    def note_rewrite(self) -> None:
        cut, self._rewrite = self._rewrite, None
        if cut:
            with suppress(StoreError):
                self._ledger.add(self._session, cut)

    def _log(self, report: Report) -> None:
        import logging

        facts = self._session, report.tokens_before, report.tokens_after, report.reason
        extra = {"session": self._session, "report": report}
        logging.getLogger("better_compact").info("Cut session %r from %d to %d tokens (%s).", *facts, extra=extra)

    def _cut(self, report: Report, policy: Policy) -> Cut:
        host, spent = policy.host, max(report.summary_spending.cost - self._spent, 0)
        self._spent = report.summary_spending.cost
        return Cut(
            at=host.now or time.time(),
            reason=report.reason or "",
            before=report.tokens_before,
            after=report.tokens_after,
            fixed=policy.calibration.real(host.overhead),
            limit=host.threshold or host.window,
            spent=spent,
        )
