"""When to cut, and how deeply."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from better_compact.core.ladder.draft import Goal
from better_compact.errors import InvalidInput

MOST_HIDDEN = 40_000
"""Of a host's system prompt and tools, which its files do not show."""
_LEAST_SPREAD = 5_000
_LEAST_SCALE, _MOST_SCALE, _MOST_GUESSED_SCALE = 0.5, 3.0, 1.5


SHELL_WAY_BACK = "run `better-compact recall REF` or `better-compact search TEXT`"
TOOL_WAY_BACK = "call the recall tool with a ref or a query"

_AHEAD_OF_HOST = 0.95
_LEAST_WARM_GAIN = 0.1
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
    """provider's count = scale * estimate + hidden"""

    scale: float = 1.0
    hidden: float = 0.0
    """What the provider counts and we were not shown, such as a host's system prompt."""
    first_sent: float = 0.0
    first_reported: float = 0.0

    def real(self, estimate: int) -> int:
        return round(self.scale * estimate + self.hidden)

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

    def observe(self, sent: int, reported: int) -> Self:
        # So low a figure has left out cached tokens, or is made up. Believing it would overflow the window.
        if sent <= 0 or reported < sent * _LEAST_SCALE:
            return self
        first_sent, first_reported = (self.first_sent, self.first_reported) if self.first_sent else (sent, reported)
        if abs(sent - first_sent) >= _LEAST_SPREAD:
            scale = min(max((reported - first_reported) / (sent - first_sent), _LEAST_SCALE), _MOST_SCALE)
        else:
            # One point cannot tell a denser tokenizer from hidden text.
            scale = max(self.scale, _MOST_GUESSED_SCALE if sent >= _LEAST_SPREAD else 1.0)
        scale = min(scale, reported / sent)
        return self._replace(
            scale=scale, hidden=reported - scale * sent, first_sent=first_sent, first_reported=first_reported
        )


class Tier(NamedTuple):
    """US dollars a token, for requests of more than `above` tokens. Such a request pays these on every token."""

    above: int
    input: float
    read: float
    write: float
    output: float


class Prices(NamedTuple):
    tiers: tuple[Tier, ...]

    def at(self, tokens: int) -> Tier:
        return next((tier for tier in reversed(self.tiers) if tokens > tier.above), self.tiers[0])


class Reason(StrEnum):
    """Why a new plan was made."""

    TRIGGER = "trigger"
    COLD_CACHE = "cold cache"
    MODEL_CHANGE = "model change"
    HISTORY_CHANGE = "history change"
    MANUAL = "manual"
    OVERFLOW = "overflow"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the person, or the program, has chosen. Sizes are in the provider's tokens."""

    preset: Preset = PRESETS["light"]
    automatic: bool = True
    """When false, plans are replayed, and made only on request."""
    cuts_when_cold: bool = True
    cache_ttl: float | None = None
    """For a host that does not know the cache's lifetime."""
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
        own, hosts = self.host.window * self.options.preset.trigger_percent / 100, self.host.threshold
        return int(min(own, hosts * _AHEAD_OF_HOST) if hosts else own)

    def reason_to_cut(self, tokens: int, *, is_cold: bool) -> Reason | None:
        if not self.options.automatic:
            return None
        if is_cold and tokens > self.target():
            return Reason.COLD_CACHE
        return Reason.TRIGGER if tokens > self.trigger else None

    def pays(self, reason: Reason, before: int, after: int) -> bool:
        """Breaking a warm cache rewrites the whole context, so a cut at the trigger must free a fair share of it."""
        return reason is not Reason.TRIGGER or before > self.host.window or after <= before * (1 - _LEAST_WARM_GAIN)

    def target(self, reason: Reason | None = None, tokens: int = 0) -> int:
        """What a compaction for this reason aims at, when the context holds `tokens`."""
        if self.options.target_tokens is not None:
            return self.options.target_tokens
        # A host's low threshold lowers the target with the trigger, or each cut would free too little.
        target = round(self.trigger * self.options.preset.target_percent / self.options.preset.trigger_percent)
        if reason is Reason.MANUAL:
            return min(target, tokens // 4)
        if reason is Reason.OVERFLOW:
            return min(target, tokens // 2)
        return target

    def goal(self, reason: Reason, tokens: int) -> Goal:
        calibration = self.calibration

        def room(real: float) -> int:
            return max(calibration.estimate(real) - self.host.overhead, 0)

        usual = room(self.target())
        target = room(self.target(reason, tokens))
        if self.options.target_tokens is not None:
            ceiling = target
        else:
            # Large tool definitions can take a small window's whole target. The work still needs some room.
            usual = max(usual, room(self.trigger) // 6)
            target = target if reason in (Reason.MANUAL, Reason.OVERFLOW) else max(target, room(self.trigger) // 6)
            ceiling = room(min(self.trigger, tokens * 0.75) if reason is Reason.OVERFLOW else self.trigger)
        tail = min(int(min(usual, ceiling) * _TAIL_SHARE), _LONGEST_TAIL)
        return Goal(
            target=target,
            ceiling=ceiling,
            typed_limit=int(self.trigger * 2 / 3 / calibration.scale),
            tail=tail if self.options.keep_tokens is None else int(self.options.keep_tokens / calibration.scale),
            recent_tools=int(
                min(self.options.preset.recent_tool_tokens / calibration.scale, usual * _RECENT_TOOLS_SHARE)
            ),
            may_fold=self.options.may_fold,
            binds_reasoning=self.binds_reasoning,
            keep_words=frozenset(_INSTRUCTION_WORD.findall(self.options.instructions.lower())).difference(
                _EMPTY_WORDS.split()
            ),
        )
