"""The words of the transcripts, in SQLite's FTS5. It keeps no text, and is rebuilt from the transcripts if lost.

It is a file apart from the index of refs, so that indexing words never holds the lock that archiving needs.
"""

import json
import sqlite3
import zlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from better_compact.core.history import Kind
from better_compact.core.refs import number_of, ref_numbered, ref_of
from better_compact.core.terms import STEMMER_VERSION
from better_compact.core.text import from_bytes, to_bytes
from better_compact.store import Hits, Query
from better_compact.store.disk import create_private
from better_compact.store.entries import NARRATION, Call, Entry, last_component
from better_compact.store.passages import PASSAGE_BITS
from better_compact.store.search import Postings, find, terms_of
from better_compact.store.transcript import LISTING, MOMENT, Moment, Span, decode_moment, spans

_LOCK_WAIT_SECONDS = 60
_RECORD_BITS = 24
"""A transcript's records, and so its passages, have one range of numbers. A search of it looks at no other's."""
_FEW = 8
"""Up to this many transcripts are also scanned for the exact string, which may start or end within a word."""
_SCANNED = 24
"""Among more, this many of the newest are, for a single word that the index does not know."""
_MANY = 100
_MOST_LISTED = 500
"""Among more than `_MANY` transcripts, only about this many passages are considered."""
_MOST_READ, _ENOUGH_EXACT = 300, 50
"""And only this many records are read for the exact string, or until this many have it."""

_TABLES = {
    "transcripts": "TABLE IF NOT EXISTS transcripts (id INTEGER PRIMARY KEY, name TEXT UNIQUE, stamp TEXT,"
    " size INTEGER, checksum INTEGER, records INTEGER, passages INTEGER, turn INTEGER, time INTEGER)",
    "records": "TABLE IF NOT EXISTS records (id INTEGER PRIMARY KEY, ref INTEGER, start INTEGER, size INTEGER,"
    " result_ref INTEGER, result_start INTEGER, kind TEXT, turn INTEGER, time INTEGER, tool BLOB, files BLOB)",
    "words": "VIRTUAL TABLE IF NOT EXISTS words USING fts5 (terms, content='', detail=none, columnsize=0,"
    " tokenize='ascii')",
}


class WordIndex:
    def __init__(self, home: Path, transcripts: Path) -> None:
        # A word is deleted by its stem, so an index is of use only to the stemmer that made it.
        self._path, self._folder = home / f"words-2-{STEMMER_VERSION}.sqlite", transcripts

    def search(self, query: Query, stamps: Mapping[str, str], limit: int) -> Hits:
        """`stamps` has the file names of the transcripts to search, each with its present state."""

        def run(db: sqlite3.Connection) -> Hits:
            self._catch_up(db, stamps)
            db.execute("BEGIN")
            return find(_Selection(db, self._folder, stamps), query, limit)

        # An index that cannot be written, as on a full disk, is made for this search alone.
        for _ in range(2 if stamps else 0):
            with suppress(sqlite3.DatabaseError, PermissionError), self._opened(_LOCK_WAIT_SECONDS) as db:
                return run(db)
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            return run(_with_tables(db))

    def update(self, stamps: Mapping[str, str]) -> None:
        """If it can be done at once. The next search does what is left."""
        with suppress(sqlite3.DatabaseError, OSError), self._opened(0) as db:
            self._catch_up(db, stamps)

    def forget(self, removed: Mapping[str, bytes]) -> None:
        """Leave no trace of transcripts that are gone. `removed` has the file name of each, and what the file held."""
        self._remove_other_versions()
        try:
            if self._path.exists():
                with self._opened(_LOCK_WAIT_SECONDS) as db:
                    _scrub(db, removed)
        except sqlite3.DatabaseError as error:
            if self._path.exists():
                raise OSError(str(error)) from error

    def _remove_other_versions(self) -> None:
        for path in self._path.parent.glob("words-*.sqlite*"):
            if not path.name.startswith(self._path.name):
                path.unlink(missing_ok=True)

    @contextmanager
    def _opened(self, wait: float) -> Iterator[sqlite3.Connection]:
        if not self._path.exists():
            self._remove_other_versions()
        create_private(self._path)
        try:
            with closing(sqlite3.connect(self._path, timeout=wait, isolation_level=None)) as db:
                yield _with_tables(db)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                self._path.unlink(missing_ok=True)
            raise

    def _catch_up(self, db: sqlite3.Connection, stamps: Mapping[str, str]) -> None:
        query = "SELECT name, stamp FROM transcripts WHERE name IN (SELECT value FROM json_each(?))"
        # Once more if the index had to be emptied on the way.
        for _ in range(2):
            indexed, is_whole = dict(db.execute(query, (json.dumps(list(stamps)),))), True
            for name in [name for name, stamp in stamps.items() if indexed.get(name) != stamp]:
                # The file is read under the lock, so that nothing is indexed after it has been erased.
                db.execute("BEGIN IMMEDIATE")
                with suppress(FileNotFoundError):
                    if not _extend(db, self._folder / name, stamps[name]):
                        is_whole = False
                        _empty(db)
                db.execute("COMMIT")
            if is_whole:
                return


