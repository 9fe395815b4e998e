"""How deeply to cut: the sizes that follow from the options and the host's limits."""

from dataclasses import dataclass, replace
from enum import StrEnum

from better_compact.core import ledger
from better_compact.core.calibration import Calibration
from better_compact.core.host_state import HostState
from better_compact.core.ladder.goal import Goal
from better_compact.core.options import Options
from better_compact.core.prices import CLAUDE_WEIGHTS

_AHEAD_OF_HOST = 0.95
_REPLY_SHARE, _LONGEST_REPLY = 0.08, 32_000
_AFTER_OVERFLOW = 0.75
_KEPT_SHARE, _MOST_KEPT = 0.36, 35_000
"""Findings and files in work get this share of the target, whatever the conversation takes, and no more than this."""
_AUTO_TAIL = 4_000
_TAIL_SHARE = 0.2
_LONGEST_TAIL = 25_000
_RECENT_TOOLS_SHARE = 0.75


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
    UNDO = ledger.UNDO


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
    def room_for_an_undo(self) -> int:
        """The person asks for it by name, so their own cap does not count."""
        return replace(self, options=replace(self.options, max_tokens=None)).limit

    @property
    def _cap(self) -> int:
        hosts = self.host.threshold and int(self.host.threshold * _AHEAD_OF_HOST)
        return min(filter(None, (self.host.window, hosts, self.options.max_tokens)))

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
    def cache_read_weight(self) -> float | None:
        """None at list prices. A subscription's is not published, so the highest that is plausible is used."""
        if not self.host.has_cache:
            return None
        weight = self.options.cache_read_weight
        return max(CLAUDE_WEIGHTS) if weight is None and self.host.subscription else weight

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
            folds_large_calls=options.folds_large_calls,
            keep=options.keep,
            unseen_reasoning=round(self.calibration.thought / scale),
            binds_reasoning=self.binds_reasoning,
            payload=self.host.payload,
            instructions=options.instructions,
        )
