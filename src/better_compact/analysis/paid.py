"""What was really paid, by the usage in a session's files, and where it went."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from better_compact.analysis.catalog import Catalog, Found
from better_compact.analysis.usage import Reply, Summary, Usage
from better_compact.core.history import Kind
from better_compact.core.ledger import Account, Balance, Request, settle
from better_compact.core.rates import LONG_TTL, SHORT_TTL, Prices
from better_compact.core.text import one_line
from better_compact.errors import InvalidInput
from better_compact.files.base import SessionFile
from better_compact.files.reading import reading_errors
from better_compact.formats.models import usual_cache_ttl
from better_compact.formats.prices import list_prices
from better_compact.store import BRANCH_MARK

_LONGEST_TITLE = 80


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
        self.models |= other.models
        self.unpriced |= other.unpriced


# The price of one request.


class Charge(NamedTuple):
    read: float
    missed: float
    """For all input that was not read from the cache."""
    output: float


def charge_for(reply: Reply) -> Charge | None:
    """At list prices, else shared out of what the host says that it cost. None where neither is known."""
    short, long = (list_prices(reply.model, ttl) for ttl in (SHORT_TTL, LONG_TTL))
    if short and long:
        return _charge(reply, short, long)
    shares = _charge(reply, Prices.usual(SHORT_TTL), Prices.usual(LONG_TTL))
    return Charge(*(reply.cost * share / sum(shares) for share in shares)) if reply.cost else None


def _charge(reply: Reply, short: Prices, long: Prices) -> Charge:
    price = short.at(reply.tokens)
    writes = (reply.written - reply.written_long) * price.write + reply.written_long * long.at(reply.tokens).write
    return Charge(reply.read * price.read, reply.fresh * price.input + writes, reply.output * price.output)


# A conversation's requests, each seen against the one before it.


class Sequel(NamedTuple):
    reply: Reply
    previous: Reply | None
    ttl: float
    """Of the cache that the previous request left."""

    @property
    def is_cold(self) -> bool:
        return self.previous is None or self.reply.at - self.previous.at > self.ttl


def in_sequence(replies: Iterable[Reply]) -> Iterator[Sequel]:
    previous, ttl = None, None
    for reply in replies:
        yield Sequel(reply, previous, ttl or usual_cache_ttl(reply.model) or SHORT_TTL)
        previous, ttl = reply, _lifetime(reply) or ttl


def _lifetime(reply: Reply) -> float | None:
    """A write that is not marked as long lasts as long as is usual for the model."""
    return reply.ttl if reply.written_long else reply.ttl and (usual_cache_ttl(reply.model) or SHORT_TTL)


class Till:
    """Counts each reply once, in whichever file it is met first."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def is_new(self, reply: Reply) -> bool:
        return hash(reply.id) not in self._seen

    def ring_up(self, bill: Bill, usage: Usage, *, is_subagent: bool = False) -> None:
        for name, replies in threads_of(usage).items():
            before = bill.dollars
            summaries = [] if name else sorted(usage.summaries)
            times = [summary.at for summary in summaries]
            for sequel in in_sequence(replies):
                reply, previous = sequel.reply, sequel.previous
                if self.is_new(reply) and reply.id not in usage.inherited:
                    self._seen.add(hash(reply.id))
                    since = (
                        summaries[bisect_right(times, previous.at) : bisect_right(times, reply.at)] if previous else []
                    )
                    _add(bill, sequel, since)
            bill.subagents += bill.dollars - before if name or is_subagent else 0


def threads_of(usage: Usage) -> dict[str, list[Reply]]:
    threads = defaultdict(list)
    for reply in usage.replies:
        threads[reply.thread].append(reply)
    return threads


