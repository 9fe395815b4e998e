"""Compacts a closed file: plan, archive, verify, back up, and only then write."""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from better_compact.core.history import Kind
from better_compact.core.host_state import HostState
from better_compact.core.options import PRESETS, Options, Preset
from better_compact.core.policy import Reason
from better_compact.engine.outcome import Outcome, Rewrite
from better_compact.engine.report import Report
from better_compact.engine.session import SUMMARY_WAIT, Session
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.reading import LinesFile, SessionFile, nesting_errors, read_session, reading_errors
from better_compact.files.restoring import (
    Diverged,
    original_of,
    state_now,
    to_restore,
)
from better_compact.files.writing import one_at_a_time, write_back, write_copy
from better_compact.formats import Format, Message, Patches, apply_patches
from better_compact.store.backups import Backup, Backups
from better_compact.store.folder import FolderStore

if TYPE_CHECKING:
    from better_compact.summaries.summarizer import Summarizer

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
    keep: tuple[str, ...] = ()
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
            keep=self.keep,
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
            options=replace(options.for_session(window), folds_large_calls=file.folds_large_calls),
            # A session from another machine belongs, for `search`, to the folder in which it was compacted.
            project=file.project if file.project and os.path.isdir(file.project) else None,  # noqa: PTH112
            workspace=file.project,
            source=holder,
            summarizer=options.summarizer,
        )
        session.conversation.update(file.messages, owned=True)
        calibration = file.calibration(session.conversation)
        host = HostState(
            window=window,
            model=file.model,
            overhead=file.overhead,
            calibration=calibration,
            recall_hint=file.recall_hint,
        )
    rewrite = Rewrite(dry_run=options.dry_run, file=holder)
    outcome = session.prepare(host, Reason.MANUAL, rewrite=rewrite, wait=SUMMARY_WAIT)
    # A copy that needed no cut still holds the refs of the earlier ones.
    is_new_holder = output and store.sessions.get(file.session)
    if not options.dry_run and (outcome.plan or is_new_holder):
        record = store.sessions.update(session.status(host).record, lambda record: record.held_by(holder))
        Backups(store.home).keep_notes(file.session, store.archive.transcript_path(record.transcript))
    if isinstance(file, LinesFile) and (odd := file.source.unreadable):
        which = f"Line {odd[0]}" if len(odd) == 1 else f"Line {odd[0]} and {len(odd) - 1} more"
        outcome = replace(
            outcome, report=_warning(outcome.report, f"{which} could not be read as JSON, and will stay.")
        )
    if outcome.error:
        return replace(outcome, report=_warning(outcome.report, str(outcome.error)))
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
