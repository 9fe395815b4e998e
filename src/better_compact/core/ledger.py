"""What a session's cuts have cost and saved.

The status line imports this on every redraw, so it imports next to nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from better_compact.core.prices import CLAUDE_WEIGHTS, Prices, Use, Weights

SUMMARY_TOKENS = 5_000
"""What a host's own summary is taken to hold."""
UNDO = "undo"
"""The reason of an entry that takes a cut back."""
_RESTORED_SHARE = 0.9


class Refetched(NamedTuple):
    """What the agent fetched again because cuts had removed it."""

    calls: int = 0
    tokens: int = 0
    requests: int = 0
    """The steps that did nothing else."""

    def plus(self, other: "Refetched") -> "Refetched":
        return Refetched(self.calls + other.calls, self.tokens + other.tokens, self.requests + other.requests)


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
    """US dollars paid for its note, and to a side model since the cut before."""
    newest_call: str = ""
    """The ref of the last call that was made before it."""
    refetched: Refetched = Refetched()
    """Since the cut before."""
    is_subscription: bool = False
    note: Use = Use()
    """What its hand-over note took. That is part of `spent`."""


class Request(NamedTuple):
    at: float
    tokens: int
    is_cold: bool
    prices: Prices | None
    output: int = 0


class _Cost(NamedTuple):
    dollars: float = 0.0
    use: Use = Use()

    @classmethod
    def of(cls, prices: Prices | None, size: int, *, cached: int = 0, written: int = 0, output: int = 0) -> "_Cost":
        """At the prices of a request of that `size`."""
        if prices is None:
            return cls()
        price = prices.at(size)
        other = written * price.write + output * price.output
        return cls(cached * price.read + other, Use(cached * price.input, other))


class Balance(NamedTuple):
    """The running account of one conversation, from its first cut on."""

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
    refetched: Refetched = Refetched()
    used: Use = Use()
    """What the requests took."""
    avoided: Use = Use()
    """How much more they would have taken with the host alone."""
    size: int = 0
    """Of the last request, or what a cut has left since."""
    judged: int = 0
    """How many items of a live history have been searched for refetches."""
    unanswered: "Unanswered | None" = None

    def after_cut(self, cut: Cut) -> "Balance":
        spared = self.spared + cut.before - cut.after
        changed = self._replace(spared=spared, fixed=cut.fixed, limit=cut.limit, size=cut.after, is_rewriting=True)
        return changed._credited(_Cost(cut.spent, cut.note), 0, -1)._replace(used=self.used.plus(cut.note))

    def after_request(self, request: Request) -> "Balance":
        tokens, prices = request.tokens, request.prices
        if not (self.limit or self.spared or self.is_rewriting):
            return self
        new = max(tokens - self.size, 0) if self.size else 0

        def cost(size: int, is_broken: bool, output: int = request.output) -> _Cost:
            cached = 0 if request.is_cold else min(self.fixed, size) if is_broken else max(size - new, 0)
            return _Cost.of(prices, size, cached=cached, written=size - cached, output=output)

        ours = cost(tokens, self.is_rewriting)
        after = self._replace(used=self.used.plus(ours.use), size=tokens, is_rewriting=False)
        if not (self.spared or self.is_rewriting):
            return after
        alone = max(tokens + self.spared, self.fixed)
        if alone > self.limit:
            after = after._credited(cost(alone, False, SUMMARY_TOKENS), alone)
            alone = self.fixed + SUMMARY_TOKENS
            after = after._credited(cost(alone, True), alone)
        else:
            after = after._credited(cost(alone, False), alone)
        return after._credited(ours, tokens, -1)._replace(spared=alone - tokens)

    def after_refetches(self, refetched: Refetched, prices: Prices | None) -> "Balance":
        """The host alone would have neither made those requests, nor written and carried what they brought."""
        alone = max(self.size + self.spared, 0)
        carried = refetched.requests * alone
        cost = _Cost.of(prices, alone, cached=carried, written=refetched.tokens)
        return self._credited(cost, carried + refetched.tokens, -1)._replace(
            spared=self.spared - min(refetched.tokens, max(self.spared, 0)), refetched=self.refetched.plus(refetched)
        )

    def level(self) -> "Balance":
        """After the host's own summary, a restore, or a rewind to before our cuts: both sides carry the same again."""
        return self._replace(spared=0, is_rewriting=False)

    def as_data(self) -> dict[str, Any]:
        """For JSON. Each field is named, so that a later release can add more."""
        unanswered = self.unanswered and [*self.unanswered[:2], self.unanswered.before.as_data()]
        return self._asdict() | {"unanswered": unanswered}

    @classmethod
    def from_data(cls, fields: dict[str, Any]) -> "Balance":
        """Raises KeyError, TypeError or ValueError for damaged data."""
        unsent, spared, fixed, limit = (int(fields[name]) for name in ("unsent", "spared", "fixed", "limit"))
        balance = cls(float(fields["saved"]), unsent, spared, fixed, limit, bool(fields["is_rewriting"]))
        if unanswered := fields.get("unanswered"):
            last_reply, was_cold, before = unanswered
            unanswered = Unanswered(int(last_reply), bool(was_cold), cls.from_data(before))
        return balance._replace(
            refetched=Refetched(*map(int, fields.get("refetched", ()))),
            used=Use(*map(float, fields.get("used", ()))),
            avoided=Use(*map(float, fields.get("avoided", ()))),
            size=int(fields.get("size", 0)),
            judged=int(fields.get("judged", 0)),
            unanswered=unanswered or None,
        )

    def plus(self, other: "Balance") -> "Balance":
        """The totals of two conversations."""
        return Balance(
            saved=self.saved + other.saved,
            unsent=self.unsent + other.unsent,
            refetched=self.refetched.plus(other.refetched),
            used=self.used.plus(other.used),
            avoided=self.avoided.plus(other.avoided),
        )

    def quota_changes(self, weights: Weights) -> list[float]:
        """As a share of what the host alone would have used, under each weight. Empty where that is not known."""
        alone = self.used.plus(self.avoided)
        return [-self.avoided.at(weight) / alone.at(weight) for weight in weights if alone.at(weight) > 0]

    def _credited(self, cost: _Cost, tokens: int, sign: int = 1) -> "Balance":
        saved, unsent = self.saved + sign * cost.dollars, self.unsent + sign * tokens
        return self._replace(saved=saved, unsent=unsent, avoided=self.avoided.plus(cost.use, sign))


