"""Where things go in the chart of context size by request."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

from better_compact.insight.replay import Sent

WIDTH, HEIGHT = 880, 280


@dataclass(frozen=True)
class Chart:
    requests: int
    most_tokens: int

    def x(self, request: int) -> float:
        return round(WIDTH * request / max(self.requests - 1, 1), 1)

    def y(self, tokens: float) -> float:
        return round(HEIGHT * (1 - tokens / (1.08 * max(self.most_tokens, 1))), 1)

    def points(self, series: Sequence[Sent]) -> str:
        return " ".join(f"{self.x(request)},{self.y(sent.tokens)}" for request, sent in enumerate(series))

    @property
    def token_ticks(self) -> range:
        return range(0, self.most_tokens + 1, _round_step(self.most_tokens / 5))

    @property
    def request_ticks(self) -> range:
        step = _round_step(self.requests / 10)
        return range(step, self.requests + 1, step)


def _round_step(least: float) -> int:
    power: int = 10 ** floor(log10(max(least, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
