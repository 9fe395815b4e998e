"""Reads the database that both versions of OpenCode use, each with tables of its own. It is never written."""

import base64
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from better_compact.errors import InvalidInput
from better_compact.formats import Message, without
from better_compact.store.projects import is_same_folder

_LISTINGS = {
    "session": """SELECT id, directory, title, time_updated, parent_id, title LIKE '%(fork #%', revert FROM session
                  WHERE EXISTS (SELECT 1 FROM message WHERE session_id = session.id)""",
    "session_v2": """SELECT id, directory, title, max(time_updated, coalesce(time_idle, 0)), parent_id,
                     fork_session_id IS NOT NULL, revert FROM session_v2
                     WHERE EXISTS (SELECT 1 FROM session_message WHERE session_id = session_v2.id)""",
}
_BLOB = "media:"


class SessionRow(NamedTuple):
    table: str
    id: str
    directory: str
    title: str | None
    updated: int
    """Milliseconds."""
    parent: str | None
    is_fork: bool
    revert: str | None


def all_sessions(database: Path) -> list[SessionRow]:
    """Oldest first, subagents included."""
    with _opened(database) as connection:
        return _rows(connection)


def sessions_in(database: Path, project: Path) -> list[Path]:
    """Newest first, without subagents, as `DATABASE/SESSION-ID`. Empty where the database is absent or unreadable."""
    with suppress(InvalidInput):
        rows = reversed(all_sessions(database))
        return [database / row.id for row in rows if not row.parent and is_same_folder(row.directory, project)]
    return []


def table_of(path: Path) -> str | None:
    """The table that has the session at `DATABASE/SESSION-ID`, if any. That of version 1 is called "session"."""
    with _opened(path.parent) as connection:
        return next((row.table for row in _rows(connection, path.name)), None)


def has_session(path: Path) -> bool:
    """Even one with no message yet."""
    with _opened(path.parent) as connection:
        tables = (table for table in _LISTINGS if _has_table(connection, table))
        return any(
            connection.execute(f"SELECT 1 FROM {table} WHERE id = ?", [path.name]).fetchone() for table in tables
        )


def last_written(path: Path) -> float:
    with _opened(path.parent) as connection:
        return max((row.updated / 1000 for row in _rows(connection, path.name)), default=0.0)


def exported(path: Path) -> dict[str, Any]:
    """The session at `DATABASE/SESSION-ID`, as OpenCode would export it."""
    with _opened(path.parent) as connection:
        # OpenCode may be writing, so all is read in one transaction.
        connection.execute("BEGIN")
        row = next(iter(_rows(connection, path.name)), None)
        if row is None:
            raise InvalidInput(f"{path.parent} holds no session {path.name}.")
        read = _messages_of_version_1 if row.table == "session" else _messages_of_version_2
        messages = read(connection, row.id)
    info = {"id": row.id, "directory": row.directory, "title": row.title, "revert": json.loads(row.revert or "null")}
    return {"info": info, "messages": messages}


def _rows(connection: sqlite3.Connection, id: str | None = None) -> list[SessionRow]:
    """Version 2 copies the sessions of version 1. Of the two, the one that went on counts."""
    condition, values = (" AND id = ?", [id]) if id else ("", [])
    rows = [
        SessionRow(table, *fields)
        for table, query in _LISTINGS.items()
        if _has_table(connection, table)
        for fields in connection.execute(query + condition, values)
    ]
    latest = {row.id: row for row in sorted(rows, key=lambda row: row.updated)}
    return sorted(latest.values(), key=lambda row: row.updated)


def _messages_of_version_1(connection: sqlite3.Connection, session: str) -> list[Message]:
    rows = connection.execute("SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id", [session])
    messages: dict[str, Message] = {id: {"info": json.loads(data) | {"id": id}, "parts": []} for id, data in rows}
    for id, data in connection.execute("SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id", [session]):
        messages[id]["parts"].append(json.loads(data))
    return list(messages.values())


def _messages_of_version_2(connection: sqlite3.Connection, session: str) -> list[Message]:
    def with_blob(fields: dict[str, Any]) -> dict[str, Any]:
        uri = fields.get("uri")
        if not ("mime" in fields and isinstance(uri, str) and uri.startswith(_BLOB)):
            return fields
        blob = connection.execute("SELECT data FROM blob WHERE hash = ?", [uri.removeprefix(_BLOB)]).fetchone()
        data = base64.b64encode(blob[0] if blob else b"").decode()
        is_in_prompt = "source" in fields
        inline = {"data": data} if is_in_prompt else {"uri": f"data:{fields['mime']};base64,{data}"}
        return without(fields, ["uri"]) | inline

    decode = json.JSONDecoder(object_hook=with_blob).decode
    rows = connection.execute("SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY seq", [session])
    messages = {id: {**decode(data), "id": id, "type": kind} for id, kind, data in rows.fetchall()}
    contents: dict[str, list[Any]] = {}
    if _has_table(connection, "session_part"):
        query = "SELECT message_id, data FROM session_part WHERE session_id = ? ORDER BY message_id, ordinal"
        for id, data in connection.execute(query, [session]).fetchall():
            contents.setdefault(id, []).append(decode(data))
    return [message | {"content": contents[id]} if id in contents else message for id, message in messages.items()]


def _has_table(connection: sqlite3.Connection, name: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", [name]).fetchone())


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidInput(f"Cannot read OpenCode's database {database}: {error}.") from error