class Unanswered(NamedTuple):
    """A live request is entered as it goes out. One that the provider refuses costs nothing, and is taken back."""

    last_reply: int
    """The index of the model's newest item in the history that was sent. An answer would move it."""
    was_cold: bool
    before: Balance


class Account(NamedTuple):
    cuts: tuple[Cut, ...] = ()
    """Oldest first."""
    balance: Balance = Balance()
    weights: Weights | None = None
    """Those of the subscription that pays. None at list prices."""

    @property
    def cuts_made(self) -> int:
        """An undo has an entry too."""
        return sum(cut.reason != UNDO for cut in self.cuts)


def weights_of(cuts: Iterable[Cut], *, is_subscription: bool = False) -> Weights | None:
    return CLAUDE_WEIGHTS if is_subscription or any(cut.is_subscription for cut in cuts) else None


def settled(cuts: Sequence[Cut], requests: Sequence[Request], refetched: Refetched) -> Balance:
    """For a whole file. `refetched` is of the stretch since the last cut."""
    for cut in cuts:
        if not requests or cut.at > requests[-1].at:
            refetched = refetched.plus(cut.refetched)
    return settle(cuts, requests).after_refetches(refetched, requests[-1].prices if requests else None)


def settle(cuts: Iterable[Cut], requests: Iterable[Request], balance: Balance = Balance(), sent: int = 0) -> Balance:  # noqa: B008
    """From the usage in a host's file, for a session whose requests we did not see. Both are oldest first.

    `balance` and `sent` carry on from an earlier call: its result, and the size of its last request.
    """
    waiting = list(cuts)[::-1]
    for request in requests:
        while waiting and waiting[-1].at <= request.at:
            cut = waiting.pop()
            balance = balance.after_refetches(cut.refetched, request.prices)
            # A context as large as before was restored, or the host never took the cut. An undo is meant to grow it.
            is_taken = request.tokens < cut.before or (waiting and waiting[-1].at <= request.at)
            if is_taken or cut.after > cut.before:
                balance = balance.after_cut(cut)
        was_restored = request.tokens - sent > balance.spared * _RESTORED_SHARE > 0
        if (was_restored or request.tokens < sent // 2) and not balance.is_rewriting:
            balance = balance.level()
        balance, sent = balance.after_request(request), request.tokens
    return balance
