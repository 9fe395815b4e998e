"""The cuts that were really made, and what they have saved.

The saving is against the host alone. That carries all that we removed, but only up to its limit: there it pays for a
summary, and from then on it may well carry less than we do.
"""

from collections.abc import Iterable
from typing import NamedTuple

from better_compact.core.rates import Prices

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
