"""OpenCode's sessions: as `opencode export` prints them, and in its own database."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from better_compact.core.policy import Calibration
from better_compact.engine.session import Outcome
from better_compact.errors import InvalidInput
from better_compact.files.reading import DocumentFile, Source
from better_compact.formats import Conversation, Message, apply_patches, without
from better_compact.hosts.opencode.format import (
    FORMAT,
    compaction_marker,
    in_context,
    is_note,
    replies_newest_first,
    tokens_before,
)


class OpenCodeExport(DocumentFile):
    format = FORMAT
    key = "messages"

    @classmethod
    def read_stored(cls, path: Path) -> "StoredSession | None":
        return _read_stored(path) if path.name.startswith("ses_") else None

    @classmethod
    def recognises(cls, source: Source) -> bool:
        # Lines of JSON can be large, and need not be joined to be told apart.
        if not source.is_document and sum(map(bool, source.entries)) != 1:
            return False
        document = source.document
        return type(document) is dict and type(document.get("info")) is dict and type(document.get("messages")) is list

    @cached_property
    def live(self) -> list[int]:
        # Those that are out of context too: a compaction orders its notes among all of them.
        for at, message in enumerate(self.stored):
            info, parts = message["info"], message["parts"]
            is_ordered = type(info["id"]) is str and type(info["time"]["created"]) in (int, float)
            if not (is_ordered and info["role"] and type(parts) is list and all(part["type"] for part in parts)):
                raise InvalidInput(f"Message {at} of {self.path} lacks an id, a time or parts. Nothing was changed.")
        return in_context(self.stored, self.source.document["info"].get("revert"))

    def recorded(self) -> list[Message]:
        return self.stored

    @property
    def session(self) -> str:
        return self._text("id") or super().session

    @property
    def project(self) -> str | None:
        return self._text("directory")

    @property
    def model(self) -> str | None:
        return next((reply.model.partition("/")[2] for reply in replies_newest_first(self.messages)), None)

    def calibration(self, conversation: Conversation) -> Calibration:
        """From the first and last replies that were given just the history that stands before them now."""
        messages = self.messages
        if any(map(is_note, messages)):
            return Calibration()
        start = messages[0]["info"]["time"]["created"] / 1000 if messages else 0
        replies = [each for each in replies_newest_first(messages) if each.input_tokens and each.started >= start]
        calibration = Calibration()
        for reply in replies[-1:] + replies[:1]:
            sent = tokens_before(conversation.history, reply)
            # Less than our estimate means that a plan was in force.
            calibration = calibration.observe(sent, reply.input_tokens) if reply.input_tokens >= sent else calibration
        return calibration

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        patches = {self.live[at]: new for at, new in outcome.patches.items()}
        messages = apply_patches(self.stored, patches)
        _give_notes_their_place(messages, known={message["info"]["id"] for message in self.stored})
        if self.live and compaction_marker(marker := self.stored[self.live[0]]) and min(self.live) < self.live[0]:
            at = next(at for at, message in enumerate(messages) if message is marker)
            # All before the tail is unchanged, so whatever now stands at its first index starts it.
            messages[at] = _with_tail(marker, messages[min(self.live)] if min(self.live) < at else None)
        if last := next(replies_newest_first(messages), None):
            messages[last.at] = _with_size(messages[last.at], outcome.report.tokens_after)
        return self.holding(messages)

    def _text(self, key: str) -> str | None:
        value = self.source.document["info"].get(key)
        return value if isinstance(value, str) else None


def _give_notes_their_place(messages: list[Message], known: set[str]) -> None:
    """OpenCode sorts by time and then by id, so each of our notes follows its neighbour in both."""
    for at, message in enumerate(messages):
        if message["info"]["id"] in known:
            continue
        near = messages[at - 1]["info"] if at else message["info"]
        after = messages[at + 1]["info"]["id"] if at + 1 < len(messages) else ""
        name = _id_between(near["id"], after) if at else near["id"]
        created = near["time"]["created"] if at else messages[1]["info"]["time"]["created"] - 1
        messages[at] = {
            "info": {**message["info"], "id": name, "time": {"created": created}},
            "parts": [{**part, "messageID": name} for part in message["parts"]],
        }


def _id_between(before: str, after: str) -> str:
    """`after` may be a note of an earlier compaction, whose id extends `before` too."""
    zeros = len(after) - len(before) if after.startswith(before) else 0
    return f"{before}{'0' * zeros}1"


def _with_tail(marker: Message, first: Message | None) -> Message:
    """If the id named here were gone, OpenCode would send all that its own compaction had dropped."""
    tail = {"tail_start_id": first["info"]["id"]} if first else {}
    parts = [without(p, ["tail_start_id"]) | tail if p["type"] == "compaction" else p for p in marker["parts"]]
    return {**marker, "parts": parts}


def _with_size(reply: Message, tokens: int) -> Message:
    """OpenCode decides to summarize by this one figure. Those that its cost reports add up stay."""
    return {**reply, "info": {**reply["info"], "tokens": {**reply["info"]["tokens"], "total": tokens}}}


# A session in OpenCode's own database, named by the path `DATABASE/SESSION-ID`. It is only ever read.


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
    with suppress(InvalidInput), opened(database) as connection:
        return [database / id for (id,) in connection.execute(query, (str(project), str(project.resolve())))]
    return []


def last_written(path: Path) -> float:
    with opened(path.parent) as connection:
        row = connection.execute("SELECT time_updated FROM session WHERE id = ?", (path.name,)).fetchone()
    return row[0] / 1000 if row else 0.0


def _read_stored(path: Path) -> StoredSession:
    key = (path.name,)
    with opened(path.parent) as connection:
        # One transaction, since OpenCode may be writing.
        connection.execute("BEGIN")
        session = connection.execute("SELECT directory, revert, title FROM session WHERE id = ?", key).fetchone()
        if session is None:
            raise InvalidInput(f"{path.parent} holds no session {path.name}.")
        rows = connection.execute("SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id", key)
        messages: dict[str, Any] = {id: {"info": json.loads(data) | {"id": id}, "parts": []} for id, data in rows}
        for id, data in connection.execute("SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id", key):
            messages[id]["parts"].append(json.loads(data))
    info = {"id": path.name, "directory": session[0], "title": session[2], "revert": json.loads(session[1] or "null")}
    source = Source(path, [])
    source.document = {"info": info, "messages": list(messages.values())}
    return StoredSession(source)


@contextmanager
def opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidInput(f"Cannot read OpenCode's database {database}: {error}.") from error


FILE_TYPE = OpenCodeExport
