"""Where things go in the chart of context size by request, in percent, so that its text keeps its size."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import floor, log10


@dataclass(frozen=True)
class Chart:
    requests: int
    most_tokens: int

    def x(self, request: int) -> float:
        return round(100 * request / max(self.requests - 1, 1), 2)

    def y(self, tokens: float) -> float:
        return round(100 * (1 - tokens / (1.08 * max(self.most_tokens, 1))), 2)

    def points(self, sizes: Iterable[tuple[int, int]]) -> str:
        return " ".join(f"{self.x(request)},{self.y(tokens)}" for request, tokens in sizes)

    @property
    def token_ticks(self) -> range:
        return range(0, self.most_tokens + 1, _round_step(self.most_tokens / 5))

    @property
    def request_ticks(self) -> range:
        step = _round_step(self.requests / 6)
        return range(step, self.requests + 1, step)


def _round_step(least: float) -> int:
    power: int = 10 ** floor(log10(max(least, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
