"""What one session really cost, with its subagents and the cuts that we made in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from better_compact.analysis.bill import Bill, Deduplicator, in_pairs, threads_of
from better_compact.analysis.catalog import Catalog, Found
from better_compact.analysis.fixed_part import FixedPart, Told
from better_compact.analysis.usage import MeterReading, Reply, Usage
from better_compact.core.history import Kind
from better_compact.core.ledger import Account, Balance, Cut, Refetched, Request, settled, weights_of
from better_compact.core.ledger_text import age
from better_compact.core.prices import CLAUDE_WEIGHTS
from better_compact.core.refetches import tally
from better_compact.core.text import one_line
from better_compact.engine.refetches import Refetches
from better_compact.engine.session_archive import SessionArchive
from better_compact.errors import InvalidInput
from better_compact.files.reading import SessionFile, reading_errors
from better_compact.formats import seconds_of
from better_compact.formats.conversation import Conversation
from better_compact.formats.model_table import list_prices
from better_compact.store.folder import FolderStore
from better_compact.store.ids import subagent_id

_LONGEST_TITLE = 80
_IDLE_SECONDS = 1_800
_BOUNDARY_SECONDS = 1
"""A host marks the end of the old conversation just before it writes its summary."""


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
    quota: dict[int, float]
    """The percent that it used of each period of its subscription's meter, by that period's minutes."""
    fixed: FixedPart


def usage_in(found: Found, file: SessionFile) -> Usage:
    with reading_errors(file.path):
        return found.reader.usage(file) if found.reader else Usage()


def paid_for(
    catalog: Catalog,
    found: Found,
    file: SessionFile,
    usage: Usage,
    counted: Deduplicator,
    is_subscription: bool | None = None,
) -> Paid:
    """`is_subscription` is the person's word, which wins over what the host shows."""
    bill, fixed, threads = Bill(), FixedPart(), threads_of(usage)

    def count(own: SessionFile, usage: Usage, *, is_subagent: bool = False) -> None:
        with reading_errors(own.path):
            told = (found.reader and found.reader.fixed_part(own, catalog.store.home)) or Told()
            fixed.add_file(own, usage, told, lambda reply: counted.is_new(reply, usage), is_main=own is file)
        counted.add_to(bill, usage, is_subagent=is_subagent)

    # A subagent's own file has more of its usage than its parent's shows.
    for listed in (*found.subagents, *found.earlier):
        try:
            other = usage_in(found, own := found.open(listed.path))
            count(own, other, is_subagent=bool(listed.parent))
        except InvalidInput as error:
            catalog.problems.append(str(error))
            continue
        threads[listed.id.removeprefix("agent-")] = threads_of(other)[""]
    count(file, usage)
    with reading_errors(file.path):
        id, title, project = file.session, usage.title or _first_prompt(file), file.project
        account = account_of(catalog, file, usage, threads)
    weights = (found.reader and found.reader.weights(usage)) or weights_of(account.cuts)
    if is_subscription is not None:
        weights = (weights or CLAUDE_WEIGHTS) if is_subscription else None
    account = account._replace(weights=weights)
    last = next((reply for reply in reversed(threads[""]) if not reply.is_summary), None)
    own_cuts = catalog.store.ledger.cuts(id)
    size = own_cuts[-1].after if own_cuts and (not last or own_cuts[-1].at > last.at) else last and last.tokens
    last_used = max((reply.at for reply in usage.replies), default=0) or found.written or _modified(file)
    title = one_line(title, _LONGEST_TITLE)
    return Paid(found, id, title, project, last_used, size, bill, account, quota_used(usage.meter), fixed)


def fixed_part_of(catalog: Catalog, sessions: Sequence[Paid]) -> FixedPart:
    """Their sum, with the uses that the hosts' other sessions show."""
    total = FixedPart()
    for paid in sessions:
        total.add(paid.fixed)
    for found in {paid.found.host: paid.found for paid in sessions}.values():
        total.note_uses(found.reader.uses_beside(found.path, catalog.store.home) if found.reader else {})
    return total


def account_of(catalog: Catalog, file: SessionFile, usage: Usage, threads: dict[str, list[Reply]]) -> Account:
    """A live session keeps its own balance. That of a rewritten one is worked out from the requests that followed."""
    ledger, session, every, total = catalog.store.ledger, file.session, [], Balance()
    for name in catalog.store_sessions(session):
        if not (cuts := ledger.cuts(name)):
            continue
        if (balance := ledger.balance(name)) is None:
            replies = threads.get(name[len(subagent_id(session, "")) :], [])
            refetched = _refetched_since(cuts[-1], catalog.store, file, usage) if name == session else Refetched()
            balance = settled(cuts, list(requests_of(replies)), refetched)
        every += cuts
        total = total.plus(balance)
    return Account(tuple(sorted(every)), total)


def requests_of(replies: Iterable[Reply]) -> Iterator[Request]:
    for pair in in_pairs(replies):
        reply = pair.reply
        prices = list_prices(reply.model, reply.ttl or pair.ttl, reply.speed)
        yield Request(reply.at, reply.tokens, pair.is_cold, prices, reply.output)


def _refetched_since(cut: Cut, store: FolderStore, file: SessionFile, usage: Usage) -> Refetched:
    """Up to the host's own next summary, which leaves nothing of the cut in view."""
    session = file.session
    if summarized := min((summary.at for summary in usage.summaries if summary.at > cut.at), default=0):
        times = (seconds_of(entry.get("timestamp")) or 0 for entry in file.source.entries)
        stop = next((index for index, at in enumerate(times) if at > max(summarized - _BOUNDARY_SECONDS, cut.at)), None)
        file = file.with_lines(file.source.lines[:stop]) if stop else file
    conversation = Conversation(file.format)
    SessionArchive(store, session, conversation).recognize_own_notes()
    conversation.update(file.messages, owned=True)
    refetches = Refetches(store, session).since(cut, conversation.history, None)
    return tally(conversation.history, refetches, file.calibration(conversation).scale)


def quota_used(meter: Iterable[MeterReading]) -> dict[int, float]:
    """The meter is the whole account's, so what it gained while the session lay idle is left out."""
    used, last = dict[int, float](), dict[int, MeterReading]()
    for reading in meter:
        earlier = last.get(reading.minutes, reading)
        was_reset = reading.percent < earlier.percent and not 0 < reading.resets_at < earlier.resets_at + 60
        start = 0 if was_reset else earlier.percent
        is_at_work = reading.at - earlier.at <= _IDLE_SECONDS
        used[reading.minutes] = used.get(reading.minutes, 0) + (max(reading.percent - start, 0) if is_at_work else 0)
        last[reading.minutes] = reading._replace(percent=max(reading.percent, start))
    return dict(sorted(used.items()))


def quota_in_words(quota: dict[int, float]) -> str:
    return ", ".join(f"{percent:.0f}% of {age(minutes * 60)}" for minutes, percent in quota.items())


def _first_prompt(file: SessionFile) -> str:
    parts = (part for message in file.recorded() for part in file.format.parts(message) if part.kind is Kind.PROMPT)
    typed = (part.text.strip() for part in parts)
    return next((text[: _LONGEST_TITLE * 4] for text in typed if text and not text.startswith("<")), "")


def _modified(file: SessionFile) -> float:
    return file.path.stat().st_mtime if file.path.exists() else 0
