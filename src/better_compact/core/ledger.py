"""What a session's cuts have cost and saved, and how every host says so.

The status line imports this on every redraw, so it imports next to nothing.
"""

import re
from collections.abc import Iterable
from math import ceil
from typing import NamedTuple, Self

# What a model charges for a token.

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
        return next((tier for tier in reversed(self.tiers) if tokens > tier.above), self.tiers[0])

    @classmethod
    def usual(cls, cache_ttl: float | None) -> Self:
        """In proportion to one another, for a model whose own are not known."""
        return cls((Tier(0, input=1, read=0.1, write=2 if (cache_ttl or 0) >= LONG_TTL else 1.25, output=5),))


# The cuts that were really made, and what they have saved.
#
# The saving is against the host alone. That carries all that we removed, but only up to its limit: there it pays for a
# summary, and from then on it may well carry less than we do.

SUMMARY_TOKENS = 5_000
"""What a host's own summary is taken to hold."""
_RESTORED_SHARE = 0.9


class Cut(NamedTuple):
    """Sizes are in the provider's tokens."""

    at: float
    reason: str
    before: int
    after: int
    fixed: int
    """The system prompt and tools, which stay cached."""
    limit: int
    """Where the host alone would summarize."""
    spent: float = 0.0
    """US dollars paid to a side model since the cut before."""


class Request(NamedTuple):
    at: float
    tokens: int
    is_cold: bool
    prices: Prices | None


class Balance(NamedTuple):
    """The running account of one conversation."""

    saved: float = 0.0
    """US dollars at list prices, net of what the cuts cost. Below 0 until they have paid."""
    unsent: int = 0
    """Tokens that the host alone would have sent and we did not, over all requests."""
    spared: int = 0
    """How much more the host alone would be carrying now."""
    fixed: int = 0
    limit: int = 0
    is_rewriting: bool = False
    """A cut has broken the cache, and the next request pays for that."""

    def after_cut(self, cut: Cut) -> "Balance":
        spared = self.spared + cut.before - cut.after
        return Balance(self.saved - cut.spent, self.unsent, spared, cut.fixed, cut.limit, is_rewriting=True)

    def after_request(self, request: Request) -> "Balance":
        tokens, is_cold, prices = request.tokens, request.is_cold, request.prices
        if not (self.spared or self.is_rewriting):
            return self

        def cost(size: int, is_broken: bool) -> float:
            if prices is None:
                return 0.0
            price, cached = prices.at(size), 0 if is_cold else min(self.fixed, size) if is_broken else size
            return cached * price.read + (size - cached) * price.write

        alone = max(tokens + self.spared, self.fixed)
        theirs, their_tokens = cost(alone, False), alone
        if alone > self.limit:
            alone = self.fixed + SUMMARY_TOKENS
            theirs += cost(alone, True) + (SUMMARY_TOKENS * prices.at(their_tokens).output if prices else 0)
            their_tokens += alone
        saved = self.saved + theirs - cost(tokens, self.is_rewriting)
        return Balance(saved, self.unsent + their_tokens - tokens, alone - tokens, self.fixed, self.limit)

    def level(self) -> "Balance":
        """After the host's own summary, a restore, or a rewind to before our cuts: both sides carry the same again."""
        return Balance(self.saved, self.unsent)


class Account(NamedTuple):
    cuts: tuple[Cut, ...] = ()
    """Oldest first."""
    balance: Balance = Balance()


def settle(cuts: Iterable[Cut], requests: Iterable[Request], balance: Balance = Balance(), sent: int = 0) -> Balance:  # noqa: B008
    """From the usage in a host's file, for a session whose requests we did not see. Both are oldest first.

    `balance` and `sent` carry on from an earlier call: its result, and the size of its last request.
    """
    waiting = list(cuts)[::-1]
    for request in requests:
        while waiting and waiting[-1].at <= request.at:
            cut = waiting.pop()
            # A context as large as before was restored, or the host never took the cut.
            if request.tokens < cut.before or (waiting and waiting[-1].at <= request.at):
                balance = balance.after_cut(cut)
        was_restored = request.tokens - sent > balance.spared * _RESTORED_SHARE > 0
        if (was_restored or request.tokens < sent // 2) and not balance.is_rewriting:
            balance = balance.level()
        balance, sent = balance.after_request(request), request.tokens
    return balance


# The words in which every host shows a session at a glance, and its ledger. Times are seconds since the epoch.

REDRAW_SECONDS = 30
"""While the cache counts down."""
_CUTS_SHOWN = 5
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))


def status_line(
    tokens: int,
    window: int | None,
    cache_left: float | None,
    price: Tier | None,
    balance: Balance | None,
    opening: str = "",
) -> str:
    """As "context 84k/200k · cache 42 min · next $0.04 · saved $1.20". What is not known is left out.

    `balance` is None for a session with no cuts. The next message's cost is that of sending the context again.
    `opening` is for a host that has its own words for the context's size.
    """
    facts = [opening or "context " + "/".join(map(_short, [tokens, window] if window else [tokens]))]
    is_cold = cache_left is not None and cache_left <= 0
    if cache_left is not None:
        facts.append("cache cold" if is_cold else f"cache {ceil(cache_left / 60)} min")
    if price:
        cached = 0 if is_cold else min(balance.fixed, tokens) if balance and balance.is_rewriting else tokens
        facts.append(f"next {money(cached * price.read + (tokens - cached) * price.write)}")
    if balance:
        facts.append(f"saved {money(balance.saved)}" if price else f"saved {_short(balance.unsent)} tokens")
    return " · ".join(facts)


def ledger_lines(account: Account, now: float) -> list[str]:
    cuts = account.cuts
    if not cuts:
        return ["No cuts yet."]
    earlier = [f"- {len(cuts) - _CUTS_SHOWN:,} earlier"] if len(cuts) > _CUTS_SHOWN else []
    latest = (
        f"- {age(now - cut.at)} ago ({cut.reason}): {cut.before:,} to {cut.after:,} tokens"
        for cut in cuts[-_CUTS_SHOWN:]
    )
    return [f"Cuts: {len(cuts):,}. {saving(account.balance)}", *earlier, *latest]


def saving(balance: Balance) -> str:
    if balance.saved > 0:
        return f"Saved so far: about {money(balance.saved)}, net of what the cuts cost."
    if balance.saved < 0:
        return f"So far they have cost about {money(-balance.saved)} more than they saved."
    if balance.unsent:
        return f"So far {abs(balance.unsent):,} {'fewer' if balance.unsent > 0 else 'more'} tokens were sent."
    return "No request has followed them yet."


def memo_of(session: str) -> str:
    """Where, in the store's folder, a status line keeps what it has worked out."""
    return f"statusline/{re.sub(r'[^A-Za-z0-9-]', '_', session)[:100]}.json"


def money(dollars: float) -> str:
    return f"{'-' if round(dollars, 2) < 0 else ''}${abs(dollars):,.2f}"


def age(seconds: float) -> str:
    sizes = (f"{seconds // length:.0f} {unit}" for unit, length in _UNITS if seconds >= length)
    return next(sizes, f"{max(seconds, 0):.0f} s")


def _short(tokens: int) -> str:
    if abs(tokens) >= 999_500:
        return f"{round(tokens / 1e6, 1):g}M"
    return f"{tokens / 1e3:.0f}k" if abs(tokens) >= 1_000 else str(tokens)
