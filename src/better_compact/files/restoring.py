"""Undoes every compaction of a file, and keeps every turn that came after."""

from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.base import SessionFile
from better_compact.files.originals import original_of, state_now
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.writing import one_at_a_time, write_back
from better_compact.history.parts import NOTICE_TOPIC, Kind
from better_compact.store import Store
from better_compact.store.backups import Backups


def restore_file(store: Store, path: Path) -> bool:
    """False if there was no compaction to undo."""
    with one_at_a_time(store.home):
        file = read_session(path)
        with file.held():
            file.ensure_closed()
            with reading_errors(path):
                lines = to_restore(store, file)
            if lines is not None:
                write_back(file, lines)
            Backups(store.home).path_of(file.session, file.path).unlink(missing_ok=True)
            return lines is not None


def to_restore(store: Store, file: SessionFile) -> list[bytes] | None:
    """As `uncompacted`, for a person who asked: a compaction that cannot be undone is an error."""
    lines = uncompacted(store, file)
    parts = (part for message in file.messages for part in file.format.parts(message))
    if lines is None and any(part.kind is Kind.REMINDER and part.name == NOTICE_TOPIC for part in parts):
        raise InvalidInput(
            f"{file.path} was compacted, but {store.home} holds no backup of it. Nothing was changed. "
            "If it is a fork or a copy, restore the session that it came from. Else check BETTER_COMPACT_HOME."
        )
    return lines


def uncompacted(store: Store, file: SessionFile) -> list[bytes] | None:
    """The lines of the restored file. None if they are those that it has."""
    lines = None if file.appends else original_of(Backups(store.home), file, state_now(file))
    lines = (file.with_lines(lines) if lines else file).restored() or lines
    return None if lines == file.source.lines else lines


def registered_file(store: Store, session: str) -> Path | None:
    """The file of a session that we have compacted, by its id or the start of it."""
    exact = store.sessions.get(session)
    records = [exact] if exact else [record for record in store.sessions.all() if record.id.startswith(session)]
    paths = [Path(record.source) for record in records if record.source and Path(record.source).is_file()]
    if len(paths) > 1:
        raise InvalidInput(f"{len(paths)} sessions have an id that starts with {session!r}. Give more of it.")
    return paths[0] if paths else None
