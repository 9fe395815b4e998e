"""What the store holds for a session's file: whose it is, what it has lost, and how to put that back."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from better_compact.core.history import History, Kind
from better_compact.core.text import ref_of, to_bytes
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError
from better_compact.files.reading import SessionFile, read_session, reading_errors
from better_compact.files.rewriting import one_at_a_time, uncompacted
from better_compact.formats import Conversation, Message
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.backups import Backups
from better_compact.store.codecs import spans
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import RECEIPT_OPENING, reach, refs_in_file, refs_shown_in, register
from better_compact.store.upkeep import Census

_CONTENT = {Kind.PROMPT, Kind.SPEECH, Kind.REASONING, Kind.CALL, Kind.RESULT}


def adopt_file(store: Store, path: Path, session: str | None = None) -> None:
    """Bring into a session's scope what came before a fork: what its refs lead to, and what its host summarized."""
    file = read_session(path)
    # A session in a host's database has no file whose end `gc` could go by.
    source = str(file.path) if path.is_file() else ""
    held = Session(store, session or file.session, file.format, project=file.project, source=source)
    with reading_errors(path):
        held.update(file.messages, owned=True)
        recorded = Conversation(held.conversation.format, file.recorded())
    held.adopt()
    if any(item.kind is Kind.RECORD for item in held.conversation.history.items):
        held.archive_all(recorded)


def _history(file: SessionFile, messages: list[Message] | None = None) -> History:
    with reading_errors(file.path):
        return Conversation(file.format, file.messages if messages is None else messages).history


# Whose a file is. A list of messages has no id but its path, so each new name starts a new session.


def sessions_of_file(store: FolderStore, path: Path) -> list[str]:
    path = Path(os.path.realpath(path))
    records = [record for record in store.sessions.all() if str(path) in (record.id, *record.files)]
    own = [record for record in records if str(path) in (record.id, record.source)]
    if ids := [record.id for record in own or records]:
        return ids
    with suppress(BetterCompactError):
        session = read_session(path).session
        if store.sessions.with_branches(session):
            return [session]
    return []


def former_names(store: FolderStore, sessions: list[str], path: Path | None) -> list[str]:
    """Lists of messages that are gone, and whose archives hold nothing but what these sessions or this file do."""
    gone = [record.id for record in store.sessions.all() if record.id not in sessions and _is_gone_list(record)]
    if not gone:
        return []
    records = filter(None, map(store.sessions.get, sessions))
    known = {ref for session in sessions for pair in _contents(store, session) for ref in pair}
    for file in {*([path] if path else []), *(Path(file) for record in records for file in record.files)}:
        with suppress(BetterCompactError):
            history = _history(read_session(file))
            known.update(reach(store, refs_shown_in(history)), (item.ref for item in history.items))
    return [id for id in gone if (held := _contents(store, id)) and all(not known.isdisjoint(each) for each in held)]


def is_archive_of(store: Store, session: str, path: Path) -> bool:
    return store.archive.holds_all(key_of(session), refs_in_file(path))


def sources_of(store: Store, path: Path) -> list[str]:
    """The sessions that hold all of a file's refs."""
    holders = list(store.archive.holders_of(refs_in_file(path)).values())
    names = set.intersection(*holders) if holders else set()
    return [record.id for record in store.sessions.all() if record.transcript in names]


def _is_gone_list(record: SessionRecord) -> bool:
    is_list = bool(record.source) and Path(record.id).is_absolute()
    return is_list and not any(map(os.path.lexists, (record.id, *record.files)))


def _contents(store: FolderStore, session: str) -> list[set[str]]:
    """The refs of each record that is the session's own content, and not a note or a stub of ours."""
    path = store.archive.transcript_path(key_of(session))
    data = path.read_bytes() if path.exists() else b""
    plain = (span for span in spans(data) if span.kind in _CONTENT and data.find(b"bc:", span.start, span.stop) < 0)
    return [{span.ref, span.result_ref} - {""} for span in plain]


# Dead refs, and what can be put back.


class Loss(NamedTuple):
    session: str
    file: Path
    dead: int
    left: int
    """How many are still dead after mending."""
    can_restore: bool


def mend_files(store: FolderStore, census: Census) -> Iterator[Loss]:
    """Only adds to transcripts, and only where a ref is dead. `census` is kept up to date."""
    for record in list(store.sessions.all()):
        for path in map(Path, record.files):
            # A file that is gone, or is no longer a session, needs nothing of us.
            with suppress(BetterCompactError):
                refs = refs_in_file(path)
                if (
                    refs
                    and census.dead(refs | _receipts(store, record))
                    and (loss := _mend(store, census, record, read_session(path)))
                ):
                    yield loss


def _receipts(store: FolderStore, record: SessionRecord) -> set[str]:
    """Without them, our records in a list of messages would pass for typed text."""
    notes = Backups(store.home).notes(record.id)
    return {ref_of(to_bytes(note)) for note in notes if note.startswith(RECEIPT_OPENING)}


def _mend(store: FolderStore, census: Census, record: SessionRecord, file: SessionFile) -> Loss | None:
    refs = refs_shown_in(_history(file)) | _receipts(store, record)
    if not (dead := census.dead(refs)):
        return None
    original = None
    with suppress(BetterCompactError), reading_errors(file.path):
        original = (lines := uncompacted(store, file)) and file.with_lines(lines)
    with suppress(BetterCompactError), one_at_a_time(store.home):
        transcript, whole = register(store, record).transcript, original or file
        with reading_errors(file.path):
            histories = [_history(whole, whole.recorded()), _history(whole)]
        for path in store.archive.files_of(transcript):
            # So that the index reads it afresh: damage on the disk changes no date.
            with suppress(OSError):
                os.utime(path)
        for history in histories:
            store.archive.add(transcript, (item for item in history.items if item.kind is not Kind.SYSTEM))
        store.archive.add(transcript, (), Backups(store.home).notes(record.id))
        for path in store.archive.files_of(transcript):
            census.read(path)
    left = census.dead(refs)
    return Loss(record.id, file.path, len(dead | left), len(left), bool(original))
