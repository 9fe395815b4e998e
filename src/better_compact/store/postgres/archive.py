"""Transcripts as rows. What is added is indexed in the same transaction, so a write is whole or was never made."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from psycopg import Connection

from better_compact.core.history import Attachment, Item, Kind
from better_compact.core.refs import is_ref, listed_in, number_of, ref_numbered, ref_of
from better_compact.core.text import from_bytes, to_bytes
from better_compact.errors import StoreError, UnknownRef
from better_compact.store import Archive, Clock, Hits, Query, Scope
from better_compact.store.archive import attachment_of, moments_of, record_of
from better_compact.store.entries import NARRATION, Call, Entry
from better_compact.store.postgres.database import Database
from better_compact.store.postgres.rows import Batcher
from better_compact.store.postgres.schema import lock
from better_compact.store.postgres.search_index import (
    ENTRY,
    RECORD_BITS,
    Passage,
    Selection,
    catch_up,
    entry_of,
    passages_of,
    write_passages,
)
from better_compact.store.search import find
from better_compact.store.transcript import LISTING, Moment, Record

_ATTACHMENT = "attachment"
_RECORDS = "better_compact.records JOIN better_compact.transcripts ON transcript = id"
_ANY_OF_THE_REFS = "(ref = ANY(%(refs)s::bigint[]) OR result_ref = ANY(%(refs)s::bigint[]))"
_COLUMNS = "int4 int4 int8 text int8 int8 int4 int4 float8 bytea bytea bytea"


class PostgresArchive(Archive):
    def __init__(self, database: Database, batcher: Batcher) -> None:
        self._database, self._batcher = database, batcher

    def location(self, transcript: str) -> str:
        return f"{self._database.address}/{transcript}"

    def add(self, name: str, items: Iterable[Item], listings: Iterable[str] = (), time_of: Clock | None = None) -> None:
        # Before a connection is taken, since making an item may need one.
        items = list(items)
        attachments = [held for item in items for held in item.body.attachments]
        lists = [Record(LISTING, ref_of(to_bytes(listing)), listing) for listing in listings]
        with self._database.transaction() as db:
            held = _refs_locked(db, name)
            records = [record_of(item) for item in items if item.ref not in held]
            moments = moments_of(items, {record.ref for record in records}, time_of)
            records += [
                Record(_ATTACHMENT, a.ref, f"{a.media_type};{a.data}") for a in attachments if a.ref not in held
            ]
            records += [record for record in lists if record.ref not in held]
            records = list({record.ref: record for record in records}.values())
            after = [*(record.kind for record in records[1:]), ""]
            entries = (_entry(r, kind, moments.get(r.ref, Moment())) for r, kind in zip(records, after, strict=False))
            _append(db, name, list(entries))

    def holds_all(self, name: str, refs: Iterable[str]) -> bool:
        refs = set(refs)
        if not all(map(is_ref, refs)):
            return False
        query = (
            f"SELECT ref, result_ref, CASE WHEN kind = '{LISTING}' THEN content ELSE '' END FROM {_RECORDS}"
            f" WHERE name = %(name)s AND {_ANY_OF_THE_REFS}"
        )
        waiting, seen = set(map(number_of, refs)), set[int]()
        while waiting:
            rows = self._database.rows(query, {"name": name, "refs": list(waiting)})
            if waiting.difference(ref for row in rows for ref in row[:2]):
                return False
            seen |= waiting
            waiting = {number_of(listed) for row in rows for listed in listed_in(from_bytes(row[2]))} - seen
        return True

    def holders_of(self, refs: Iterable[str], *, as_lists: bool = False) -> dict[str, set[str]]:
        wanted, holders = _numbers(refs), dict[str, set[str]]()
        with self._database.transaction() as db:
            query = f"SELECT name, ref, result_ref FROM {_RECORDS} WHERE {_ANY_OF_THE_REFS}"
            query += f" AND kind = '{LISTING}'" if as_lists else ""
            for name, *held in db.execute(query, {"refs": list(wanted)}):
                for number in wanted.intersection(held):
                    holders.setdefault(ref_numbered(number), set()).add(name)
        return holders

    def copy(self, source: str, name: str, refs: Collection[str]) -> None:
        query = f"SELECT {ENTRY} FROM {_RECORDS} WHERE name = %(name)s AND {_ANY_OF_THE_REFS} ORDER BY position"
        with self._database.transaction() as db:
            held = _refs_locked(db, name)
            rows = db.execute(query, {"name": source, "refs": list(_numbers(refs))}, binary=True)
            _append(db, name, [entry for entry in map(entry_of, rows) if entry and entry.ref not in held])

    def erase(self, *names: str) -> None:
        for name in names:
            with self._database.transaction() as db:
                lock(db, f"transcript {name}")
                db.execute("DELETE FROM better_compact.transcripts WHERE name = %s", (name,))

    def stamp(self, name: str) -> str:
        return (self._batcher.read("stamp", name) or b"").hex()

    def fetch(self, ref: str, transcripts: Scope) -> str | Attachment:
        within = "" if transcripts is None else "AND name = ANY(%(names)s)"
        query = (
            "SELECT kind, substring(content FROM CASE WHEN ref = %(ref)s THEN 1 ELSE result_start + 1 END), name"
            f" FROM {_RECORDS} WHERE (ref = %(ref)s OR result_ref = %(ref)s) {within} AND name <> ALL(%(damaged)s)"
            " LIMIT 1"
        )
        damaged: list[str] = []
        for number in _numbers([ref]):
            values = {"ref": number, "names": list(transcripts or ()), "damaged": damaged}
            while rows := self._database.rows(query, values):
                kind, content, name = rows[0]
                if ref_of(content) == ref:
                    return attachment_of(from_bytes(content)) if kind == _ATTACHMENT else from_bytes(content)
                damaged.append(name)
        if damaged:
            raise StoreError(f"The copy of {ref} in {self.location(damaged[0])} is damaged. Restore it from a backup.")
        where = f"in {self._database.address}" if transcripts is None else "for this conversation"
        raise UnknownRef(f"Nothing is archived under {ref!r} {where}. Check the ref, or search for its words.")

    def search(self, query: Query, transcripts: Scope, limit: int) -> Hits:
        catch_up(self._database, transcripts)
        with self._database.transaction() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            return find(Selection(db, transcripts), query, limit)


def _numbers(refs: Iterable[str]) -> set[int]:
    return set(map(number_of, filter(is_ref, refs)))


def _refs_locked(db: Connection, name: str) -> set[str]:
    """All that the transcript holds. Nobody else writes to it until the transaction ends."""
    lock(db, f"transcript {name}")
    rows = db.execute(f"SELECT ref, result_ref FROM {_RECORDS} WHERE name = %s", (name,), binary=True).fetchall()
    return {ref_numbered(number) for row in rows for number in row if number is not None}


def _entry(record: Record, next_kind: str, moment: Moment) -> Entry:
    content = to_bytes(record.text)
    kind = NARRATION if record.kind == Kind.SPEECH and next_kind == Kind.CALL else str(record.kind)
    return Entry(kind, record.ref, content, record.result_ref, len(content) - len(to_bytes(record.result)), *moment)


def _append(db: Connection, name: str, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    counts = "id, records, searchable"
    id, start, searchable = (
        db.execute(f"SELECT {counts} FROM better_compact.transcripts WHERE name = %s", (name,)).fetchall()
        or db.execute(
            f"INSERT INTO better_compact.transcripts (name) VALUES (%s) RETURNING {counts}", (name,)
        ).fetchall()
    )[0]
    passages: list[Passage] = []
    with db.cursor().copy("COPY better_compact.records FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(_COLUMNS.split())
        for position, entry in enumerate(entries, start):
            number, call = None, Call()
            if entry.kind not in (LISTING, _ATTACHMENT) and entry.is_searchable:
                number, call, searchable = (id << RECORD_BITS) + searchable, entry.call(), searchable + 1
                passages += passages_of(id, number, entry, call)
            copy.write_row((id, position, number, *_fields(entry, call)))
    write_passages(db, passages)
    db.execute(
        "UPDATE better_compact.transcripts"
        " SET records = %s, searchable = %s, passages = passages + %s, changed = clock_timestamp() WHERE id = %s",
        (start + len(entries), searchable, len(passages), id),
    )


def _fields(entry: Entry, call: Call) -> tuple[Any, ...]:
    refs = number_of(entry.ref), number_of(entry.result_ref) if entry.result_ref else None
    named = to_bytes(call.tool), to_bytes("\n".join(call.files))
    return entry.kind, *refs, entry.result_start, entry.turn, entry.time, *named, entry.data
