"""Compacts a closed file and restores it, without losing a byte."""

import os
import stat
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from better_compact.core.history import NOTICE_OPENING, NOTICE_TOPIC, Kind
from better_compact.core.policy import PRESETS, HostState, Options, Preset
from better_compact.engine.session import Outcome, Session
from better_compact.engine.status import Report
from better_compact.errors import BetterCompactError, InvalidInput, SessionInUse
from better_compact.files.reading import Earlier, LinesFile, SessionFile, nesting_errors, read_session, reading_errors
from better_compact.formats import Conversation, Format, Message, Patches, apply_patches
from better_compact.store.backups import Backup, Backups, State, state_of
from better_compact.store.disk import locked, remove_leftovers, replace_file
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import refs_shown_in

if TYPE_CHECKING:
    from better_compact.summaries.summarizer import Summarizer

# Puts new lines in a session file's place, without losing a byte that another program wrote.


def one_at_a_time(home: Path) -> AbstractContextManager[None]:
    """Held by whatever rewrites a session's file, or removes what one may need."""
    return locked(home / "files.lock")


def write_back(file: SessionFile, lines: list[bytes]) -> None:
    """Raises SessionInUse, and changes nothing, unless the file is still closed and as it was read."""
    with _write_errors(file.path):
        if file.appends:
            _append(file, lines)
        else:
            _replace(file, lines)


def write_copy(path: Path, lines: list[bytes]) -> None:
    path = Path(os.path.realpath(path))
    with _write_errors(path):
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        replace_file(path, lines, mode=stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600)


def _replace(file: SessionFile, lines: list[bytes]) -> None:
    remove_leftovers(file.path)
    with file.path.open("rb", buffering=1 << 20) as old:
        status = os.fstat(old.fileno())

        def last_check(temporary: Path) -> None:
            with temporary.open("rb", buffering=1 << 20) as new:
                if not _holds(new, lines):
                    raise OSError("the new file did not read back as it was written")
            if os.name == "posix" and temporary.stat().st_uid != status.st_uid:
                os.chown(temporary, status.st_uid, status.st_gid)
            _ensure_unchanged(file, old)
            if os.name != "posix":
                old.close()

        replace_file(file.path, lines, mode=stat.S_IMODE(status.st_mode), check=last_check)
        # Hosts take no lock, so one may have appended to the old file between the check and the rename.
        if not old.closed and (late := old.read()):
            with file.path.open("ab") as new:
                new.write(late if lines[-1].endswith(b"\n") else b"\n" + late)
                new.flush()
                os.fsync(new.fileno())


def _append(file: SessionFile, lines: list[bytes]) -> None:
    size = sum(map(len, file.source.lines))
    start = max(len(file.source.lines) - 1, 0)
    more = b"".join(lines[start:])[sum(map(len, file.source.lines[start:])) :]
    with file.path.open("rb", buffering=1 << 20) as old, file.path.open("ab", buffering=0) as out:
        _ensure_unchanged(file, old)
        try:
            while more:
                more = more[out.write(more) :]
            os.fsync(out.fileno())
        except BaseException:
            out.truncate(size)
            raise


def _ensure_unchanged(file: SessionFile, opened: BinaryIO) -> None:
    file.ensure_closed()
    if not (_holds(opened, file.source.lines) and os.path.samestat(os.fstat(opened.fileno()), file.path.stat())):
        raise SessionInUse(
            f"Another program wrote to {file.path} meanwhile. Nothing was changed. Quit that program and retry."
        )


def _holds(opened: BinaryIO, lines: list[bytes]) -> bool:
    return all(opened.read(len(line)) == line for line in lines) and not opened.read(1)


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BetterCompactError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was lost. "
            "Check the folder, its permissions and the free space, and retry."
        ) from error


# Undoes every compaction of a file, and keeps every turn that came after.


def restore_file(store: FolderStore, path: Path) -> bool:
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


# Joins a file's backup with what the host has added to the file since.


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


# Compacts a closed file: plan, archive, verify, back up, and only then write.

KEEP_TOKENS = 25_000
USUAL_WINDOW = 200_000