def _with_tables(db: sqlite3.Connection) -> sqlite3.Connection:
    db.execute("PRAGMA synchronous = OFF")
    db.execute("PRAGMA secure_delete = ON")
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'words'").fetchone():
        db.execute("PRAGMA page_size = 1024")
        db.execute("PRAGMA auto_vacuum = FULL")
        for definition in _TABLES.values():
            db.execute(f"CREATE {definition}")
    return db


def _empty(db: sqlite3.Connection) -> None:
    """FTS5 deletes a row only when it is told the row's words, so this is the way out where those are not known."""
    for name, definition in _TABLES.items():
        db.execute(f"DROP TABLE {name}")
        db.execute(f"CREATE {definition}")


def _scrub(db: sqlite3.Connection, removed: Mapping[str, bytes]) -> None:
    db.execute("BEGIN IMMEDIATE")
    query = "SELECT id, name, size, checksum FROM transcripts WHERE name IN (SELECT value FROM json_each(?))"
    rows = db.execute(query, (json.dumps(list(removed)),)).fetchall()
    for id, name, size, checksum in rows:
        indexed = removed[name][:size]
        if zlib.crc32(indexed) != checksum:
            _empty(db)
            break
        _delete(db, id, indexed)
    if rows:
        # FTS5 deletes a row by adding a note of its words. Merging all segments drops both the row and the note.
        db.execute("INSERT INTO words (words) VALUES ('optimize')")
    db.execute("COMMIT")
    if rows:
        # Rows that SQLite once moved between pages can linger in the unused part of a page.
        db.execute("VACUUM")


def _delete(db: sqlite3.Connection, id: int, data: bytes) -> None:
    within = _between(id, id, _RECORD_BITS)
    records = db.execute(f"SELECT id, start, size, result_start, kind FROM records WHERE {within}").fetchall()
    for record, start, size, result_start, kind in records:
        entry = Entry(kind, "", data[start : start + size], "", result_start, None, None)
        rows = _passages_of(record, entry, entry.call())
        db.executemany("INSERT INTO words (words, rowid, terms) VALUES ('delete', ?, ?)", rows)
    db.execute(f"DELETE FROM records WHERE {within}")
    db.execute("DELETE FROM transcripts WHERE id = ?", (id,))


def _passages_of(record: int, entry: Entry, call: Call) -> list[tuple[int, str]]:
    return list(enumerate(map(" ".join, terms_of(entry, call)), record << PASSAGE_BITS))


