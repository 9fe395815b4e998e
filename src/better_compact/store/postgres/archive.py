"""Transcripts as rows. What is added is indexed in the same transaction, so a write is whole or was never made."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from psycopg import Connection

from better_compact.core.history import Attachment, Item, Kind
from better_compact.core.text import from_bytes, ref_of, to_bytes
from better_compact.errors import StoreError, UnknownRef
from better_compact.store import Archive, Clock, Hits, Query
from better_compact.store.archive import attachment_of, moments_of, record_of
from better_compact.store.codecs import LISTING, Moment, Record
from better_compact.store.postgres.database import Batcher, Database, lock
from better_compact.store.search import NARRATION, Call, Entry, Postings, find, last_component, terms_of
from better_compact.store.search_terms import PASSAGE_BITS

# What `store.search` needs of the server: a `tsvector` for each passage, under a GIN index.
#
# The terms are ours and not those of a text search configuration, which would neither split identifiers nor find
# Chinese. So both stores rank alike, whatever the server's locale.

RECORD_BITS = 24
"""A record's number is its transcript's << RECORD_BITS, plus its own."""
ENTRY = "kind, ref, content, result_ref, result_start, turn, time"

_MOST_TERMS = 15_000
"""Of one passage. A `tsvector` takes up to a megabyte."""
_FEW = 8
"""Up to this many transcripts are also scanned for the exact string, which may start or end within a word."""
_SCANNED = 24
"""Among more, this many of the newest are, for a single word that the index does not know."""
_MANY = 100
_MOST_LISTED = 500
"""Among more than `_MANY` transcripts, only this many passages are considered: those with the rarest terms."""
_READ_AT_ONCE = 80

_POSTINGS = """
    WITH found AS MATERIALIZED (
        SELECT id, terms FROM better_compact.passages WHERE transcript = ANY(%(ids)s) AND terms @@ %(any)s::tsquery
    ), wanted AS MATERIALIZED (
        SELECT term, term::tsquery AS query FROM unnest(%(terms)s::text[]) AS term
    ), pairs AS (
        SELECT term, id, count(*) OVER (PARTITION BY term) AS total FROM found JOIN wanted ON terms @@ query
    ), best AS (
        SELECT id FROM pairs GROUP BY id ORDER BY sum(ln(1 + %(size)s::float8 / total)) DESC, id DESC LIMIT %(most)s
    )
    SELECT term, total, array_agg(id) FILTER (WHERE best.id IS NOT NULL)
    FROM pairs LEFT JOIN best USING (id) GROUP BY term, total"""


def number_of(ref: str) -> int:
    return int(ref.removeprefix("bc:"))


def ref_at(number: int) -> str:
    return f"bc:{number:018}"


def entry_of(row: Sequence[Any]) -> Entry | None:
    """From the columns of `ENTRY`. None if it is damaged."""
    kind, ref, content, result_ref, *rest = row
    entry = Entry(kind, ref_at(ref), content, "" if result_ref is None else ref_at(result_ref), *rest)
    return entry if ref_of(content) == entry.ref else None


def tsvector_of(terms: Iterable[str]) -> str:
    return " ".join(map(_lexeme, islice(terms, _MOST_TERMS)))


def _lexeme(term: str) -> str:
    """Letters and digits alone, so that it is no syntax, and fits a database of any encoding."""
    return term if term.isascii() and term.isalnum() else f"U{to_bytes(term).hex()}"


class Shelf:
    """For one search, within one snapshot."""

    def __init__(self, db: Connection, names: Collection[str] | None) -> None:
        self._db = db
        within, values = ("", ()) if names is None else ("WHERE name = ANY(%s)", (list(names),))
        rows = self._rows(f"SELECT id, passages FROM better_compact.transcripts {within} ORDER BY id", values)
        self._ids: list[int] = [id for id, _ in rows]
        self._size: int = sum(passages for _, passages in rows)
        self._entries: dict[int, Entry | None] = {}
        self._unread: Iterator[int] = iter(())

    def size(self) -> int:
        return self._size

    def postings(self, terms: Sequence[str], records: Collection[int] | None) -> Postings:
        named = {_lexeme(term): term for term in terms}
        passages: dict[str, list[int]] = {term: [] for term in terms}
        counts = dict.fromkeys(terms, 0)
        most = None if len(self._ids) <= _MANY or records is not None else _MOST_LISTED
        values = {"ids": self._ids, "any": " | ".join(named), "terms": list(named), "size": self._size, "most": most}
        for lexeme, total, listed in self._rows(_POSTINGS, values) if terms else ():
            passages[named[lexeme]], counts[named[lexeme]] = listed or [], total
        return Postings(passages, counts)

    def calls(self, query: Query) -> Iterator[tuple[int, Call]]:
        rows = self._rows(
            "SELECT number, tool, files FROM better_compact.records"
            " WHERE transcript = ANY(%s) AND kind = 'call' AND number IS NOT NULL AND position(%s IN files) > 0",
            (self._ids, to_bytes(last_component(query.file))),
        )
        for record, tool, files in rows:
            yield record, Call(from_bytes(tool), "", tuple(filter(None, from_bytes(files).split("\n"))))

    def containing(self, text: str, likely: Sequence[int]) -> set[int]:
        is_few, likely = len(self._ids) <= _FEW, likely[:_MOST_LISTED]
        if is_few or not (likely or " " in text):
            found = self._scan(text, "transcript", self._ids[-_SCANNED:])
        else:
            found = self._scan(text, "number", likely)
        if not text.isascii():
            self._read(likely)
            entries = ((record, entry) for record in likely if (entry := self._entries[record]))
            found.update(record for record, entry in entries if text.lower() in from_bytes(entry.data).lower())
        return found

    def refs(self, records: Collection[int]) -> dict[int, Hashable]:
        # They come in the order in which they will be read.
        self._unread = iter(list(records))
        return dict(self._rows("SELECT number, ref FROM better_compact.records WHERE number = ANY(%s)", ([*records],)))

    def entry(self, record: int) -> Entry | None:
        if record not in self._entries:
            self._read([record, *islice((each for each in self._unread if each not in self._entries), _READ_AT_ONCE)])
        return self._entries[record]

    def _read(self, records: Sequence[int]) -> None:
        rows = self._rows(f"SELECT number, {ENTRY} FROM better_compact.records WHERE number = ANY(%s)", ([*records],))
        self._entries |= dict.fromkeys(records) | {number: entry_of(row) for number, *row in rows}

    def _scan(self, text: str, column: str, among: Sequence[int]) -> set[int]:
        """Matches ASCII in either case, and the rest as it is.

        The server lowers only text. As text, some bytes are octal escapes whose digits can match, so content that has
        any is checked again here.
        """
        needle = to_bytes(text).lower()
        rows = self._rows(
            "SELECT number, CASE WHEN octet_length(escaped) > octet_length(content) THEN content END FROM ("
            " SELECT number, content, lower(encode(content, 'escape') COLLATE \"C\") AS escaped"
            f" FROM better_compact.records WHERE {column} = ANY(%s) AND number IS NOT NULL OFFSET 0"
            ") AS candidates WHERE strpos(escaped, encode(%s, 'escape')) > 0",
            ([*among], needle),
        )
        return {record for record, content in rows if content is None or needle in content.lower()}

    def _rows(self, query: str, values: Any) -> list[Any]:
        # The best plan for one transcript is not the best for all, so none is kept.
        return self._db.execute(query.encode(), values, binary=True, prepare=False).fetchall()


# The transcripts.

_ATTACHMENT = "attachment"
_OUR_REF = re.compile(r"bc:[0-9]{18}")
_LISTED_REF = re.compile(rb"^bc:([0-9]{18})", re.MULTILINE)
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
        if not all(map(_OUR_REF.fullmatch, refs)):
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
            waiting = {int(listed) for row in rows for listed in _LISTED_REF.findall(row[2])} - seen
        return True

    def holders_of(self, refs: Iterable[str]) -> dict[str, set[str]]:
        wanted, holders = _numbers(refs), dict[str, set[str]]()
        with self._database.transaction() as db:
            query = f"SELECT name, ref, result_ref FROM {_RECORDS} WHERE {_ANY_OF_THE_REFS}"
            for name, *held in db.execute(query, {"refs": list(wanted)}):
                for number in wanted.intersection(held):
                    holders.setdefault(ref_at(number), set()).add(name)
        return holders

    def copy(self, source: str, name: str, refs: Collection[str]) -> None:
        query = f"SELECT {ENTRY} FROM {_RECORDS} WHERE name = %(name)s AND {_ANY_OF_THE_REFS} ORDER BY position"
        with self._database.transaction() as db:
            held = _refs_locked(db, name)
            rows = db.execute(query, {"name": source, "refs": list(_numbers(refs))}, binary=True)
            _append(db, name, [entry for entry in map(entry_of, rows) if entry and entry.ref not in held])

    def erase(self, name: str) -> None:
        with self._database.transaction() as db:
            lock(db, f"transcript {name}")
            db.execute("DELETE FROM better_compact.transcripts WHERE name = %s", (name,))

    def stamp(self, name: str) -> str:
        return (self._batcher.read("stamp", name) or b"").hex()

    def fetch(self, ref: str, transcripts: Collection[str] | None = None) -> str | Attachment:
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

    def search(self, query: Query, transcripts: Collection[str] | None, limit: int) -> Hits:
        with self._database.transaction() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            return find(Shelf(db, transcripts), query, limit)


def _numbers(refs: Iterable[str]) -> set[int]:
    return set(map(number_of, filter(_OUR_REF.fullmatch, refs)))


def _refs_locked(db: Connection, name: str) -> set[str]:
    """All that the transcript holds. Nobody else writes to it until the transaction ends."""
    lock(db, f"transcript {name}")
    rows = db.execute(f"SELECT ref, result_ref FROM {_RECORDS} WHERE name = %s", (name,), binary=True).fetchall()
    return {ref_at(number) for row in rows for number in row if number is not None}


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
    passages: list[tuple[int, int, str]] = []
    with db.cursor().copy("COPY better_compact.records FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(_COLUMNS.split())
        for position, entry in enumerate(entries, start):
            number, call = None, Call()
            if entry.kind not in (LISTING, _ATTACHMENT) and entry.is_searchable:
                number, call, searchable = (id << RECORD_BITS) + searchable, entry.call(), searchable + 1
                numbered = enumerate(terms_of(entry, call), number << PASSAGE_BITS)
                passages += [(id, passage, tsvector_of(terms)) for passage, terms in numbered]
            copy.write_row((id, position, number, *_fields(entry, call)))
    with db.cursor().copy("COPY better_compact.passages FROM STDIN") as copy:
        for row in passages:
            copy.write_row(row)
    db.execute(
        "UPDATE better_compact.transcripts"
        " SET records = %s, searchable = %s, passages = passages + %s, changed = clock_timestamp() WHERE id = %s",
        (start + len(entries), searchable, len(passages), id),
    )


def _fields(entry: Entry, call: Call) -> tuple[Any, ...]:
    refs = number_of(entry.ref), number_of(entry.result_ref) if entry.result_ref else None
    named = to_bytes(call.tool), to_bytes("\n".join(call.files))
    return entry.kind, *refs, entry.result_start, entry.turn, entry.time, *named, entry.data
