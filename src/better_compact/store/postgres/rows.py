"""The rows that every request reads and writes. Round trips are most of what a replay costs, so it makes only two."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from better_compact.errors import StoreError
from better_compact.store.postgres.database import Database

UNFLUSHED = "FROM set_config('synchronous_commit', 'off', true)"
"""For what is written on every request. Other workers see it at once, and a crash may lose the last moment of it."""
UNUSED = "changed < now() - interval '30 days'"
_SWEEP_SECONDS = 3_600

_READS = {
    "sessions": "SELECT data FROM better_compact.sessions WHERE key = %(key)s",
    "last_requests": "SELECT data FROM better_compact.last_requests WHERE key = %(key)s",
    "balances": "SELECT data FROM better_compact.balances WHERE key = %(key)s",
    "stamp": "SELECT int4send(records) || timestamptz_send(changed)"
    " FROM better_compact.transcripts WHERE name = %(key)s",
}
_READ_ALL = "SELECT " + ", ".join(f"({query})" for query in _READS.values())
_WRITE_ALL = f"""
    WITH balance AS (
        INSERT INTO better_compact.balances SELECT %(key)s, %(balances)s {UNFLUSHED}
        WHERE %(balances)s::bytea IS NOT NULL ON CONFLICT (key) DO UPDATE SET data = excluded.data
    )
    INSERT INTO better_compact.last_requests SELECT %(key)s, %(last_requests)s {UNFLUSHED}
    WHERE %(last_requests)s::bytea IS NOT NULL ON CONFLICT (key) DO UPDATE SET data = excluded.data, changed = now()"""


class Batcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._batch = _Batch()
        self._swept = time.monotonic()

    @contextmanager
    def batched(self, key: str, on_failure: Callable[[StoreError], object]) -> Iterator[None]:
        batch = self._batch
        batch.key, batch.read, batch.unwritten = key, {}, {}
        try:
            yield
        finally:
            batch.key = None
            try:
                self._write(key, batch.unwritten)
            except StoreError as error:
                on_failure(error)

    def read(self, what: str, key: str) -> bytes | None:
        batch = self._batch
        if batch.key != key:
            return next((data for (data,) in self._database.rows(_READS[what], {"key": key})), None)
        # All other writes are made in transactions, so what was read holds until this thread's next.
        if not batch.read or batch.transactions != self._database.thread.transactions:
            batch.read = dict(zip(_READS, self._database.rows(_READ_ALL, {"key": key})[0], strict=True))
            batch.transactions = self._database.thread.transactions
        return batch.unwritten.get(what, batch.read[what])

    def write(self, what: str, key: str, data: bytes) -> None:
        if self._batch.key == key:
            self._batch.unwritten[what] = data
        else:
            self._write(key, {what: data})

    def _write(self, key: str, rows: dict[str, bytes]) -> None:
        if rows:
            self._database.run(_WRITE_ALL, {"key": key, "balances": None, "last_requests": None, **rows})
        if time.monotonic() > self._swept + _SWEEP_SECONDS:
            self._swept = time.monotonic()
            # Those of sessions that were cut go with their archives.
            self._database.run(
                f"DELETE FROM better_compact.last_requests AS last WHERE {UNUSED}"
                " AND NOT EXISTS (SELECT FROM better_compact.sessions WHERE key = last.key)"
            )


class _Batch(threading.local):
    key: str | None = None
    read: dict[str, bytes | None]
    unwritten: dict[str, bytes]
    transactions = 0