def _extend(db: sqlite3.Connection, path: Path, stamp: str) -> bool:
    """Index what has been appended. False if the file has changed in any other way."""
    query = "SELECT id, size, checksum, records, passages, turn, time FROM transcripts WHERE name = ?"
    with path.open("rb") as file:
        db.execute("INSERT OR IGNORE INTO transcripts VALUES (NULL, ?, '', 0, 0, 0, 0, NULL, NULL)", (path.name,))
        id, size, checksum, records, passages, turn, time = db.execute(query, (path.name,)).fetchone()
        found = 0
        for at in range(0, size, 1 << 20):
            found = zlib.crc32(file.read(min(1 << 20, size - at)), found)
        if found != checksum:
            return False
        data = file.read()
    moment, end = Moment(turn, time), 0
    for span, kind in _with_kinds(data):
        # What lies past the last whole record may still be being written.
        body, end = data[span.start : span.stop], span.stop
        if kind == MOMENT:
            moment = decode_moment(body)
        entry = Entry(kind, span.ref, body, span.result_ref, span.result_start - span.start, *moment)
        if kind in (MOMENT, LISTING) or not entry.is_searchable:
            continue
        record, call = (id << _RECORD_BITS) + records, entry.call()
        place = _number(entry.ref), size + span.start, len(body), _number(entry.result_ref), entry.result_start
        named = to_bytes(call.tool), to_bytes("\n".join(call.files))
        db.execute(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (record, *place, kind, *moment, *named)
        )
        rows = _passages_of(record, entry, call)
        db.executemany("INSERT INTO words (rowid, terms) VALUES (?, ?)", rows)
        records, passages = records + 1, passages + len(rows)
    state = stamp, size + end, zlib.crc32(memoryview(data)[:end], checksum), records, passages, *moment
    db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (id, path.name, *state))
    return True


def _with_kinds(data: bytes) -> list[tuple[Span, str]]:
    found, next_kind = [], ""
    for span in reversed(list(spans(data))):
        found.append((span, NARRATION if span.kind == Kind.SPEECH and next_kind == Kind.CALL else span.kind))
        next_kind = next_kind if span.kind == MOMENT else span.kind
    return found[::-1]


