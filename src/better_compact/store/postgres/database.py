"""Connections to the server: made on use, shared between threads, and given up on when it does not answer."""

import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.abc import RV, PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from better_compact.errors import InvalidInput, StoreError
from better_compact.store.postgres.schema import is_current, migrate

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
            return self._ready_connection()
        except (psycopg.Error, UnicodeError) as error:
            # A request uses the store several times, and must not wait out a timeout for each.
            if (waited := time.monotonic() - started) > 1:
                self._resting_until, self._failure = started + 3 * waited, self._explain(error)
            raise StoreError(self._explain(error)) from error

    def _ready_connection(self) -> _Connection:
        """A pooler accepts a connection while its server is away, so only the first query proves one."""
        # A pooler runs each transaction on any of its connections, so no statement is prepared for a later one.
        db = _Connection.connect(autocommit=True, prepare_threshold=None, **self._parameters)  # type: ignore[arg-type]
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
