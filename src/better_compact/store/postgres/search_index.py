"""What `store.search` needs of the server: a `tsvector` for each passage, under a GIN index.

The terms are ours and not those of a text search configuration, which would neither split identifiers nor find
Chinese. So both stores rank alike, whatever the server's locale.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from psycopg import Connection

from better_compact.core.refs import ref_numbered, ref_of
from better_compact.core.text import from_bytes, to_bytes
from better_compact.store import Query
from better_compact.store.entries import Call, Entry, last_component
from better_compact.store.passages import PASSAGE_BITS
from better_compact.store.postgres.database import Database
from better_compact.store.postgres.schema import lock
from better_compact.store.search import Postings, terms_of

RECORD_BITS = 24
"""A record's number is its transcript's << RECORD_BITS, plus its own."""
ENTRY = "kind, ref, content, result_ref, result_start, turn, time"
Passage = tuple[int, int, str]
"""A row of the table of passages."""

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


def entry_of(row: Sequence[Any]) -> Entry | None:
    """From the columns of `ENTRY`. None if it is damaged."""
    kind, ref, content, result_ref, *rest = row
    entry = Entry(kind, ref_numbered(ref), content, "" if result_ref is None else ref_numbered(result_ref), *rest)
    return entry if ref_of(content) == entry.ref else None


def _tsvector_of(terms: Iterable[str]) -> str:
    return " ".join(map(_lexeme, islice(terms, _MOST_TERMS)))


def _lexeme(term: str) -> str:
    """Letters and digits alone, so that it is no syntax, and fits a database of any encoding."""
    return term if term.isascii() and term.isalnum() else f"U{to_bytes(term).hex()}"


class Selection:
    """The `search.Index` of the transcripts that one search covers, within one snapshot."""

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


def passages_of(transcript: int, number: int, entry: Entry, call: Call) -> list[Passage]:
    numbered = enumerate(terms_of(entry, call), number << PASSAGE_BITS)
    return [(transcript, passage, _tsvector_of(terms)) for passage, terms in numbered]


def write_passages(db: Connection, passages: Iterable[Passage]) -> None:
    with db.cursor().copy("COPY better_compact.passages FROM STDIN") as copy:
        for row in passages:
            copy.write_row(row)


def catch_up(database: Database, names: Collection[str] | None) -> None:
    """Index those of these transcripts whose passages a migration has dropped."""
    query = "SELECT name FROM better_compact.transcripts WHERE NOT is_indexed AND (%(all)s OR name = ANY(%(names)s))"
    for (name,) in database.rows(query, {"all": names is None, "names": list(names or ())}):
        with database.transaction() as db:
            lock(db, f"transcript {name}")
            _index_afresh(db, name)


def _index_afresh(db: Connection, name: str) -> None:
    claim = "UPDATE better_compact.transcripts SET is_indexed = true WHERE name = %s AND NOT is_indexed RETURNING id"
    for (id,) in db.execute(claim, (name,)).fetchall():
        query = f"SELECT number, {ENTRY} FROM better_compact.records WHERE transcript = %s AND number IS NOT NULL"
        passages = []
        for number, *row in db.execute(query, (id,), binary=True):
            if entry := entry_of(row):
                passages += passages_of(id, number, entry, entry.call())
        db.execute("DELETE FROM better_compact.passages WHERE transcript = %s", (id,))
        write_passages(db, passages)