class _Selection:
    """The `search.Index` of the transcripts that one search covers."""

    def __init__(self, db: sqlite3.Connection, folder: Path, names: Collection[str]) -> None:
        self._db, self._folder = db, folder
        query = "SELECT id, name, passages FROM transcripts WHERE name IN (SELECT value FROM json_each(?)) ORDER BY id"
        rows = db.execute(query, (json.dumps(list(names)),)).fetchall()
        self._names: dict[int, str] = {id: name for id, name, _ in rows}
        self._size: int = sum(passages for _, _, passages in rows)

    def size(self) -> int:
        return self._size

    def postings(self, terms: Sequence[str], records: Collection[int] | None) -> Postings:
        if len(self._names) <= _MANY or records is not None:
            found = {term: self._passages(_all_of([term])) for term in terms}
            return Postings(found, {term: len(passages) for term, passages in found.items()})
        (where,) = self._ranges(_RECORD_BITS + PASSAGE_BITS)
        count = f"SELECT count(*) FROM words WHERE words MATCH ? AND {where}"
        counts = {term: self._db.execute(count, (_all_of([term]),)).fetchone()[0] for term in terms}
        listed: dict[str, set[int]] = {term: set() for term in terms}
        for wanted, oldest in self._promising(counts):
            for term in filter(counts.__getitem__, terms):
                listed[term].update(self._passages(f"{_all_of([term])} AND ({wanted})", f"AND rowid >= {oldest}"))
        return Postings(listed, counts)

    def _promising(self, counts: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        """A good match has a rare term, or several others together. Gives FTS5 queries, each with a first passage."""
        terms = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__)
        rare = sum(total <= _MOST_LISTED for total in accumulate(counts[term] for term in terms))
        if rare:
            yield " OR ".join(_all_of([term]) for term in terms[:rare]), 0
        together: list[str] = []
        newest: list[int] = []
        for term in terms[rare:]:
            if fewer := self._passages(_all_of([*together, term]), f"ORDER BY rowid DESC LIMIT {_MOST_LISTED}"):
                together, newest = [*together, term], fewer
            if len(newest) < _MOST_LISTED:
                break
        if together:
            yield _all_of(together), newest[-1]

    def calls(self, query: Query) -> Iterator[tuple[int, Call]]:
        sifted = "kind = 'call' AND (?1 = x'' OR instr(files, ?1))"
        for where in self._ranges(_RECORD_BITS):
            rows = f"SELECT id, tool, files FROM records WHERE {where} AND {sifted}"
            for record, tool, files in self._db.execute(rows, (to_bytes(last_component(query.file)),)):
                yield record, Call(from_bytes(tool), "", tuple(filter(None, from_bytes(files).split("\n"))))

    def containing(self, text: str, likely: Sequence[int]) -> set[int]:
        needle = to_bytes(text).lower()
        if len(self._names) <= _FEW:
            found = {record for id in self._names for record in self._scan(id, needle)}
            # Only ASCII has been matched in either case.
            return found if text.isascii() else found | self._holding(text, likely)
        found = self._holding(text, likely)
        if not likely and " " not in text:
            found.update(record for id in list(self._names)[-_SCANNED:] for record in self._scan(id, needle))
        return found

    def refs(self, records: Collection[int]) -> dict[int, Hashable]:
        query = "SELECT records.id, ref FROM json_each(?) JOIN records ON records.id = value"
        return dict(self._db.execute(query, (json.dumps(list(records)),)))

    def entry(self, record: int) -> Entry | None:
        query = "SELECT ref, start, size, result_ref, result_start, kind, turn, time FROM records WHERE id = ?"
        ref, start, size, result_ref, result_start, kind, turn, time = self._db.execute(query, (record,)).fetchone()
        data = self._read(record >> _RECORD_BITS, start, size)
        entry = Entry(kind, _ref(ref), data, _ref(result_ref), result_start, turn, time)
        return entry if ref_of(data) == entry.ref else None

    def _holding(self, text: str, records: Sequence[int]) -> set[int]:
        query = "SELECT records.id, ref, start, size FROM json_each(?) JOIN records ON records.id = value"
        rows, lowered = self._db.execute(query, (json.dumps(records),)), text.lower()
        verdicts: dict[int, bool] = {}
        found = set()
        for record, ref, start, size in rows:
            if ref not in verdicts:
                data = self._read(record >> _RECORD_BITS, start, size)
                verdicts[ref] = lowered in data.decode("utf-8", "replace").lower()
            if verdicts[ref]:
                found.add(record)
            if len(self._names) > _MANY and (len(found) >= _ENOUGH_EXACT or len(verdicts) >= _MOST_READ):
                break
        return found

    def _scan(self, id: int, needle: bytes) -> Iterator[int]:
        data = self._read(id, 0, -1).lower()
        if (at := data.find(needle)) >= 0:
            query = f"SELECT id, start, start + size FROM records WHERE {_between(id, id, _RECORD_BITS)}"
            rows = self._db.execute(query)
            yield from (record for record, start, stop in rows if stop > at and data.find(needle, start, stop) >= 0)

    def _read(self, id: int, start: int, size: int) -> bytes:
        try:
            with open(f"{self._folder}/{self._names[id]}", "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(start)
                return file.read(size)
        except FileNotFoundError:
            return b""

    def _passages(self, wanted: str, more: str = "") -> list[int]:
        ranges = self._ranges(_RECORD_BITS + PASSAGE_BITS)
        queries = (f"SELECT rowid FROM words WHERE words MATCH ? AND {where} {more}" for where in ranges)
        return [passage for query in queries for (passage,) in self._db.execute(query, (wanted,))]

    def _ranges(self, bits: int) -> list[str]:
        """Conditions that between them admit the rows of these transcripts."""
        ids = list(self._names)
        if len(ids) <= _FEW:
            return [_between(id, id, bits) for id in ids]
        among = f" AND rowid >> {bits} IN ({', '.join(map(str, ids))})" if ids[-1] - ids[0] >= len(ids) else ""
        return [_between(ids[0], ids[-1], bits) + among]


def _between(first: int, last: int, bits: int) -> str:
    return f"rowid BETWEEN {first << bits} AND {(last + 1 << bits) - 1}"


def _all_of(terms: Sequence[str]) -> str:
    """A term has no punctuation, so none can end its quotes."""
    return " AND ".join(f'"{term}"' for term in terms)


def _number(ref: str) -> int | None:
    return number_of(ref) if ref else None


def _ref(number: int | None) -> str:
    return "" if number is None else ref_numbered(number)
