"""The one rule for when to cut. Sizes are in the provider's tokens, and times are seconds on the host's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from better_compact.core import handover
from better_compact.core.history import History, Kind
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.plan import Plan
from better_compact.core.policy import Policy, Reason
from better_compact.core.prices import Prices

GRACE = 60.0
"""Providers promise a least lifetime, so a cache may outlast it a little."""
RECHECK = 30.0
"""A timer waits no longer than this, because it stands still while the machine sleeps."""

_OVERDUE = 2
"""Inside a turn a cut waits until carrying has cost this many times its price. It is better made between turns."""
_LEAST_WARM_GAIN = 0.1
_LEAST_WORTH_A_CUT = 12_000
_GROWTH_BETWEEN_ASKS, _TOKENS_BETWEEN_ASKS = 0.1, 10_000
_REQUESTS_BETWEEN_ASKS = 10
_WORK = (Kind.CALL, Kind.RESULT, Kind.REASONING, Kind.EVENT)


class Moment(StrEnum):
    """Where a session stands when its host asks."""

    REQUEST = "request"
    """The request goes out next, as we return it."""
    STEP = "step"
    """A turn is under way, and the host can cut before its next request."""
    MESSAGE = "message"
    """The person has sent a message or a command, and the host can cut first."""
    IDLE = "idle"
    """The session has run, and waits for the person."""
    OPENED = "opened"
    """The person has just chosen this session or model. If its cache is already cold, the cut waits for a message."""
    BUSY = "busy"
    """The host can start no cut now."""


class Decision(NamedTuple):
    """Cut now, wait for a time or a size, or do nothing."""

    cut: Reason | None = None
    at: float | None = None
    """The answer may change at this time."""
    above: int | None = None
    """The answer may change once the context has grown past this size."""
    limit: int | None = None
    """No larger request may go out without a new answer."""
    requests: int | None = None
    """The answer may change after this many more requests, since each one adds to what carrying has cost."""

    def timer(self, now: float) -> float | None:
        """Seconds until a timer should ask again."""
        return None if self.at is None else min(self.at - now, RECHECK)


class Refetching(NamedTuple):
    """What an agent fetches again after one cut. The defaults were measured after hosts' own summaries."""

    tokens: float = 5_000
    requests: float = 2


@dataclass(frozen=True, kw_only=True)
class Situation:
    policy: Policy
    moment: Moment
    tokens: int | None
    """The size of the next request, if it is known."""
    history: History | None = None
    """Without it, a decision to cut only says that one may be due."""
    plan: Plan | None = None
    prices: Callable[[], Prices] = lambda: Prices.usual(None)
    """It is called only when needed, because the table of prices is slow to load."""
    refetching: Callable[[], Refetching] = Refetching
    cache_expiry: float | None = None
    asked: Reason | None = None
    """Why the person or the host wants a cut, or why the plan in force cannot be used."""
    must_cut: bool = False
    """Whether that cut is needed even if it frees nothing."""
    is_held: bool = False
    """Whether the person has paused cuts, or has just taken one back."""
    is_new_model: bool = False
    has_new_summaries: bool = False
    staying: int = 0
    """Of the Work since the last cut, what the last try at a cut would have kept."""

    @cached_property
    def carried(self) -> "Carried | None":
        if self.history is None or self.tokens is None:
            return None
        return Carried(self.history, self.plan, self.policy, self.tokens)

    @cached_property
    def weighted_prices(self) -> Prices:
        if (weight := self.policy.cache_read_weight) is None:
            return self.prices()
        return Prices(tuple(tier._replace(read=tier.input * weight) for tier in self.prices().tiers))

    @property
    def is_inside_a_turn(self) -> bool:
        if self.moment is not Moment.REQUEST or self.history is None:
            return self.moment is Moment.STEP
        reply = handover.latest_reply(self.history)
        return reply is not None and any(item.kind is Kind.CALL for item in self.history.items[reply:])


def decide(situation: Situation, freed: int | None = None) -> Decision:
    """Planning is slow, so this is asked twice: whether to plan a cut, and then whether what it `freed` is enough."""
    reason = situation.asked or _reason(situation)
    if reason is None:
        return _wait(situation)
    is_worth_it = _is_worth_planning(situation, reason) if freed is None else _is_worth_making(situation, reason, freed)
    return Decision(cut=reason) if is_worth_it else _wait(situation)


