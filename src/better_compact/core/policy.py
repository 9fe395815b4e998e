"""When to cut, and how deeply."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from better_compact.core.history import NOTICE_TOPIC, History, Kind, Payload
from better_compact.core.ladder.draft import Goal
from better_compact.core.ledger import Prices
from better_compact.core.plan import Plan
from better_compact.errors import InvalidInput

MOST_HIDDEN = 40_000
"""Of a host's system prompt and tools, which its files do not show."""
_LEAST_SPREAD = 5_000
_MOST_RISE = 1.1
_LEAST_SCALE, _MOST_SCALE, _MOST_GUESSED_SCALE = 0.5, 3.0, 1.5


LEAST_MAX_TOKENS = 1_000
SHELL_WAY_BACK = "run `better-compact recall REF` or `better-compact search TEXT`"
TOOL_WAY_BACK = "call the recall tool with a ref or a query"
SERVICE_WAY_BACK = f"{TOOL_WAY_BACK}, if you have that tool"
"""A service's files and commands are not its agents'."""

_AHEAD_OF_HOST = 0.95
_LEAST_WARM_GAIN = 0.1
_LEAST_WORTH_A_CUT = 12_000
_REPLY_SHARE, _LONGEST_REPLY = 0.08, 32_000
_AFTER_OVERFLOW = 0.75
_KEPT_SHARE, _MOST_KEPT = 0.36, 35_000
"""Findings and files in work get this share of the target, whatever the conversation takes, and no more than this."""
_AUTO_TAIL = 4_000
_TAIL_SHARE = 0.2
_LONGEST_TAIL = 25_000
_RECENT_TOOLS_SHARE = 0.75
_INSTRUCTION_WORD = re.compile(r"\w[\w./-]{2,}\w|\w{3}")
_EMPTY_WORDS = (
    "the and for with that this from about keep focus preserve retain remember please details everything anything "
    "only all any what not but are was our your into them they how why make sure related important"
)


# When to compact, and how deeply.


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Percentages are of the model's window, counting the system prompt and tool definitions."""

    trigger_percent: float = 85
    target_percent: float = 35
    recent_tool_tokens: int = 40_000
    summarizer_concurrency: int = 4
    name: str = "custom"

    @property
    def cuts_when_it_pays(self) -> bool:
        """If so, the trigger is only a backstop, and each cut takes all of the Work."""
        return self.name == "auto"

    def __post_init__(self) -> None:
        if not 0 < self.target_percent < self.trigger_percent <= 100:
            raise InvalidInput(
                f"The target ({self.target_percent}%) must be above 0 and below the trigger "
                f"({self.trigger_percent}%), which is at most 100."
            )
        if self.recent_tool_tokens < 0 or self.summarizer_concurrency < 1:
            raise InvalidInput("The recent tool budget must be 0 or more, and the summarizer concurrency 1 or more.")


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(name="auto"),
        Preset(name="light"),
        Preset(
            name="moderate", trigger_percent=75, target_percent=25, recent_tool_tokens=30_000, summarizer_concurrency=6
        ),
        Preset(name="max", trigger_percent=60, target_percent=15, recent_tool_tokens=12_000, summarizer_concurrency=8),
    )
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise InvalidInput(f"Unknown preset {name!r}. Use one of: {', '.join(PRESETS)}.")
    return PRESETS[name]


# Maps our estimates to the provider's count, from the usage that it reported for what we sent.


class Reading(NamedTuple):
    """The size of one request."""

    estimate: int
    reported: int


