"""Maps our estimates to the provider's count, from the usage that it reported for what we sent."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from better_compact.core.history import History

_MOST_HIDDEN = 40_000
"""Of a host's system prompt and tools, which its files do not show."""
_LEAST_FRESH_SCALE, _MOST_RECORDED_SCALE = 0.7, 2.0
_LEAST_SPREAD = 5_000
_MOST_RISE = 1.1
_LEAST_SCALE, _MOST_SCALE, _MOST_GUESSED_SCALE = 0.5, 3.0, 1.5


class Metered(NamedTuple):
    """A request whose size a host has recorded."""

    messages: int
    """It held the messages before this index."""
    tokens: int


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
        cls,
        history: History,
        requests: Sequence[Metered],
        *,
        overhead: int = 0,
        fixed: float = 0,
        hidden: float | None = None,
        is_fresh: bool = False,
    ) -> Self:
        """The first request tells what is hidden, unless that is known, and the last how dense the tokens are.

        `overhead` is our estimate of what they held beside the history, less what a plan kept out of them.
        `fixed` is the host's own estimate of its system prompt and tools.
        Recorded usage can be stale, so both are bounded, and only usage that `is_fresh` may lower our estimate.
        """
        if not requests:
            return cls(hidden=fixed)
        first, last = requests[0], requests[-1]
        if hidden is None:
            unseen = first.tokens - overhead - tokens_before(history, first.messages)
            hidden = min(max(unseen, 0), max(_MOST_HIDDEN, fixed))
        scale = (last.tokens - hidden) / max(overhead + tokens_before(history, last.messages), 1)
        return cls(min(max(scale, _LEAST_FRESH_SCALE if is_fresh else 1), _MOST_RECORDED_SCALE), hidden)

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


def tokens_before(history: History, message: int) -> int:
    """Our estimate of the messages before that one. A call's result may lie beyond it."""
    items = (item for item in history.items if item.place.message < message)
    return sum(
        item.part.tokens if item.result_place and item.result_place.message >= message else item.tokens
        for item in items
    )


def _bounded(scale: float) -> float:
    return min(max(scale, _LEAST_SCALE), _MOST_SCALE)
