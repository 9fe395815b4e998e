"""Undoes every compaction of a file, by joining its backup with what the host has added since."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from better_compact.core.history import Kind
from better_compact.core.markup import NOTICE_OPENING, NOTICE_TOPIC
from better_compact.errors import InvalidInput
from better_compact.files.reading import Earlier, SessionFile, read_session, reading_errors
from better_compact.files.writing import one_at_a_time, write_back
from better_compact.formats.conversation import Conversation
from better_compact.store.backups import Backup, Backups, State, state_of
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import refs_shown_in


def restore_file(store: FolderStore, path: Path, read: Callable[[Path], SessionFile] = read_session) -> bool:
    """False if there was no compaction to undo."""
    with one_at_a_time(store.home):
        file = read(path)
        with file.held():
            file.ensure_closed()
            with reading_errors(path):
                lines = to_restore(store, file)
            if lines is not None:
                write_back(file, lines)
            Backups(store.home).path_of(file.session, file.path).unlink(missing_ok=True)
            if lines is not None and _is_a_list(file) and (refs := _refs_left(file.with_lines(lines))):
                raise InvalidInput(
                    f"{file.path} is as it was before it was compacted under this name, but {refs:,} refs were in it "
                    "already, and no backup fits those. They still work with `better-compact recall`."
                )
            return lines is not None


def to_restore(store: FolderStore, file: SessionFile) -> list[bytes] | None:
    """As `uncompacted`, for a person who asked: a compaction that cannot be undone is an error."""
    lines = uncompacted(store, file)
    parts = (part for message in file.messages for part in file.format.parts(message))
    has_notice = (part.kind is Kind.REMINDER and part.name == NOTICE_TOPIC for part in parts)
    if lines is None and (any(has_notice) or (_is_a_list(file) and _refs_left(file))):
        raise InvalidInput(
            f"{file.path} was compacted, but {store.home} holds no backup that fits it. Nothing was changed. "
            "If it is a fork or a copy, restore the session that it came from. Else check BETTER_COMPACT_HOME."
        )
    return lines


def _is_a_list(file: SessionFile) -> bool:
    """It has no id but its path, and nowhere to mark our notes."""
    return file.session == str(file.path)


def _refs_left(file: SessionFile) -> int:
    return len(refs_shown_in(Conversation(file.format, file.messages).history))


def uncompacted(store: FolderStore, file: SessionFile) -> list[bytes] | None:
    """The lines of the restored file. None if they are those that it has."""
    lines = None if file.appends else original_of(Backups(store.home), file, state_now(file))
    lines = (file.with_lines(lines) if lines else file).restored() or lines
    return None if lines == file.source.lines else lines


def registered_file(store: FolderStore, session: str) -> Path | None:
    """The file of a session that we have compacted, by its id or the start of it."""
    exact = store.sessions.get(session)
    records = [exact] if exact else [record for record in store.sessions.all() if record.id.startswith(session)]
    paths = [Path(record.source) for record in records if record.source and Path(record.source).is_file()]
    if len(paths) > 1:
        raise InvalidInput(f"{len(paths)} sessions have an id that starts with {session!r}. Give more of it.")
    return paths[0] if paths else None


class Diverged(InvalidInput):
    """The file was changed in other ways than by adding to it."""


def state_now(file: SessionFile) -> State:
    return state_of(file.source.lines, file.units)


def original_of(backups: Backups, file: SessionFile, now: State) -> list[bytes] | None:
    """The file with every compaction undone and every later turn kept. None if it has no backup."""
    own = backups.path_of(file.session, file.path)
    for path in _candidates(backups, file, now):
        if backup := backups.load(path):
            if any(state.digest == now.digest for state in backup.states):
                return backup.original
            earlier = _compare(file, backup, now)
            if (path == own or earlier.is_intact) and (lines := file.unwound(earlier)) is not None:
                return lines
    if own.exists():
        raise Diverged(
            f"{file.path} was edited after its compaction, so its backup no longer fits it. Nothing was changed. "
            f"The original is in {own}, after the first line; `zstd -dc` prints it."
        )
    return None


def _candidates(backups: Backups, file: SessionFile, now: State) -> Iterator[Path]:
    own = backups.path_of(file.session, file.path)
    yield from [own] if own.exists() else backups.of_other_files(file.session, file.path)
    if _is_a_list(file) and any(NOTICE_OPENING.encode() in line for line in file.source.lines):
        yield from backups.of_other_sessions(file.session, now)


def _compare(file: SessionFile, backup: Backup, now: State) -> Earlier:
    for state in _states(file, backup):
        if now.units[: len(state.units)] == state.units:
            return Earlier(backup.original, list(range(len(state.units), len(now.units))), is_intact=True)
    added = min((_not_in(state, now) for state in backup.states), key=len)
    return Earlier(backup.original, added, is_intact=False)


def _states(file: SessionFile, backup: Backup) -> Iterator[State]:
    yield from sorted(backup.states, key=lambda state: -len(state.units))
    # A restore that was killed leaves the original in place, and its backup too.
    yield state_now(file.with_lines(backup.original))


def _not_in(state: State, now: State) -> list[int]:
    known, added = Counter(state.units), []
    for at, unit in enumerate(now.units):
        known[unit] -= 1
        if known[unit] < 0:
            added.append(at)
    return added