class Calibration(NamedTuple):
    """provider's count = scale * estimate + hidden + thought * blocks of reasoning"""

    scale: float = 1.0
    hidden: float = 0.0
    """What the provider counts and we were not shown, such as a host's system prompt."""
    first_sent: float = 0.0
    first_reported: float = 0.0
    thought: float = 0.0
    """What a block of reasoning takes beyond its text. Providers seal, omit or summarize it, and bill it whole."""
    last_sent: float = 0.0
    last_thoughts: float = 0.0
    last_reported: float = 0.0

    def real(self, estimate: int, thoughts: int = 0) -> int:
        return round(self.scale * estimate + self.hidden + self.thought * thoughts)

    def estimate(self, real: float) -> int:
        return int((real - self.hidden) / self.scale)

    @classmethod
    def recorded(
        cls, first: Reading, last: Reading, *, scales: tuple[float, float], most_hidden: float = MOST_HIDDEN
    ) -> Self:
        """From a host's own records: the first tells what is hidden, and the last how dense the tokens are.

        Both are bounded, since recorded usage can be stale.
        """
        hidden = min(max(first.reported - first.estimate, 0), most_hidden)
        return cls(min(max((last.reported - hidden) / max(last.estimate, 1), scales[0]), scales[1]), hidden)

    def observe(self, sent: int, reported: int, thoughts: int = 0) -> Self:
        # So low a figure has left out cached tokens, or is made up. Believing it would overflow the window.
        if sent <= 0 or reported < sent * _LEAST_SCALE:
            return self
        first_sent, first_reported = (self.first_sent, self.first_reported) if self.first_sent else (sent, reported)
        if abs(sent - first_sent) >= _LEAST_SPREAD:
            scale = _bounded((reported - first_reported) / (sent - first_sent))
        else:
            # One point cannot tell a denser tokenizer from hidden text.
            scale = max(self.scale, _MOST_GUESSED_SCALE if sent >= _LEAST_SPREAD else 1.0)
        if thoughts and self.first_sent:
            scale = min(scale, self._scale_beside_reasoning(sent, reported, thoughts))
        scale = min(scale, reported / sent)
        unexplained = reported - scale * sent
        unseen = max(unexplained - max(first_reported - scale * first_sent, 0), 0) if thoughts else 0
        thought = unseen / thoughts if thoughts else self.thought
        return type(self)(scale, unexplained - unseen, first_sent, first_reported, thought, sent, thoughts, reported)

    def _scale_beside_reasoning(self, sent: int, reported: int, thoughts: int) -> float:
        """From the last step's growth. Reasoning only ever adds to that, so a step with any may raise it but little."""
        if (grown := sent - self.last_sent) <= 0 or thoughts < self.last_thoughts:
            return self.scale
        seen = _bounded((reported - self.last_reported) / grown)
        seen = min(seen, self.scale * _MOST_RISE) if thoughts > self.last_thoughts else seen
        return self.scale + (seen - self.scale) * grown / (grown + _LEAST_SPREAD)


def _bounded(scale: float) -> float:
    return min(max(scale, _LEAST_SCALE), _MOST_SCALE)


class Reason(StrEnum):
    """Why a new plan was made."""

    PAYS = "it pays"
    TRIGGER = "trigger"
    COLD_CACHE = "cold cache"
    MODEL_CHANGE = "model change"
    HISTORY_CHANGE = "history change"
    MANUAL = "manual"
    OVERFLOW = "overflow"
    PAYLOAD = "pictures or bytes"
    PIN = "pin"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the person, or the program, has chosen. Sizes are in the provider's tokens."""

    preset: Preset = PRESETS["auto"]
    max_tokens: int | None = None
    """A cap on the context, under every preset."""
    automatic: bool = True
    """When false, plans are replayed, and made only on request."""
    cuts_when_cold: bool = True
    cache_ttl: float | None = None
    """For a host that does not know the cache's lifetime."""
    offers: bool = False
    """Whether a prompt that refers to something archived is followed by the best hits."""
    strict: bool = False
    """Whether a request that would go out over the window raises instead."""
    may_fold: bool = True
    keep_tokens: int | None = None
    """The size of the raw tail, in place of a share of the target."""
    target_tokens: int | None = None
    """A hard target in place of the preset's. Even the tail gives way to it."""
    instructions: str = ""
    """What the person asked to keep."""
    relevance_threshold: float | None = None
    """Steps that bear less than this on the present task are left out of what is summarized. None for no filtering."""


