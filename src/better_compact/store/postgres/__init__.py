"""The store on PostgreSQL, for workers that share no disk. It connects on first use."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from hashlib import blake2b
from typing import TypeVar

from better_compact.core.ledger import Balance, Cut
from better_compact.core.plan import Plan
from better_compact.core.text import from_bytes, to_bytes
from better_compact.errors import StoreError
from better_compact.store import (
    PLANS_KEPT,
    Bookmarks,
    LastRequest,
    Ledger,
    Records,
    SessionRecord,
    Store,
    Summaries,
    codecs,
    key_of,
    unless_anothers,
)
from better_compact.store.postgres.archive import PostgresArchive
from better_compact.store.postgres.database import Database
from better_compact.store.postgres.rows import UNFLUSHED, UNUSED, Batcher
from better_compact.store.postgres.schema import lock

T = TypeVar("T")


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self.database = database = Database(url)
        self._batcher = batcher = Batcher(database)
        self.archive = PostgresArchive(database, batcher)
        self.sessions = _Records(database, batcher)
        self.summaries = _Summaries(database)
        self.bookmarks = _Bookmarks(database)
        self.ledger = _Ledger(database, batcher)

    def batched(self, session: str, on_failure: Callable[[StoreError], object]) -> AbstractContextManager[None]:
        return self._batcher.batched(key_of(session), on_failure)

    def connect(self) -> None:
        self.database.run("SELECT")

    def close(self) -> None:
        self.database.close()


class _Records(Records):
    def __init__(self, database: Database, batcher: Batcher) -> None:
        self._database, self._batcher = database, batcher

    def get(self, session: str) -> SessionRecord | None:
        record = _value_of(self._batcher.read("sessions", key_of(session)), codecs.decode_record)
        return unless_anothers(record, session)

    def all(self) -> Iterator[SessionRecord]:
        with self._database.transaction() as db:
            rows = db.execute("SELECT data FROM better_compact.sessions ORDER BY key", binary=True).fetchall()
        return _decoded(rows, codecs.decode_record)

    def with_branches(self, session: str) -> list[SessionRecord]:
        query = "SELECT data FROM better_compact.sessions WHERE key = %(key)s OR trunk = %(key)s"
        records = _decoded(self._database.rows(query, {"key": key_of(session)}), codecs.decode_record)
        return sorted((record for record in records if session in (record.id, record.trunk)), key=lambda each: each.id)

    def with_relatives(self, sessions: Collection[str]) -> Iterator[SessionRecord]:
        query = """
            WITH RECURSIVE family (link) AS (
                SELECT unnest(%s::text[])
                UNION SELECT unnest(links) FROM family JOIN better_compact.sessions ON links @> ARRAY[link]
            )
            SELECT data FROM family JOIN better_compact.sessions ON key = link ORDER BY key"""
        with self._database.transaction() as db:
            rows = db.execute(query, (list(map(key_of, sessions)),), binary=True).fetchall()
        return _decoded(rows, codecs.decode_record)

    def update(
        self, first: SessionRecord, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None
    ) -> SessionRecord:
        key = key_of(first.id)
        with self._database.transaction() as db:
            lock(db, f"session {key}")
            rows = db.execute("SELECT data FROM better_compact.sessions WHERE key = %s", (key,)).fetchall()
            stored = unless_anothers(next(_decoded(rows, codecs.decode_record), None), first.id)
            record = change(stored or first)
            if plan:
                data = codecs.encode_plan(plan)
                name = f"{plan.digest}.{key}.{blake2b(data, digest_size=4).hexdigest()}"
                record = record._replace(plans=tuple(dict.fromkeys((name, *record.plans)))[:PLANS_KEPT], active=name)
            if record != stored:
                links = sorted({key, record.transcript, *record.parents, *record.shared})
                db.execute(
                    "INSERT INTO better_compact.sessions VALUES (%s, %s, %s, %s)"
                    " ON CONFLICT (key) DO UPDATE"
                    " SET trunk = excluded.trunk, links = excluded.links, data = excluded.data",
                    (key, key if record.trunk is None else key_of(record.trunk), links, codecs.encode_record(record)),
                )
            if plan:
                db.execute(
                    "INSERT INTO better_compact.plans VALUES (%s, %s, %s, %s)"
                    " ON CONFLICT (name) DO UPDATE SET data = excluded.data",
                    (name, key, plan.digest, zlib.compress(data, 1)),
                )
            # A fork finds plans by their rows, and must not find one that was taken back.
            if plan or (stored and stored.plans != record.plans):
                db.execute(
                    "DELETE FROM better_compact.plans WHERE key = %s AND name <> ALL(%s)", (key, [*record.plans])
                )
        return record

    def erase(self, session: str) -> None:
        key = key_of(session)
        with self._database.transaction() as db:
            lock(db, f"session {key}")
            db.execute("DELETE FROM better_compact.last_requests WHERE key = %s", (key,))
            db.execute("DELETE FROM better_compact.sessions WHERE key = %s", (key,))

    def plan(self, name: str) -> Plan | None:
        rows = self._database.rows("SELECT data FROM better_compact.plans WHERE name = %s", (name,))
        return next(_decoded(rows, _decode_plan), None)

    def plans_for(self, digests: Iterable[str]) -> Iterator[Plan]:
        query = "SELECT data FROM better_compact.plans WHERE digest = ANY(%s) ORDER BY name"
        return _decoded(self._database.rows(query, (list(digests),)), _decode_plan)

    def last_request(self, session: str) -> LastRequest | None:
        return _value_of(self._batcher.read("last_requests", key_of(session)), codecs.decode_last_request)

    def put_last_request(self, session: str, request: LastRequest) -> None:
        self._batcher.write("last_requests", key_of(session), codecs.encode_last_request(request))


class _Summaries(Summaries):
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> str | None:
        rows = self._database.rows("SELECT data FROM better_compact.summaries WHERE hash = %s", (key,))
        return next((summary.text or None for summary in _decoded(rows, codecs.decode_summary)), None)

    def put(self, key: str, text: str, transcript: str) -> None:
        self._database.run(
            "INSERT INTO better_compact.summaries VALUES (%s, %s, %s)"
            " ON CONFLICT (hash) DO UPDATE SET transcript = excluded.transcript, data = excluded.data",
            (key, transcript, codecs.encode_summary(codecs.StoredSummary(transcript, text))),
        )

    def erase(self, transcript: str) -> None:
        self._database.run("DELETE FROM better_compact.summaries WHERE transcript = %s", (transcript,))


class _Bookmarks(Bookmarks):
    """Only erasing raises. While the server is away, the proxy goes by the conversations that it has in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def session_at(self, stem: str) -> str | None:
        with suppress(StoreError):
            rows = self._database.rows("SELECT session FROM better_compact.bookmarks WHERE stem = %s", (stem,))
            return next(_decoded(rows, from_bytes), None)
        return None

    def move(self, session: str, old: str, new: str) -> bool:
        statement = f"""
            WITH left_behind AS (
                DELETE FROM better_compact.bookmarks
                WHERE stem = %(old)s AND stem <> %(new)s AND key = %(key)s RETURNING stem
            )
            INSERT INTO better_compact.bookmarks SELECT %(new)s, %(key)s, %(session)s {UNFLUSHED}
            WHERE %(old)s = '' OR EXISTS (TABLE left_behind)
            ON CONFLICT (stem) DO UPDATE SET key = excluded.key, session = excluded.session, changed = now()
            RETURNING stem"""
        if old == new:
            statement = "SELECT stem FROM better_compact.bookmarks WHERE stem = %(old)s AND key = %(key)s"
        values = {"old": old, "new": new, "key": key_of(session), "session": to_bytes(session)}
        with suppress(StoreError):
            return bool(self._database.rows(statement, values))
        return True

    def sessions_starting(self, opening: str) -> set[str]:
        query = "SELECT session FROM better_compact.bookmarks WHERE position(%s::bytea IN session) = 1"
        return set(_decoded(self._database.rows(query, (to_bytes(opening),)), from_bytes))

    def sweep(self) -> None:
        with suppress(StoreError):
            self._database.run(f"DELETE FROM better_compact.bookmarks WHERE {UNUSED}")

    def erase(self, session: str) -> None:
        self._database.run("DELETE FROM better_compact.bookmarks WHERE key = %s", (key_of(session),))


