"""What a model charges for a token."""

from typing import NamedTuple, Self

SHORT_TTL, LONG_TTL = 300, 3_600
"""Seconds: the two lifetimes that Anthropic sells a cache in."""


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
        for tier in reversed(self.tiers):
            if tokens > tier.above:
                return tier
        return self.tiers[0]

    def without_a_cache(self) -> "Prices":
        return Prices(tuple(tier._replace(read=tier.input, write=tier.input) for tier in self.tiers))

    @classmethod
    def usual(cls, cache_ttl: float | None) -> Self:
        """In proportion to one another, for a model whose own are not known."""
        return cls((Tier(0, input=1, read=0.1, write=2 if (cache_ttl or 0) >= LONG_TTL else 1.25, output=5),))


Weights = tuple[float, float]
"""The least and the most that a cached token may count against a subscription's quota, where a new one counts 1."""

CLAUDE_WEIGHTS = 0.0, 0.025
"""Anthropic publishes none. Measurements of subscribers' meters lie between these."""
CHATGPT_WEIGHTS = 0.1, 0.1
"""By OpenAI's rate card."""


class Use(NamedTuple):
    """US dollars, split so that reads from the cache can be given any weight."""

    cached: float = 0.0
    """Those reads, at the price of new input."""
    other: float = 0.0

    def at(self, weight: float) -> float:
        return self.cached * weight + self.other

    def plus(self, other: "Use", times: float = 1) -> "Use":
        return Use(self.cached + times * other.cached, self.other + times * other.other)
