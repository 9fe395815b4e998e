"""The server: its tables, the connections to it, and the rows that every request needs."""

import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import Connection
from psycopg.abc import RV, PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from better_compact.errors import InvalidInput, StoreError

# The tables, as numbered migrations. One that has been released is never edited: a change is a new one at the end.
#
# All that a user or a model wrote is `bytea`, since `text` takes neither a NUL nor half an emoji. A `key` is
# `key_of(session)`, and a `data` column holds the bytes of the same versioned codec as the folder's file.

MIGRATIONS = (
    """
    CREATE TABLE better_compact.transcripts (
        id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name text NOT NULL UNIQUE,
        records integer NOT NULL DEFAULT 0,
        searchable integer NOT NULL DEFAULT 0,
        passages integer NOT NULL DEFAULT 0,
        changed timestamptz NOT NULL DEFAULT clock_timestamp()
    );
    CREATE TABLE better_compact.records (
        transcript integer REFERENCES better_compact.transcripts ON DELETE CASCADE,
        position integer,
        number bigint UNIQUE, -- What a search knows it by. NULL if it is not searched.
        kind text NOT NULL,
        ref bigint NOT NULL,
        result_ref bigint,
        result_start integer NOT NULL,
        turn integer,
        time double precision,
        tool bytea NOT NULL,
        files bytea NOT NULL,
        content bytea NOT NULL,
        PRIMARY KEY (transcript, position),
        UNIQUE (ref, transcript)
    );
    CREATE INDEX ON better_compact.records (result_ref, transcript);
    CREATE TABLE better_compact.passages (
        transcript integer REFERENCES better_compact.transcripts ON DELETE CASCADE,
        id bigint,
        terms tsvector NOT NULL,
        PRIMARY KEY (transcript, id)
    );
    CREATE INDEX ON better_compact.passages USING gin (terms);

    CREATE TABLE better_compact.sessions (
        key text PRIMARY KEY,
        trunk text NOT NULL,
        links text[] NOT NULL, -- Its own key, and those of the transcripts that it has copied from or written to.
        data bytea NOT NULL
    );
    CREATE INDEX ON better_compact.sessions (trunk);
    CREATE INDEX ON better_compact.sessions USING gin (links);
    CREATE TABLE better_compact.plans (
        name text PRIMARY KEY,
        key text NOT NULL REFERENCES better_compact.sessions ON DELETE CASCADE,
        digest text NOT NULL,
        data bytea NOT NULL
    );
    CREATE INDEX ON better_compact.plans (key);
    CREATE INDEX ON better_compact.plans (digest);
    CREATE TABLE better_compact.last_requests (
        key text PRIMARY KEY,
        data bytea NOT NULL,
        changed timestamptz NOT NULL DEFAULT now()
    );

    CREATE TABLE better_compact.summaries (hash text PRIMARY KEY, transcript text NOT NULL, data bytea NOT NULL);
    CREATE INDEX ON better_compact.summaries (transcript);
    CREATE TABLE better_compact.bookmarks (
        stem text PRIMARY KEY,
        key text NOT NULL,
        session bytea NOT NULL,
        changed timestamptz NOT NULL DEFAULT now()
    );
    CREATE INDEX ON better_compact.bookmarks (key);
    CREATE TABLE better_compact.cuts (
        key text,
        id bigint GENERATED ALWAYS AS IDENTITY,
        data bytea NOT NULL,
        PRIMARY KEY (key, id)
    );
    CREATE TABLE better_compact.balances (key text PRIMARY KEY, data bytea NOT NULL);
    """,
)

_OUR_LOCKS = 0x6263_6D70
"""The first of an advisory lock's two keys, which keeps ours apart from those of the database's other users."""


def lock(db: Connection, name: str) -> None:
    """Until the transaction ends. The server ends that of a worker that freezes with the lock in hand."""
    db.execute(
        "SELECT set_config('idle_in_transaction_session_timeout', '50s', true), pg_advisory_xact_lock(%s, %s)",
        (_OUR_LOCKS, zlib.crc32(name.encode()) >> 1),
    )


def is_current(db: Connection, where: str) -> bool:
    """It needs no right to change the schema. Raises StoreError for that of a later release."""
    return _version(db, where) == len(MIGRATIONS)


def migrate(db: Connection, where: str) -> None:
    """All or nothing. Any number of workers may call it at once."""
    with db.transaction():
        lock(db, "schema")
        # IF NOT EXISTS would need the right to create one even where an administrator has done so.
        if not db.execute("SELECT FROM pg_namespace WHERE nspname = 'better_compact'").rowcount:
            db.execute("CREATE SCHEMA better_compact")
        db.execute(
            "CREATE TABLE IF NOT EXISTS better_compact.migrations"
            " (version integer PRIMARY KEY, applied timestamptz NOT NULL DEFAULT now())"
        )
        done = _version(db, where)
        for version, statements in enumerate(MIGRATIONS[done:], done + 1):
            db.execute(statements.encode())
            db.execute("INSERT INTO better_compact.migrations VALUES (%s)", (version,))


def _version(db: Connection, where: str) -> int:
    if not db.execute(
        "SELECT FROM pg_tables WHERE (schemaname, tablename) = ('better_compact', 'migrations')"
    ).rowcount:
        return 0
    version: int = db.execute("SELECT coalesce(max(version), 0) FROM better_compact.migrations").fetchall()[0][0]
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store at {where} was set up by a later release: its schema is version {version}, and this release "
            f"knows up to {len(MIGRATIONS)}. Nothing was changed. Upgrade better-compact here."
        )
    return version


# Connections to the server: made on use, shared between threads, and never a reason to hang or to show a password.
#
# psycopg's pool connects in the background and backs off, so it would hide why a connection failed, and go on failing
# requests after the server is back.

