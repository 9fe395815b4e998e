"""The tables, as numbered migrations. One that has been released is never edited: a change is a new one at the end.

All that a user or a model wrote is `bytea`, since `text` takes neither a NUL nor half an emoji. A `key` is
`key_of(session)`, and a `data` column holds the bytes of the same versioned codec as the folder's file.
"""

import zlib

from psycopg import Connection

from better_compact.errors import StoreError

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
    # The terms are now Snowball's stems. Each transcript is indexed again when it is first searched.
    """
    TRUNCATE better_compact.passages;
    ALTER TABLE better_compact.transcripts ADD COLUMN is_indexed boolean NOT NULL DEFAULT false;
    ALTER TABLE better_compact.transcripts ALTER COLUMN is_indexed SET DEFAULT true;
    CREATE INDEX ON better_compact.transcripts (name) WHERE NOT is_indexed;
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
