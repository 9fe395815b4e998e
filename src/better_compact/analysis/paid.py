"""The sessions on every host, and what was really paid for them, by the usage in their files."""

import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from better_compact.analysis.usage import Listed, Reply, Summary, Usage, UsageReader
from better_compact.core.history import Kind
from better_compact.core.ledger import LONG_TTL, SHORT_TTL, Account, Balance, Prices, Request, settle
from better_compact.core.text import one_line
from better_compact.errors import InvalidInput
from better_compact.files.reading import SessionFile, read_session, reading_errors
from better_compact.files.rewriting import registered_file
from better_compact.formats.models import list_prices, usual_cache_ttl
from better_compact.registry import hosts_offering, part_of
from better_compact.store import BRANCH_MARK
from better_compact.store.folder import FolderStore

# Finds sessions on every host, by project or by id, each with the files of its subagents and its cuts.


class Found(NamedTuple):
    """One session."""

    path: Path
    host: str = ""
    """Empty for a plain list of messages."""
    id: str = ""
    """Empty for a file that its host does not list."""
    written: float = 0
    is_fork: bool = False
    subagents: tuple[Listed, ...] = ()
    earlier: tuple[Listed, ...] = ()
    """Files that it was kept in before it was wound back."""

    @property
    def reader(self) -> UsageReader | None:
        return part_of(self.host, "USAGE") if self.host else None

    def open(self, path: Path | None = None) -> SessionFile:
        return (self.reader.open if self.reader else read_session)(path or self.path)


class Catalog:
    """It scans each folder once."""

    def __init__(self, store: FolderStore) -> None:
        self.store = store
        self.problems: list[str] = []
        """Why a host's sessions could not be listed, or a subagent's file read."""
        self._scanned: dict[tuple[str, Path], dict[Path, Found]] = {}

    def everything(self) -> list[Found]:
        return list(self._by_id().values())

    def named(self, name: str) -> Found:
        """By a file, an id, or the start of an id."""
        path = Path(name)
        if os.path.lexists(path) or os.path.isfile(path.parent) or not _may_be_an_id(name):  # noqa: PTH113
            return self.at(path)
        known = self._by_id()
        ids = [name] if name in known else sorted(id for id in known if id.startswith(name))
        if len(ids) > 1:
            raise InvalidInput(f"{len(ids)} sessions start with {name!r}: {', '.join(ids[:5])}. Give more of the id.")
        if ids:
            return known[ids[0]]
        if registered := registered_file(self.store, name):
            return self.at(registered)
        raise InvalidInput(
            f"{name!r} is neither a file nor a session's id. `better-compact sessions --all` lists them."
        )

    def at(self, path: Path, *, readable: bool = True) -> Found:
        """Unless it must be `readable`, a file's faults wait until it is opened."""
        real = Path(os.path.realpath(path))
        for folder in filter(self._folders.__contains__, real.parents):
            if found := self._in(self._folders[folder], folder).get(real):
                return found
        try:
            host = _host_reading(path)
        except InvalidInput:
            if readable:
                raise
            host = ""
        elsewhere = part_of(host, "USAGE").folder_of(real) if host else None
        return (elsewhere and self._in(host, elsewhere).get(real)) or Found(real, host)

    def store_sessions(self, session: str) -> list[str]:
        """What the store calls the session, then its subagents and its conversations behind the proxy."""
        return [session, *self._branches.get(session, ())]

    @cached_property
    def _branches(self) -> dict[str, list[str]]:
        branches = defaultdict(list)
        for record in self.store.sessions.all():
            session, is_branch, _ = record.id.partition(BRANCH_MARK)
            if is_branch:
                branches[session].append(record.id)
        return branches

    @cached_property
    def _folders(self) -> dict[Path, str]:
        hosts = list(hosts_offering("USAGE"))[::-1]
        return {folder.resolve(): host for host in hosts for folder in part_of(host, "USAGE").folders()}

    def _by_id(self) -> dict[str, Found]:
        every = (found for folder, host in self._folders.items() for found in self._in(host, folder).values())
        known: dict[str, Found] = {}
        for found in sorted(every, key=lambda found: found.written):
            # A session that moved to another project can have a file in both.
            if older := known.get(found.id):
                earlier = (*older.earlier, Listed(older.path, older.id, older.written), *found.earlier)
                found = found._replace(earlier=earlier, subagents=older.subagents + found.subagents)
            known[found.id] = found
        return known

    def _in(self, host: str, folder: Path) -> dict[Path, Found]:
        if (host, folder) not in self._scanned:
            try:
                families = list(_families(host, part_of(host, "USAGE").scan(folder)))
            except (InvalidInput, OSError) as error:
                families = []
                self.problems.append(str(error))
            self._scanned[host, folder] = {found.path: found for found in families}
        return self._scanned[host, folder]


def in_order_of_counting(sessions: Iterable[Found]) -> list[Found]:
    """Parents before their forks, so that what they share is counted where it was paid. Each file once."""
    return sorted({found.path: found for found in sessions}.values(), key=lambda found: (found.is_fork, found.written))


def _may_be_an_id(name: str) -> bool:
    return 0 < len(name) < 200 and name.replace("-", "").replace("_", "").isalnum()


def _host_reading(path: Path) -> str:
    hosts = list(hosts_offering("USAGE"))
    for host in hosts if path.suffix == ".zst" else ():
        with suppress(InvalidInput):
            return part_of(host, "USAGE").open(path) and host
    name = read_session(path).format.name
    return name if name in hosts else ""


def _families(host: str, files: Iterable[Listed]) -> Iterator[Found]:
    """A subagent whose parent is gone stands as a session of its own."""
    by_id: defaultdict[str, list[Listed]] = defaultdict(list)
    for listed in files:
        by_id[listed.id].append(listed)
    members: defaultdict[str, list[Listed]] = defaultdict(list)
    for id, own in by_id.items():
        line = [id]
        while (parent := by_id[line[-1]][-1].parent) in by_id and parent not in line:
            line.append(parent)
        members[line[-1]] += own if len(line) > 1 else []
    for id, subagents in members.items():
        *earlier, last = by_id[id]
        yield Found(last.path, host, id, last.written, last.is_fork, tuple(subagents), tuple(earlier))


# What was paid, and where it went.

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
