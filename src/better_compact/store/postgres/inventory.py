"""What the server holds for each session, and whether it is sound."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from better_compact.store import codecs, key_of
from better_compact.store.inventory import Holding, Inventory, spellings_of
from better_compact.store.lineage import refs_of
from better_compact.store.postgres import PostgresStore
from better_compact.store.postgres.search_index import ENTRY, entry_of
from better_compact.store.soundness import Fault, plan_fault

_TRANSCRIPTS = """
    SELECT name, extract(epoch FROM changed)::float8,
        (SELECT coalesce(sum(octet_length(content)), 0) FROM better_compact.records WHERE transcript = id)
    FROM better_compact.transcripts"""
_LAST_REQUESTS = "SELECT key, extract(epoch FROM changed)::float8 FROM better_compact.last_requests"
_RECORDS = "better_compact.records JOIN better_compact.transcripts ON transcript = id"
_TEXTS = (
    f"SELECT name, content FROM {_RECORDS}",
    "SELECT transcript, data FROM better_compact.summaries",
    "SELECT key, data FROM better_compact.sessions",
)
_KEYED_TABLES = ("bookmarks", "cuts", "balances", "last_requests", "sessions")


class PostgresInventory(Inventory):
    def __init__(self, store: PostgresStore) -> None:
        self._store, self._database = store, store.database
        self.place = store.database.address

    def holdings(self) -> list[Holding]:
        holdings = {
            name: Holding(name, size=int(size), last_used=changed, has_archive=True)
            for name, changed, size in self._each_row(_TRANSCRIPTS)
        }
        for record in self._store.sessions.all():
            holdings.setdefault(key_of(record.id), Holding(key_of(record.id))).records.append(record)
        for key, changed in self._each_row(_LAST_REQUESTS):
            if holding := holdings.get(key):
                holding.has_last_request, holding.last_used = True, max(holding.last_used, changed)
        return sorted(holdings.values(), key=lambda holding: -holding.last_used)

    def names_holding(self, text: str) -> set[str]:
        """The text is looked for here and not on the server, whose log could otherwise keep it."""
        spellings = spellings_of(text)
        return {name for name, data in self._texts() if any(spelling in data for spelling in spellings)}

    def erase_remains(self, name: str) -> None:
        self._store.archive.erase(name)
        self._store.summaries.erase(name)
        for table in _KEYED_TABLES:
            self._database.run(f"DELETE FROM better_compact.{table} WHERE key = %s", (name,))

    def forget_last_requests(self, unused_since: float) -> None:
        self._database.run(
            "DELETE FROM better_compact.last_requests AS last WHERE changed <= to_timestamp(%s)"
            " AND NOT EXISTS (SELECT FROM better_compact.sessions WHERE key = last.key)",
            (unused_since,),
        )

    def faults(self) -> Iterator[Fault]:
        damaged = {name for name, *row in self._each_row(f"SELECT name, {ENTRY} FROM {_RECORDS}") if not entry_of(row)}
        for name in sorted(damaged):
            remedy = "Restore the database from a backup, or erase that session with `better-compact gc --erase`."
            yield Fault(f"The archive {name} has damaged records", remedy)
        for key, data in self._each_row("SELECT key, data FROM better_compact.sessions"):
            try:
                codecs.decode_record(data)
            except ValueError:
                remedy = f"Upgrade, or erase it: better-compact gc --erase {key}, with the same --store."
                yield Fault(f"The record {key} is damaged, or from a later release", remedy)
        for record in self._store.sessions.all():
            if record.active and self._store.sessions.last_request(record.id):
                plan = self._store.sessions.plan(record.active)
                if plan is None:
                    yield plan_fault(record, "cannot be read")
                elif not self._store.archive.holds_all(record.transcript, refs_of(plan)):
                    yield plan_fault(record, "has dead refs")

    def _texts(self) -> Iterator[tuple[str, bytes]]:
        for query in _TEXTS:
            yield from self._each_row(query)
        for key, data in self._each_row("SELECT key, data FROM better_compact.plans"):
            with suppress(zlib.error):
                yield key, zlib.decompress(data)

    def _each_row(self, query: str) -> Iterator[Any]:
        """A few rows at a time, so that neither memory nor one statement's time grows with the store."""
        with self._database.transaction() as db, db.cursor("inventory", binary=True) as cursor:
            yield from cursor.execute(query.encode())