def _reason(situation: Situation) -> Reason | None:
    policy, plan, tokens, moment = situation.policy, situation.plan, situation.tokens, situation.moment
    if moment in (Moment.BUSY, Moment.OPENED):
        return None
    if situation.is_held or not policy.options.automatic:
        return Reason.TRIGGER if policy.host.relies_on_us and (tokens or 0) > policy.trigger else None
    is_cold = _is_cold(situation)
    if tokens is None:
        return Reason.COLD_CACHE if is_cold else None
    is_over_target = tokens > policy.target()
    # Only a model's first request has no cache to break.
    if plan and situation.is_new_model and policy.host.window < plan.window and is_over_target:
        return Reason.MODEL_CHANGE
    if is_cold and (is_over_target or situation.has_new_summaries):
        return Reason.COLD_CACHE
    if tokens > policy.trigger:
        return Reason.TRIGGER
    if not policy.drops_all_work:
        return None
    if is_cold:
        return Reason.COLD_CACHE
    # A cut that merely pays waits for the next message, since the person may never send one.
    return None if moment is Moment.IDLE else Reason.PAYS


def _is_cold(situation: Situation) -> bool:
    policy, expiry = situation.policy, situation.cache_expiry
    if expiry is None or not policy.options.cuts_when_cold:
        return False
    if situation.moment is Moment.IDLE:
        return policy.host.now >= expiry + GRACE
    return policy.host.now > expiry


def _is_worth_planning(situation: Situation, reason: Reason) -> bool:
    policy, tokens = situation.policy, situation.tokens
    if tokens is None or situation.asked or reason is Reason.MODEL_CHANGE:
        return True
    if reason is Reason.COLD_CACHE and (tokens > policy.target() or situation.has_new_summaries):
        return True
    if reason is Reason.TRIGGER and (tokens > policy.limit or not situation.staying):
        return True
    removable = tokens - policy.calibration.real(policy.host.overhead)
    if removable < _least_gain(policy, reason, tokens):
        return False
    if situation.carried is None:
        return True
    return _frees_enough(situation, reason, round(situation.carried.work) - situation.staying)


def _is_worth_making(situation: Situation, reason: Reason, freed: int) -> bool:
    brings_summaries = reason is Reason.COLD_CACHE and situation.has_new_summaries
    return situation.must_cut or brings_summaries or _frees_enough(situation, reason, freed)


def _frees_enough(situation: Situation, reason: Reason, freed: int) -> bool:
    if freed < _least_gain(situation.policy, reason, situation.tokens or 0, freed):
        return False
    tokens, carried = situation.tokens or 0, situation.carried
    is_by_choice = reason is Reason.PAYS or (reason is Reason.COLD_CACHE and tokens <= situation.policy.target())
    if carried is None or not is_by_choice:
        return True
    prices, after = situation.weighted_prices, tokens - freed
    if reason is Reason.COLD_CACHE:
        # The context is written again either way, so the cut spares that and costs only what is fetched again.
        spared = freed * prices.at(tokens).write + carried.cost(freed, prices)
        return spared >= _price_of_refetching(situation, after)
    patience = _OVERDUE if situation.is_inside_a_turn else 1
    spent = carried.cost(freed, prices) / patience
    price = max(after - carried.fixed, 0) * (prices.at(after).write - prices.at(after).read)
    price += _price_of_a_note(situation, after)
    # The ledger is read only once the rest is paid for.
    return spent >= price and spent >= price + _price_of_refetching(situation, after)


def _price_of_refetching(situation: Situation, after: int) -> float:
    tier, expected = situation.weighted_prices.at(after), situation.refetching()
    return expected.requests * after * tier.read + expected.tokens * tier.write


def _price_of_a_note(situation: Situation, after: int) -> float:
    """Its request reads the Work too. But one note does that whenever the cut comes, so that is no reason to wait."""
    policy = situation.policy
    if policy.host.why_no_note or not (policy.host.has_cache and policy.options.handover):
        return 0
    tier = situation.weighted_prices.at(situation.tokens or 0)
    return after * tier.read + handover.REQUEST_TOKENS * tier.write + handover.USUAL_TOKENS * (tier.output + tier.write)