class _Ledger(Ledger):
    def __init__(self, database: Database, batcher: Batcher) -> None:
        self._database, self._batcher = database, batcher

    def cuts(self, session: str) -> list[Cut]:
        query = "SELECT data FROM better_compact.cuts WHERE key = %s ORDER BY id"
        return list(_decoded(self._database.rows(query, (key_of(session),)), codecs.decode_cut))

    def add(self, session: str, cut: Cut) -> None:
        statement = f"INSERT INTO better_compact.cuts (key, data) SELECT %s, %s {UNFLUSHED}"
        self._database.run(statement, (key_of(session), codecs.encode_cut(cut)))

    def balance(self, session: str) -> Balance | None:
        return _value_of(self._batcher.read("balances", key_of(session)), codecs.decode_balance)

    def put_balance(self, session: str, balance: Balance) -> None:
        self._batcher.write("balances", key_of(session), codecs.encode_balance(balance))

    def erase(self, session: str) -> None:
        self._database.run(
            "WITH cuts AS (DELETE FROM better_compact.cuts WHERE key = %(key)s)"
            " DELETE FROM better_compact.balances WHERE key = %(key)s",
            {"key": key_of(session)},
        )


def _decode_plan(data: bytes) -> Plan:
    return codecs.decode_plan(zlib.decompress(data))


def _value_of(data: bytes | None, decode: Callable[[bytes], T]) -> T | None:
    """None for what is damaged or of a later version."""
    try:
        return None if data is None else decode(data)
    except (ValueError, zlib.error):
        return None


def _decoded(rows: Iterable[tuple[bytes]], decode: Callable[[bytes], T]) -> Iterator[T]:
    return (value for (data,) in rows if (value := _value_of(data, decode)) is not None)
