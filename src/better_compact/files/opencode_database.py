"""A session in OpenCode's own database, named by the path `DATABASE/SESSION-ID`. It is only ever read."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from better_compact.engine.one_shot import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.opencode import OpenCodeExport
from better_compact.files.source import Source


class StoredSession(OpenCodeExport):
    def ensure_closed(self) -> None:
        raise self._refusal()

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        raise self._refusal()

    def _refusal(self) -> InvalidInput:
        return InvalidInput(
            f"OpenCode's database is never changed. Use /better-compact in the session, "
            f"or compact what `opencode export {self.session}` prints."
        )


def sessions_in(database: Path, project: Path) -> list[Path]:
    """Newest first, without subagents. Empty where the database is absent or unreadable."""
    query = """SELECT id FROM session WHERE parent_id IS NULL AND directory IN (?, ?)
               AND EXISTS (SELECT 1 FROM message WHERE session_id = session.id) ORDER BY time_updated DESC"""
    with suppress(InvalidInput), _opened(database) as connection:
        return [database / id for (id,) in connection.execute(query, (str(project), str(project.resolve())))]
    return []


def last_written(path: Path) -> float:
    with _opened(path.parent) as connection:
        row = connection.execute("SELECT time_updated FROM session WHERE id = ?", (path.name,)).fetchone()
    return row[0] / 1000 if row else 0.0


def read_stored(path: Path) -> StoredSession:
    key = (path.name,)
    with _opened(path.parent) as connection:
        # One transaction, since OpenCode may be writing.
        connection.execute("BEGIN")
        session = connection.execute("SELECT directory, revert FROM session WHERE id = ?", key).fetchone()
        if session is None:
            raise InvalidInput(f"{path.parent} holds no session {path.name}.")
        rows = connection.execute("SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id", key)
        messages: dict[str, Any] = {id: {"info": json.loads(data) | {"id": id}, "parts": []} for id, data in rows}
        for id, data in connection.execute("SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id", key):
            messages[id]["parts"].append(json.loads(data))
    info = {"id": path.name, "directory": session[0], "revert": json.loads(session[1] or "null")}
    source = Source(path, [])
    source.document = {"info": info, "messages": list(messages.values())}
    return StoredSession(source)


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidInput(f"Cannot read OpenCode's database {database}: {error}.") from error