@dataclass(frozen=True, kw_only=True)
class HostState:
    """What a host knows at one moment. It decides nothing. Times are seconds since the epoch."""

    window: int
    model: str | None = None
    now: float = 0
    overhead: int = 0
    """Estimated tokens of the system prompt and tool definitions, where they are not among the messages."""
    threshold: int | None = None
    """Where the host would start its own compaction."""
    usage: int | None = None
    """The provider's whole input count, cached tokens too, for the last request that the session prepared."""
    calibration: Calibration | None = None
    """From the usage that the host has recorded, for a session that has measured nothing itself."""
    cache_ttl: float | None = None
    cache_expiry: float | None = None
    """From a host that sees uses of the cache which the session does not. `math.inf` where it cannot tell."""
    payload: Payload | None = None
    """The limit that the provider refused this request for. It goes with `Reason.PAYLOAD`."""
    way_back: str = f"{TOOL_WAY_BACK} if you have one, else {SHELL_WAY_BACK}"
    """How the model recalls a ref, as the end of "To get any of it back, ..."."""


@dataclass(frozen=True)
class Policy:
    """The rule for one request. Sizes are in the provider's tokens, unless they say otherwise."""

    options: Options
    host: HostState
    calibration: Calibration = Calibration()  # noqa: RUF009
    binds_reasoning: bool = False

    @property
    def trigger(self) -> int:
        return min(int(self.host.window * self.options.preset.trigger_percent / 100), self._cap)

    @property
    def limit(self) -> int:
        """The most that a request may hold, with room left for the reply."""
        window = self.host.window
        return max(min(window - min(int(window * _REPLY_SHARE), _LONGEST_REPLY), self._cap), self.trigger)

    @property
    def _cap(self) -> int:
        hosts = self.host.threshold and int(self.host.threshold * _AHEAD_OF_HOST)
        return min(filter(None, (self.host.window, hosts, self.options.max_tokens)))

    def least_gain(self, reason: Reason, tokens: int) -> float:
        """What a cut must free of a request of `tokens` to be worth making."""
        if reason is Reason.TRIGGER and tokens <= self.limit:
            # It breaks a warm cache, and the whole context is written again.
            return tokens * _LEAST_WARM_GAIN
        if reason is Reason.PAYS or (reason is Reason.COLD_CACHE and tokens <= self.target()):
            # Every cut costs the agent some of its view, so a short session is left alone.
            return max(_LEAST_WORTH_A_CUT, tokens * _LEAST_WARM_GAIN)
        return 1

    def pays(self, reason: Reason, before: int, after: int) -> bool:
        is_futile = reason is Reason.TRIGGER and self.limit < after and before <= self.host.window
        return before - after >= (before * _LEAST_WARM_GAIN if is_futile else self.least_gain(reason, before))

    def target(self, reason: Reason | None = None, tokens: int = 0) -> int:
        """What a compaction for this reason aims at, when the context holds `tokens`."""
        if self.options.target_tokens is not None:
            return self.options.target_tokens
        # A cap, or a host's low threshold, lowers the target with the trigger, or each cut would free too little.
        target = round(self.trigger * self.options.preset.target_percent / self.options.preset.trigger_percent)
        if reason is Reason.MANUAL:
            return min(target, tokens // 4)
        if reason is Reason.OVERFLOW:
            return min(target, tokens // 2)
        return target

    @property
    def drops_all_work(self) -> bool:
        return self.options.preset.cuts_when_it_pays and self.options.target_tokens is None

    def goal(self, reason: Reason, tokens: int) -> Goal:
        options, scale = self.options, self.calibration.scale

        def room(real: float) -> int:
            return max(self.calibration.estimate(real) - self.host.overhead, 0)

        usual, target = room(self.target()), room(self.target(reason, tokens))
        if options.target_tokens is not None:
            ceiling = limit = window = target
        else:
            # Large tool definitions can take a small window's whole target. The work still needs some room.
            usual = max(usual, room(self.trigger) // 6)
            target = target if reason in (Reason.MANUAL, Reason.OVERFLOW) else usual
            most = tokens * _AFTER_OVERFLOW if reason is Reason.OVERFLOW else self.host.window
            ceiling, limit, window = room(min(self.trigger, most)), room(self.limit), room(self.host.window)
            # A cap that the system prompt all but fills is no reason to lose the conversation.
            limit = max(limit, min(window, self.limit) // 4)
        tail = min(
            int(min(usual, ceiling) * _TAIL_SHARE), int(_AUTO_TAIL / scale) if self.drops_all_work else _LONGEST_TAIL
        )
        return Goal(
            target=target,
            ceiling=ceiling,
            limit=limit,
            window=window,
            tail=tail if options.keep_tokens is None else int(options.keep_tokens / scale),
            recent_tools=int(min(options.preset.recent_tool_tokens / scale, usual * _RECENT_TOOLS_SHARE)),
            least_kept=int(self.target(reason, tokens) * _KEPT_SHARE / scale),
            most_kept=_MOST_KEPT,
            drops_all_work=self.drops_all_work,
            may_fold=options.may_fold,
            unseen_reasoning=round(self.calibration.thought / scale),
            binds_reasoning=self.binds_reasoning,
            payload=self.host.payload,
            keep_words=frozenset(_INSTRUCTION_WORD.findall(options.instructions.lower())).difference(
                _EMPTY_WORDS.split()
            ),
        )


# The rule of `auto`: cut once carrying the removable part since the last cut has cost as much as the cut would.
#
# That is the rule for renting or buying. Nobody knows how long a session will go on, and it never pays more than twice
# what foresight would. It is worked out from the history alone, so it holds across restarts, forks and rewrites.

_WORK = (Kind.CALL, Kind.RESULT, Kind.REASONING, Kind.EVENT)


class Carried:
    """The Work that has come since the last cut, and the requests that carried it. Sizes are the provider's."""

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
        self._cached = calibration.real(policy.host.overhead + sum(item.tokens for item in items[:opening]))

    def pays(self, freed: float, prices: Prices) -> bool:
        """For a cut that would free this much now, and so much less for each earlier request as has come since."""
        after = round(self._tokens - freed)
        tier = prices.at(after)
        cost = max(after - self._cached, 0) * (tier.write - tier.read)
        for grown, work in reversed([*self._requests, (self._grown, self.work)]):
            if (removable := freed - (self.work - work)) <= 0:
                break
            size = round(self._tokens - self._grown + grown)
            cost -= size * prices.at(size).read - (size - removable) * prices.at(round(size - removable)).read
        return cost <= 0


def _last_notice(history: History) -> int:
    """In a rewritten history it stands before what was the raw tail."""
    newest_first = range(len(history.items) - 1, -1, -1)
    return next((at for at in newest_first if history.items[at].part.name == NOTICE_TOPIC), 0)


# When to compact a session that sits idle: once its prompt cache has expired, a cut costs nothing.
#
# Times are seconds on the wall clock, which the caller reads.

GRACE = 60.0
"""Providers promise a least lifetime, so a cache may outlast it a little."""
RECHECK = 30.0
"""The longest wait. Timers stand still while a machine sleeps, and the clock may be set meanwhile."""


class CacheUse(NamedTuple):
    """A request, or a refresh of the cache."""

    started: float
    model: str
    failed: bool = False
    """The provider refused it or broke off. One that the person aborted did reach the cache."""


class Check(NamedTuple):
    compact: bool = False
    wait: float | None = None
    """Seconds until the next check. None where there is nothing to wait for."""


def cache_expiry(uses: Iterable[CacheUse], model: str, lifetime: float | None) -> float | None:
    """None where the lifetime is not known or `model` has not been used. `uses` are in the order they happened."""
    # The last and not the latest: after the clock is set back, older uses bear later times.
    starts = [use.started for use in uses if use.model == model and not use.failed]
    return starts[-1] + lifetime if starts and lifetime else None


def expiry_before_message(uses: Sequence[CacheUse], model: str, lifetime: float | None) -> float | None:
    """As `cache_expiry`, but a model that is new to a session under way has nothing cached."""
    return (cache_expiry(uses, model, lifetime) or 0.0) if uses and lifetime else None


def while_idle(expiry: float | None, *, now: float, busy: bool) -> Check:
    """For a session that has run since it was opened. One that was opened cold waits for a message."""
    if expiry is None:
        return Check()
    if now < expiry + GRACE:
        return Check(wait=min(expiry + GRACE - now, RECHECK))
    return Check(wait=RECHECK) if busy else Check(compact=True)
