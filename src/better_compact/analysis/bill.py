"""What requests cost at list prices, and where the money went."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from better_compact.analysis.usage import Reply, Summary, Usage
from better_compact.core.prices import LONG_TTL, SHORT_TTL, Prices, Use
from better_compact.formats.model_table import list_prices
from better_compact.formats.models import usual_cache_ttl


class Cause(StrEnum):
    CARRYING = "carrying old context"
    EXPIRED = "rewriting after the cache expired"
    BROKEN = "rewriting after other breaks"
    NEW = "new content"
    SUMMARIES = "the host's summaries"
    OUTPUT = "output"


@dataclass
class Bill:
    """US dollars at list prices."""

    causes: dict[str, float] = field(default_factory=lambda: dict.fromkeys(Cause, 0.0))
    tokens: Counter[str] = field(default_factory=lambda: Counter(input=0, cache_read=0, cache_write=0, output=0))
    requests: int = 0
    subagents: float = 0
    """Their part of it."""
    unrecorded_summaries: float = 0
    """Beside it: an estimate for the host's summaries whose usage is in no file."""
    models: set[str] = field(default_factory=set)
    use: Use = Use()  # noqa: RUF009
    unpriced: set[str] = field(default_factory=set)
    """Models whose tokens are counted, and whose cost is not."""

    @property
    def dollars(self) -> float:
        return sum(self.causes.values())

    def add(self, other: "Bill") -> None:
        self.causes = {cause: part + other.causes[cause] for cause, part in self.causes.items()}
        self.tokens.update(other.tokens)
        self.requests += other.requests
        self.subagents += other.subagents
        self.unrecorded_summaries += other.unrecorded_summaries
        self.use = self.use.plus(other.use)
        self.models |= other.models
        self.unpriced |= other.unpriced


class Charge(NamedTuple):
    read: float
    missed: float
    """For all input that was not read from the cache."""
    output: float
    read_as_new: float
    """What the reads would have cost as new input."""

    @property
    def dollars(self) -> float:
        return self.read + self.missed + self.output

    @property
    def input(self) -> Use:
        return Use(self.read_as_new, self.missed)


def charge_for(reply: Reply) -> Charge | None:
    """For one round. At list prices, else shared out of what the host says that it cost. None if neither is known."""
    short, long = (list_prices(reply.model, ttl, reply.speed) for ttl in (SHORT_TTL, LONG_TTL))
    if short and long:
        return _charge(reply, short, long)
    shares = _charge(reply, Prices.usual(SHORT_TTL), Prices.usual(LONG_TTL))
    return Charge(*(reply.cost * share / shares.dollars for share in shares)) if reply.cost else None


def _charge(reply: Reply, short: Prices, long: Prices) -> Charge:
    price = short.at(reply.tokens)
    writes = (reply.written - reply.written_long) * price.write + reply.written_long * long.at(reply.tokens).write
    missed = reply.fresh * price.input + writes
    return Charge(reply.read * price.read, missed, reply.output * price.output, reply.read * price.input)


class RequestPair(NamedTuple):
    """A request, seen against the one before it."""

    reply: Reply
    previous: Reply | None
    ttl: float
    """Of the cache that the previous request left."""

    @property
    def is_cold(self) -> bool:
        return self.previous is None or self.reply.at - self.previous.at > self.ttl


def in_pairs(replies: Iterable[Reply]) -> Iterator[RequestPair]:
    previous, ttl = None, None
    for reply in replies:
        yield RequestPair(reply, previous, ttl or usual_cache_ttl(reply.model) or SHORT_TTL)
        previous, ttl = reply, _lifetime(reply) or ttl


def _lifetime(reply: Reply) -> float | None:
    """A write that is not marked as long lasts as long as is usual for the model."""
    return reply.ttl if reply.written_long else reply.ttl and (usual_cache_ttl(reply.model) or SHORT_TTL)


class Deduplicator:
    """Counts each reply once, in whichever file it is met first. Those before `since` are not counted at all."""

    def __init__(self, since: float = 0) -> None:
        self._since = since
        self._seen: set[int] = set()

    def is_new(self, reply: Reply, usage: Usage) -> bool:
        return reply.at >= self._since and hash(reply.id) not in self._seen and reply.id not in usage.inherited

    def add_to(self, bill: Bill, usage: Usage, *, is_subagent: bool = False) -> None:
        for name, replies in threads_of(usage).items():
            before = bill.dollars
            summaries = [] if name else sorted(usage.summaries)
            times = [summary.at for summary in summaries]
            for pair in in_pairs(replies):
                reply, previous = pair.reply, pair.previous
                if self.is_new(reply, usage):
                    self._seen.add(hash(reply.id))
                    start, stop = (bisect_right(times, each.at) for each in (previous or reply, reply))
                    _add(bill, pair, summaries[start:stop])
            bill.subagents += bill.dollars - before if name or is_subagent else 0


def threads_of(usage: Usage) -> dict[str, list[Reply]]:
    threads = defaultdict(list)
    for reply in usage.replies:
        threads[reply.thread].append(reply)
    return threads


def _add(bill: Bill, pair: RequestPair, summaries: Sequence[Summary]) -> None:
    """The first round is the one that meets the cache which the request before has left."""
    first, *later = pair.reply.rounds
    bill.requests += 1
    _add_round(bill, pair._replace(reply=first), summaries)
    for reply in later:
        _add_round(bill, pair._replace(reply=reply, previous=None), ())


def _add_round(bill: Bill, pair: RequestPair, summaries: Sequence[Summary]) -> None:
    reply, previous = pair.reply, pair.previous
    bill.models.add(reply.model)
    bill.tokens.update(input=reply.fresh, cache_read=reply.read, cache_write=reply.written, output=reply.output)
    if (charge := charge_for(reply)) is None:
        bill.unpriced.add(reply.model)
        return
    bill.use = bill.use.plus(charge.input).plus(Use(other=charge.output))
    if reply.is_summary:
        bill.causes[Cause.SUMMARIES] += charge.dollars
        return
    bill.causes[Cause.CARRYING] += charge.read
    bill.causes[Cause.OUTPUT] += charge.output
    if previous and (summaries or previous.is_summary):
        bill.causes[Cause.SUMMARIES] += charge.missed
        for summary in (summary for summary in summaries if summary.tokens):
            writing = charge_for(Reply("", 0, previous.model, 0, previous.tokens, 0, summary.tokens))
            bill.unrecorded_summaries += writing.dollars if writing else 0
        return
    sent_before = max(min(previous.tokens, reply.tokens) - reply.read, 0) if previous else 0
    again = charge.missed * sent_before / max(reply.fresh + reply.written, 1)
    bill.causes[Cause.EXPIRED if pair.is_cold else Cause.BROKEN] += again
    bill.causes[Cause.NEW] += charge.missed - again
