"""Finds a ref's bytes. It holds nothing that the transcripts do not, so a damaged index is simply rebuilt."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from better_compact.core.refs import number_of, ref_numbered
from better_compact.store.disk import create_private
from better_compact.store.transcript import LISTING, MOMENT, Span

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS files (id INTEGER PRIMARY KEY, name TEXT UNIQUE, stamp TEXT)",
    "CREATE TABLE IF NOT EXISTS refs (ref INTEGER, file INTEGER, start INTEGER, size INTEGER, is_list INTEGER,"
    " PRIMARY KEY (ref, file)) WITHOUT ROWID",
)


class Index:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def locate(self, ref: str) -> list[tuple[str, int, int]]:
        """The file, start and size of each copy."""
        query = "SELECT name, start, size FROM refs JOIN files ON file = id WHERE ref = ?"
        return self._db.execute(query, (number_of(ref),)).fetchall()

    def holders(self, ref: str, as_a_list: bool) -> list[str]:
        query = "SELECT name FROM refs JOIN files ON file = id WHERE ref = ? AND is_list >= ?"
        return [name for (name,) in self._db.execute(query, (number_of(ref), as_a_list))]

    def holds(self, name: str, ref: str) -> bool:
        query = "SELECT 1 FROM refs JOIN files ON file = id WHERE ref = ? AND name = ?"
        return self._db.execute(query, (number_of(ref), name)).fetchone() is not None

    def listing(self, name: str, ref: str) -> tuple[int, int] | None:
        """The start and size of the record, if it is a list."""
        query = "SELECT start, size FROM refs JOIN files ON file = id WHERE ref = ? AND name = ? AND is_list"
        row = self._db.execute(query, (number_of(ref), name)).fetchone()
        return (row[0], row[1]) if row else None

    def everything(self) -> Iterator[tuple[str, str]]:
        """Each ref, with a file that holds it."""
        rows = self._db.execute("SELECT ref, name FROM refs JOIN files ON file = id")
        return ((ref_numbered(number), name) for number, name in rows)

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM files")]

    def stamp(self, name: str) -> str:
        """The state in which the file was indexed. Empty if it never was."""
        row = self._db.execute("SELECT stamp FROM files WHERE name = ?", (name,)).fetchone()
        return row[0] if row else ""

    def add(self, name: str, spans: Iterable[Span], *, offset: int, stamp: str) -> None:
        upsert = "INSERT INTO files (name, stamp) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET stamp = excluded.stamp"
        self._db.execute(upsert, (name, stamp))
        (file,) = self._db.execute("SELECT id FROM files WHERE name = ?", (name,)).fetchone()
        rows = (
            (number_of(ref), file, offset + start, span.stop - start, span.kind == LISTING)
            for span in spans
            for ref, start in ((span.ref, span.start), (span.result_ref, span.result_start))
            if ref and span.kind != MOMENT
        )
        self._db.executemany("INSERT OR REPLACE INTO refs VALUES (?, ?, ?, ?, ?)", rows)

    def forget(self, name: str) -> None:
        self._db.execute("DELETE FROM refs WHERE file IN (SELECT id FROM files WHERE name = ?)", (name,))
        self._db.execute("DELETE FROM files WHERE name = ?", (name,))


def read_index(path: Path, read: Callable[[Index], T]) -> T | None:
    """None where the index is missing or damaged."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=_LOCK_WAIT_SECONDS)) as connection:
            return read(Index(connection))
    except sqlite3.DatabaseError:
        return None


def update_index(path: Path, update: Callable[[Index], T]) -> T:
    """Run `update` in a transaction. That is also the lock under which transcripts are appended to."""
    try:
        try:
            return _transact(path, update)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            path.unlink(missing_ok=True)
            return _transact(path, update)
    except sqlite3.DatabaseError as error:
        raise OSError(str(error)) from error


def _transact(path: Path, update: Callable[[Index], T]) -> T:
    create_private(path)
    with closing(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA page_size = 1024")
        connection.execute("BEGIN IMMEDIATE")
        for statement in _SCHEMA:
            connection.execute(statement)
        result = update(Index(connection))
        connection.execute("COMMIT")
        return result