def _add(bill: Bill, sequel: Sequel, summaries: Sequence[Summary]) -> None:
    reply, previous = sequel.reply, sequel.previous
    bill.requests += 1
    bill.models.add(reply.model)
    bill.tokens.update(input=reply.fresh, cache_read=reply.read, cache_write=reply.written, output=reply.output)
    if (charge := charge_for(reply)) is None:
        bill.unpriced.add(reply.model)
        return
    if reply.is_summary:
        bill.causes[Cause.SUMMARIES] += sum(charge)
        return
    bill.causes[Cause.CARRYING] += charge.read
    bill.causes[Cause.OUTPUT] += charge.output
    if previous and (summaries or previous.is_summary):
        bill.causes[Cause.SUMMARIES] += charge.missed
        for summary in (summary for summary in summaries if summary.tokens):
            writing = charge_for(Reply("", 0, previous.model, 0, previous.tokens, 0, summary.tokens))
            bill.unrecorded_summaries += sum(writing or ())
        return
    sent_before = max(min(previous.tokens, reply.tokens) - reply.read, 0) if previous else 0
    again = charge.missed * sent_before / max(reply.fresh + reply.written, 1)
    bill.causes[Cause.EXPIRED if sequel.is_cold else Cause.BROKEN] += again
    bill.causes[Cause.NEW] += charge.missed - again


# One session, with its subagents and the cuts that we made in it.


@dataclass(frozen=True)
class Paid:
    """It holds none of the session's content but its title."""

    found: Found
    id: str
    title: str
    project: str | None
    last_used: float
    size: int | None
    """Its context in tokens, as last reported or as our last cut left it."""
    bill: Bill
    account: Account


def usage_in(found: Found, file: SessionFile) -> Usage:
    with reading_errors(file.path):
        return found.reader.usage(file) if found.reader else Usage()


def paid_for(catalog: Catalog, found: Found, file: SessionFile, usage: Usage, till: Till) -> Paid:
    bill, threads = Bill(), threads_of(usage)
    # A subagent's own file has more of its usage than its parent's shows.
    for listed in (*found.subagents, *found.earlier):
        try:
            other = usage_in(found, found.open(listed.path))
        except InvalidInput as error:
            catalog.problems.append(str(error))
            continue
        till.ring_up(bill, other, is_subagent=bool(listed.parent))
        threads[listed.id.removeprefix("agent-")] = threads_of(other)[""]
    till.ring_up(bill, usage)
    with reading_errors(file.path):
        id, title, project = file.session, usage.title or _first_prompt(file), file.project
    account = account_of(catalog, id, threads)
    last = next((reply for reply in reversed(threads[""]) if not reply.is_summary), None)
    own_cuts = catalog.store.ledger.cuts(id)
    size = own_cuts[-1].after if own_cuts and (not last or own_cuts[-1].at > last.at) else last and last.tokens
    last_used = max((reply.at for reply in usage.replies), default=0) or found.written or _modified(file)
    return Paid(found, id, one_line(title, _LONGEST_TITLE), project, last_used, size, bill, account)


def account_of(catalog: Catalog, session: str, threads: dict[str, list[Reply]]) -> Account:
    """A live session keeps its own balance. That of a rewritten one is worked out from the requests that followed."""
    ledger, every, saved, unsent = catalog.store.ledger, [], 0.0, 0
    for name in catalog.store_sessions(session):
        if cuts := ledger.cuts(name):
            replies = threads.get(name[len(session + BRANCH_MARK) :], [])
            balance = ledger.balance(name) or settle(cuts, requests_of(replies))
            every += cuts
            saved, unsent = saved + balance.saved, unsent + balance.unsent
    return Account(tuple(sorted(every)), Balance(saved, unsent))


def requests_of(replies: Iterable[Reply]) -> Iterator[Request]:
    for sequel in in_sequence(replies):
        reply = sequel.reply
        yield Request(reply.at, reply.tokens, sequel.is_cold, list_prices(reply.model, reply.ttl or sequel.ttl))


def _first_prompt(file: SessionFile) -> str:
    parts = (part for message in file.recorded() for part in file.format.parts(message) if part.kind is Kind.PROMPT)
    typed = (part.text.strip() for part in parts)
    return next((text[: _LONGEST_TITLE * 4] for text in typed if text and not text.startswith("<")), "")


def _modified(file: SessionFile) -> float:
    return file.path.stat().st_mtime if file.path.exists() else 0
