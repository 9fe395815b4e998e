"""Maps our estimates to the provider's count, from the usage that it reported for what we sent."""

from typing import NamedTuple, Self

_LEAST_SPREAD = 5_000
_LEAST_SCALE, _MOST_SCALE, _MOST_GUESSED_SCALE = 0.5, 3.0, 1.5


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