def _least_gain(policy: Policy, reason: Reason, tokens: int, freed: int | None = None) -> float:
    """What a cut must free of a request of `tokens`."""
    if reason is Reason.TRIGGER:
        is_futile = freed is not None and tokens - freed > policy.limit and tokens <= policy.host.window
        # It breaks a warm cache, and the whole context is written again.
        return tokens * _LEAST_WARM_GAIN if tokens <= policy.limit or is_futile else 1
    if reason is Reason.PAYS or (reason is Reason.COLD_CACHE and tokens <= policy.target()):
        # Every cut costs the agent some of its view, so a short session is left alone.
        return max(_LEAST_WORTH_A_CUT, tokens * _LEAST_WARM_GAIN)
    return 1


def _wait(situation: Situation) -> Decision:
    policy, tokens = situation.policy, situation.tokens
    if not policy.options.automatic:
        return Decision()
    at = _when_the_cache_is_cold(situation)
    if tokens is None:
        return Decision(at=at)
    growth = round(max(tokens * _GROWTH_BETWEEN_ASKS, _TOKENS_BETWEEN_ASKS))
    # A host's count is rough. Only far above the trigger is it sure that no cut would help.
    limit = policy.trigger if tokens <= policy.trigger + growth else tokens + growth
    if not policy.drops_all_work:
        return Decision(at=at, limit=limit)
    return Decision(at=at, above=tokens + growth, limit=limit, requests=_REQUESTS_BETWEEN_ASKS)


def _when_the_cache_is_cold(situation: Situation) -> float | None:
    """None where that is not known, or has been acted on."""
    expiry, now, moment = situation.cache_expiry, situation.policy.host.now, situation.moment
    if expiry is None or not situation.policy.options.cuts_when_cold:
        return None
    if moment is Moment.BUSY:
        return expiry + GRACE if now < expiry + GRACE else now + RECHECK
    if moment is Moment.IDLE:
        return expiry + GRACE if now < expiry + GRACE else None
    if now > expiry:
        return None
    return expiry + GRACE if moment is Moment.OPENED else expiry


class Carried:
    """The Work that has come since the last cut, and the requests that carried it.

    `auto` cuts once carrying it has cost as much as the cut would. That is the rule for renting or buying: nobody knows
    how long a session will go on, and it never pays more than twice what foresight would. It is worked out from the
    history alone, so it holds across restarts, forks and rewrites.
    """

    def __init__(self, history: History, plan: Plan | None, policy: Policy, tokens: int) -> None:
        """`tokens` is the size of the next request."""
        calibration, items = policy.calibration, history.items
        start = plan.tail if plan else _last_notice(history)
        self._tokens = tokens
        self._requests: list[tuple[float, float]] = []
        """Before each reply: all that had come since the cut, and the Work among it."""
        self._grown = self.work = 0.0
        for index in range(start, len(items)):
            item = items[index]
            if item.step == index:
                self._requests.append((self._grown, self.work))
            size = item.tokens * calibration.scale + (calibration.thought if item.kind is Kind.REASONING else 0)
            self._grown += size
            self.work += size if item.kind in _WORK else 0
        opening = next((at for at, item in enumerate(items) if item.kind is not Kind.SYSTEM), 0)
        self.fixed = calibration.real(policy.host.overhead + sum(item.tokens for item in items[:opening]))
        """The system prompt and tools, which stay cached across a cut."""

    def cost(self, freed: float, prices: Prices) -> float:
        """Of carrying what a cut would free now. Each earlier request held so much less of it as has come since."""
        cost = 0.0
        for grown, work in reversed([*self._requests, (self._grown, self.work)]):
            if (removable := freed - (self.work - work)) <= 0:
                break
            size = round(self._tokens - self._grown + grown)
            cost += size * prices.at(size).read - (size - removable) * prices.at(round(size - removable)).read
        return cost


def _last_notice(history: History) -> int:
    """In a rewritten history the notice stands before what was the raw tail."""
    newest_first = range(len(history.items) - 1, -1, -1)
    return next((at for at in newest_first if history.items[at].part.name == NOTICE_TOPIC), 0)
