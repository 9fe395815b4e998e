"""A caller's terms, and the goal that they set for the ladder."""

import re
from dataclasses import dataclass
from enum import StrEnum

from better_compact.engine.calibration import Calibration
from better_compact.engine.models import binds_reasoning
from better_compact.ladder.goal import Goal
from better_compact.ladder.presets import PRESETS, Preset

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


class Reason(StrEnum):
    """Why a new plan was made."""

    TRIGGER = "trigger"
    COLD_CACHE = "cold cache"
    MODEL_CHANGE = "model change"
    HISTORY_CHANGE = "history change"
    MANUAL = "manual"
    OVERFLOW = "overflow"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Sizes are in the provider's tokens, unless they say otherwise."""

    window: int
    preset: Preset = PRESETS["light"]
    model: str | None = None
    cache_ttl: float | None = None
    overhead: int = 0
    """Estimated tokens of the system prompt and tool definitions, where they are not among the messages."""
    host_threshold: int | None = None
    """Where the host would start its own compaction."""
    automatic: bool = True
    """When false, plans are replayed, and made only on request."""
    may_fold: bool = True
    keep_tokens: int | None = None
    """The size of the raw tail, in place of a share of the target."""
    target_tokens: int | None = None
    """A hard target in place of the preset's. Even the tail gives way to it."""
    instructions: str = ""
    """What the person asked to keep."""
    relevance_threshold: float | None = None
    """Steps that bear less than this on the present task are left out of what is summarized. None for no filtering."""
    way_back: str = f"{TOOL_WAY_BACK} if you have one, else {SHELL_WAY_BACK}"

    @property
    def trigger(self) -> int:
        own = self.window * self.preset.trigger_percent / 100
        return int(min(own, self.host_threshold * _AHEAD_OF_HOST) if self.host_threshold else own)

    def reason_to_cut(self, tokens: int, idle: float | None) -> Reason | None:
        """For a request of `tokens`, sent `idle` seconds after the last one."""
        if self.has_expired(idle) and tokens > self.target(Reason.COLD_CACHE):
            return Reason.COLD_CACHE
        return Reason.TRIGGER if tokens > self.trigger else None

    def has_expired(self, idle: float | None) -> bool:
        return idle is not None and self.cache_ttl is not None and idle > self.cache_ttl

    def pays(self, reason: Reason, before: int, after: int) -> bool:
        """Breaking a warm cache rewrites the whole context, so a cut at the trigger must free a fair share of it."""
        return reason is not Reason.TRIGGER or before > self.window or after <= before * (1 - _LEAST_WARM_GAIN)

    def target(self, reason: Reason | None = None, tokens: int = 0) -> int:
        """What a compaction for this reason aims at, when the context holds `tokens`."""
        if self.target_tokens is not None:
            return self.target_tokens
        # A host's low threshold lowers the target with the trigger, or each cut would free too little.
        target = round(self.trigger * self.preset.target_percent / self.preset.trigger_percent)
        if reason is Reason.MANUAL:
            return min(target, tokens // 4)
        if reason is Reason.OVERFLOW:
            return min(target, tokens // 2)
        return target

    def goal(self, reason: Reason, tokens: int, calibration: Calibration) -> Goal:
        def room(real: float) -> int:
            return max(calibration.estimate(real) - self.overhead, 0)

        usual = room(self.target())
        target = room(self.target(reason, tokens))
        if self.target_tokens is not None:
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
            tail=tail if self.keep_tokens is None else int(self.keep_tokens / calibration.scale),
            recent_tools=int(min(self.preset.recent_tool_tokens / calibration.scale, usual * _RECENT_TOOLS_SHARE)),
            may_fold=self.may_fold,
            binds_reasoning=binds_reasoning(self.model),
            keep_words=frozenset(_INSTRUCTION_WORD.findall(self.instructions.lower())).difference(_EMPTY_WORDS.split()),
        )
