"""What the store holds for a session's file: which session it is, and what a fork of it inherits."""

import os
from contextlib import suppress
from pathlib import Path

from better_compact.core.history import History, Kind
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError
from better_compact.files.reading import SessionFile, read_session, reading_errors
from better_compact.formats import Message
from better_compact.formats.conversation import Conversation
from better_compact.store import EVERYWHERE, SessionRecord, Store, key_of
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import reach, refs_in_file, refs_shown_in
from better_compact.store.transcript import spans

_CONTENT = {Kind.PROMPT, Kind.SPEECH, Kind.REASONING, Kind.CALL, Kind.RESULT}


def adopt_file(store: Store, path: Path, session: str | None = None) -> None:
    """Bring into a session's scope what its refs lead to and what its host summarized.

    That serves a fork, and a file that comes back after its archive has gone.
    """
    file = read_session(path)
    # A session in a host's database has no file whose end `gc` could go by.
    source = str(file.path) if path.is_file() else ""
    id = session or file.session
    held = Session(store, id, file.format, project=file.project, source=source)
    with reading_errors(path):
        held.conversation.update(file.messages, owned=True)
    StoredPlans(store, id, held.conversation, file.project, source).adopt(held.conversation.history)
    if held.conversation.history.notice or any(item.kind is Kind.RECORD for item in held.conversation.history.items):
        with reading_errors(path):
            histories, lists = file.archivable()
            for messages in histories:
                held.archive(Conversation(held.conversation.format, messages))
        if lists:
            store.archive.add(key_of(id), (), lists)


def history_in(file: SessionFile, messages: list[Message] | None = None) -> History:
    with reading_errors(file.path):
        return Conversation(file.format, file.messages if messages is None else messages).history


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
            history = history_in(read_session(file))
            known.update(reach(store, refs_shown_in(history), EVERYWHERE), (item.ref for item in history.items))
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