MOST_CONNECTIONS = 8
ANSWER_SECONDS = 10.0
"""For a statement by itself, which reads or writes a row or two."""
TRANSACTION_SECONDS = 60.0
"""For each statement of a transaction."""
_MIGRATION_SECONDS = 600.0
_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "60", "fallback_application_name": "better-compact"}

Values = Sequence[object] | Mapping[str, object]


class _Connection(psycopg.Connection):
    patience = ANSWER_SECONDS

    def wait(self, gen: PQGen[RV], interval: float = 0.1, timeout: float | None = None) -> RV:
        """A server that is frozen, or cut off, enforces no `statement_timeout`."""
        started = time.monotonic()
        try:
            return super().wait(gen, interval, timeout or self.patience)
        except psycopg.OperationalError:
            if time.monotonic() - started < self.patience:
                raise
            self.close()
            raise psycopg.OperationalError(f"no answer in {self.patience:g} seconds") from None

    def is_alive(self) -> bool:
        """With no round trip. A server that has gone has left a last message, and then the end of the stream."""
        try:
            self.pgconn.consume_input()
            self.pgconn.consume_input()
        except psycopg.OperationalError:
            self.close()
        return not self.closed


class _Thread(threading.local):
    transactions = 0
    """How many it has begun."""


class Database:
    def __init__(self, url: str) -> None:
        given = _parameters_of(url)
        self._parameters = _DEFAULTS | given | {"client_encoding": "utf8"}
        if "PGCONNECT_TIMEOUT" in os.environ and "connect_timeout" not in given:
            del self._parameters["connect_timeout"]
        host, port, name = (given.get(key, "") for key in ("host", "port", "dbname"))
        self.address = f"postgresql://{host}{port and f':{port}'}/{name}"
        """Fit to be shown: it has no user, password or options."""
        self.thread = _Thread()
        self._start_afresh()

    def rows(self, query: str, values: Values = ()) -> list[Any]:
        with self._connection(ANSWER_SECONDS) as db:
            return db.execute(query.encode(), values, binary=True).fetchall()

    def run(self, statement: str, values: Values = ()) -> None:
        with self._connection(ANSWER_SECONDS) as db:
            db.execute(statement.encode(), values)

    @contextmanager
    def transaction(self) -> Iterator[psycopg.Connection]:
        self.thread.transactions += 1
        with self._connection(TRANSACTION_SECONDS) as db, db.transaction():
            yield db

    def close(self) -> None:
        """The next use connects again."""
        _close_all(self._idle, self._pid)

    def _start_afresh(self) -> None:
        self._idle: list[_Connection] = []
        self._places = threading.Semaphore(MOST_CONNECTIONS)
        self._resting_until, self._failure = 0.0, ""
        self._pid = os.getpid()
        weakref.finalize(self, _close_all, self._idle, self._pid)

    @contextmanager
    def _connection(self, patience: float) -> Iterator[_Connection]:
        # A forked worker must not speak on its parent's sockets.
        if self._pid != os.getpid():
            self._start_afresh()
        with self._places:
            db = None
            try:
                db = self._idle_one() or self._connect()
                db.patience = patience
                yield db
            except psycopg.Error as error:
                if db and db.closed:
                    self.close()
                raise StoreError(self._explain(error)) from error
            finally:
                if db and db.pgconn.transaction_status == TransactionStatus.IDLE:
                    self._idle.append(db)
                elif db:
                    db.close()

    def _idle_one(self) -> _Connection | None:
        try:
            while not (db := self._idle.pop()).is_alive():
                pass
        except IndexError:
            return None
        return db

    def _connect(self) -> _Connection:
        if (started := time.monotonic()) < self._resting_until:
            raise StoreError(self._failure)
        try:
            db = _Connection.connect(autocommit=True, **self._parameters)  # type: ignore[arg-type]
        except (psycopg.Error, UnicodeError) as error:
            # A request uses the store several times, and must not wait out a timeout for each.
            if (waited := time.monotonic() - started) > 1:
                self._resting_until, self._failure = started + 3 * waited, self._explain(error)
            raise StoreError(self._explain(error)) from error
        try:
            # Whatever the server's default. What is read after a lock must be what its last holder wrote.
            db.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            if not is_current(db, self.address):
                db.patience = _MIGRATION_SECONDS
                migrate(db, self.address)
        except BaseException:
            db.close()
            raise
        return db

    def _explain(self, error: Exception) -> str:
        """Only the first line: the details can quote a row."""
        cause = str(error).partition("\n")[0].removeprefix("connection failed: ").rstrip(". ")
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            remedy = "Its user needs to own the schema better_compact, or to be allowed to create it."
        else:
            remedy = "Check the server, and the store's URL."
        return f"Cannot use the store at {self.address} ({' '.join(cause.split())}). {remedy}"


def _close_all(idle: list[_Connection], owner: int) -> None:
    try:
        while owner == os.getpid():
            idle.pop().close()
    except IndexError:
        pass


def _parameters_of(url: str) -> dict[str, str]:
    try:
        given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        # libpq's message quotes the URL, so it is not even the context of ours.
        given = None
    # After a bare @ or / in a password, the rest of it is taken for the host, the port or the database.
    if given is not None and "\0" not in url:
        ports = given.get("port", "").replace(",", "")
        if "@" not in given.get("host", "") + given.get("dbname", "") and (not ports or ports.isdigit()):
            return given
    raise InvalidInput(
        "The store's URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with only libpq's "
        "options after a ?. In a password, percent-encode @ / % & and spaces, as %40 %2F %25 %26 and %20."
    )


# The rows that every request reads and writes. Round trips are most of what a replay costs, so it makes only two.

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
