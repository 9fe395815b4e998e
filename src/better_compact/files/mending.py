"""Finds the dead refs in session files, and puts back what can be."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from better_compact.core.history import Kind
from better_compact.core.refs import ref_of
from better_compact.core.text import to_bytes
from better_compact.errors import BetterCompactError
from better_compact.files.holdings import history_in
from better_compact.files.reading import SessionFile, read_session, reading_errors
from better_compact.files.restoring import uncompacted
from better_compact.files.writing import one_at_a_time
from better_compact.store import SessionRecord
from better_compact.store.backups import Backups
from better_compact.store.descent import RECEIPT_OPENING
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import refs_in_file, refs_shown_in, register
from better_compact.store.soundness import Census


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
    refs = refs_shown_in(history_in(file)) | _receipts(store, record)
    if not (dead := census.dead(refs)):
        return None
    original = None
    with suppress(BetterCompactError), reading_errors(file.path):
        original = (lines := uncompacted(store, file)) and file.with_lines(lines)
    with suppress(BetterCompactError), one_at_a_time(store.home):
        transcript, whole = register(store, record).transcript, original or file
        with reading_errors(file.path):
            histories = [history_in(whole, whole.recorded()), history_in(whole)]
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