_STANDING = (Kind.SYSTEM, Kind.REMINDER, Kind.BLANK)


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    preset: Preset = PRESETS["light"]
    window: int | None = None
    """Default: that of the session's model, else `USUAL_WINDOW`."""
    max_tokens: int | None = None
    target_tokens: int | None = None
    keep_tokens: int | None = None
    aggressive: bool = False
    from_backup: bool = False
    dry_run: bool = False
    instructions: str = ""
    summarizer: "Summarizer | None" = None
    relevance_threshold: float | None = None

    @property
    def may_fold(self) -> bool:
        return self.aggressive or self.target_tokens is not None

    def for_session(self, window: int) -> Options:
        usual_tail = min(KEEP_TOKENS, window // 8) if self.target_tokens is None else None
        return Options(
            preset=self.preset,
            max_tokens=self.max_tokens,
            may_fold=self.may_fold,
            keep_tokens=usual_tail if self.keep_tokens is None else self.keep_tokens,
            target_tokens=self.target_tokens,
            instructions=self.instructions,
            relevance_threshold=self.relevance_threshold,
        )


class Compaction(NamedTuple):
    file: SessionFile
    """As it was read."""
    report: Report
    written: Path | None = None
    backup: Path | None = None


def compact_file(store: FolderStore, path: Path, options: FileOptions, output: Path | None = None) -> Compaction:
    """With `output`, that file is always written and `path` never is. A dry run writes nothing at all."""
    if output and output.exists() and path.exists() and output.samefile(path):
        raise InvalidInput(f"The output is the input, {path}. Name another file, or leave it out to compact in place.")
    in_place = not (options.dry_run or output)
    with ExitStack() as locks:
        if in_place:
            locks.enter_context(one_at_a_time(store.home))
        file = read_session(path)
        if in_place:
            locks.enter_context(file.held())
            file.ensure_closed()
        with reading_errors(path):
            start = _from_backup(store, file) if options.from_backup else file
        with nesting_errors(path):
            outcome = _plan(store, start, options, output)
            new = start
            if outcome.plan and not options.dry_run:
                new = start.with_lines(start.compacted(outcome, aggressive=options.aggressive))
                verify(start, outcome.patches, new)
        if options.dry_run or (in_place and new is file):
            return Compaction(file, outcome.report)
        if output:
            write_copy(output, new.source.lines)
            return Compaction(file, outcome.report, output)
        backup, warnings = (None, ()) if file.appends else _back_up(Backups(store.home), file, new)
        write_back(file, new.source.lines)
        return Compaction(file, _warning(outcome.report, *warnings), path, backup)


def _from_backup(store: FolderStore, file: SessionFile) -> SessionFile:
    lines = to_restore(store, file)
    return file if lines is None else file.with_lines(lines)


def _plan(store: FolderStore, file: SessionFile, options: FileOptions, output: Path | None) -> Outcome:
    holder = str(output.resolve() if output else file.path)
    with reading_errors(file.path):
        file.check_fields()
        window = options.window or file.window or USUAL_WINDOW
        session = Session(
            store,
            file.session,
            file.format,
            options=options.for_session(window),
            # A session from another machine belongs, for `search`, to the folder in which it was compacted.
            project=file.project if file.project and os.path.isdir(file.project) else None,  # noqa: PTH112
            source=holder,
            summarizer=options.summarizer,
        )
        session.update(file.messages, owned=True)
        calibration, was_known = file.calibration(session.conversation), store.sessions.get(file.session)
        host = HostState(
            window=window, model=file.model, overhead=file.overhead, calibration=calibration, way_back=file.way_back
        )
    outcome = session.rewrite(host, dry_run=options.dry_run)
    if not options.dry_run and (outcome.plan or (was_known and output)):
        session.note_file(holder)
        Backups(store.home).keep_notes(file.session, store.archive.transcript_path(session.record.transcript))
    if isinstance(file, LinesFile) and (odd := file.source.unreadable):
        which = f"Line {odd[0]}" if len(odd) == 1 else f"Line {odd[0]} and {len(odd) - 1} more"
        outcome = replace(
            outcome, report=_warning(outcome.report, f"{which} could not be read as JSON, and will stay.")
        )
    if outcome.report.tokens_after > (limit := options.target_tokens or window):
        why = session.planning(host).does_not_fit(outcome.plan, limit)
        return replace(outcome, report=_warning(outcome.report, str(why)))
    return outcome


def _warning(report: Report, *warnings: str) -> Report:
    return replace(report, warnings=report.warnings + warnings)


def _back_up(backups: Backups, file: SessionFile, new: SessionFile) -> tuple[Path, tuple[str, ...]]:
    before, warnings = state_now(file), tuple[str, ...]()
    try:
        original = original_of(backups, file, before)
    except Diverged:
        kept = backups.set_aside(backups.path_of(file.session, file.path))
        original, warnings = None, (f"The file was edited after its last compaction. Its older backup is now {kept}.",)
    backup = Backup(original or file.source.lines, [state_now(new), before])
    return backups.put(file.session, file.path, backup), warnings


# Reads a new file as its host would, before it takes the old one's place.


def verify(old: SessionFile, patches: Patches, new: SessionFile) -> None:
    """The new file must show the planned conversation, in order. Where our own records stand is up to its type."""
    if not _show_the_same(old.format, apply_patches(old.messages, patches), new.messages):
        raise BetterCompactError(
            f"The compacted form of {old.path} did not read back as planned. Nothing was changed. Please report this."
        )


def _show_the_same(format: Format, planned: Sequence[Message], found: Sequence[Message]) -> bool:
    """Most messages are equal as they stand, and only the others are read."""
    wanted, seen = deque(planned), deque(found)
    wanted_parts, seen_parts = list[object](), list[object]()
    while wanted or seen:
        if wanted_parts == seen_parts:
            wanted_parts, seen_parts = [], []
        if not (wanted_parts or seen_parts) and wanted and seen and wanted[0] == seen[0]:
            wanted.popleft()
            seen.popleft()
        elif seen and (len(seen_parts) <= len(wanted_parts) or not wanted):
            seen_parts += _shown(format, seen.popleft())
        else:
            wanted_parts += _shown(format, wanted.popleft())
    return wanted_parts == seen_parts


def _shown(format: Format, message: Message) -> list[object]:
    parts = (part for part in format.parts(message) if part.kind not in _STANDING)
    return [(part.text, part.attachments, part.call_id, part.arguments) for part in parts]
