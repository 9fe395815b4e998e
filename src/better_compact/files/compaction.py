"""Compacts a closed file: plan, archive, verify, back up, and only then write."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from better_compact.engine.one_shot import Outcome, compact_once
from better_compact.engine.own_notes import file_receipts, knowing_own_notes
from better_compact.engine.planning import Planning, new_record
from better_compact.engine.policy import Policy
from better_compact.engine.report import Report
from better_compact.errors import InvalidInput
from better_compact.files.base import SessionFile
from better_compact.files.lines import LinesFile
from better_compact.files.originals import Diverged, original_of, state_now
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.restoring import to_restore
from better_compact.files.verification import verify
from better_compact.files.writing import one_at_a_time, write_back, write_copy
from better_compact.formats.conversation import Conversation
from better_compact.ladder.presets import PRESETS, Preset
from better_compact.store import Store
from better_compact.store.backups import Backup, Backups

if TYPE_CHECKING:
    from better_compact.summaries.summarizer import Summarizer

KEEP_TOKENS = 25_000
USUAL_WINDOW = 200_000


@dataclass(frozen=True, kw_only=True)
class Terms:
    preset: Preset = PRESETS["light"]
    window: int | None = None
    """Default: that of the session's model, else `USUAL_WINDOW`."""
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

    def policy(self, file: SessionFile) -> Policy:
        window = self.window or file.window or USUAL_WINDOW
        usual_tail = min(KEEP_TOKENS, window // 8) if self.target_tokens is None else None
        return Policy(
            window=window,
            preset=self.preset,
            model=file.model,
            overhead=file.overhead,
            may_fold=self.may_fold,
            keep_tokens=usual_tail if self.keep_tokens is None else self.keep_tokens,
            target_tokens=self.target_tokens,
            instructions=self.instructions,
            way_back=file.way_back,
            relevance_threshold=self.relevance_threshold,
        )


class Compaction(NamedTuple):
    file: SessionFile
    """As it was read."""
    report: Report
    written: Path | None = None
    backup: Path | None = None


def compact_file(store: Store, path: Path, terms: Terms, output: Path | None = None) -> Compaction:
    """With `output`, that file is always written and `path` never is. A dry run writes nothing at all."""
    if output and output.exists() and path.exists() and output.samefile(path):
        raise InvalidInput(f"The output is the input, {path}. Name another file, or leave it out to compact in place.")
    in_place = not (terms.dry_run or output)
    with ExitStack() as locks:
        if in_place:
            locks.enter_context(one_at_a_time(store.home))
        file = read_session(path)
        if in_place:
            locks.enter_context(file.held())
            file.ensure_closed()
        with reading_errors(path):
            start = _from_backup(store, file) if terms.from_backup else file
            outcome = _plan(store, start, terms, output)
            new = start
            if outcome.plan and not terms.dry_run:
                new = start.with_lines(start.compacted(outcome, aggressive=terms.aggressive))
                verify(start, outcome.patches, new)
        if terms.dry_run or (in_place and new is file):
            return Compaction(file, outcome.report)
        if output:
            write_copy(output, new.source.lines)
            return Compaction(file, outcome.report, output)
        backup, warnings = (None, ()) if file.appends else _back_up(Backups(store.home), file, new)
        write_back(file, new.source.lines)
        return Compaction(file, _warning(outcome.report, *warnings), path, backup)


def _from_backup(store: Store, file: SessionFile) -> SessionFile:
    lines = to_restore(store, file)
    return file if lines is None else file.with_lines(lines)


def _plan(store: Store, file: SessionFile, terms: Terms, output: Path | None) -> Outcome:
    conversation = Conversation(knowing_own_notes(file.format, store), file.messages)
    policy, calibration = terms.policy(file), file.calibration(conversation)
    known = store.sessions.get(file.session)
    # A session from another machine belongs, for `search`, to the folder in which it was compacted.
    project = file.project if file.project and os.path.isdir(file.project) else None  # noqa: PTH112
    record = known or new_record(file.session, project)
    outcome = compact_once(
        store,
        conversation,
        policy,
        session=file.session,
        project=project,
        calibration=calibration,
        dry_run=terms.dry_run,
        summarizer=terms.summarizer,
    )
    if not terms.dry_run and (outcome.plan or (known and output)):
        # Only a wire format has nowhere to mark our notes.
        if outcome.plan and file.format.repairs:
            file_receipts(store, record.transcript, outcome.plan)
        store.sessions.put(record.held_by(str(output.resolve() if output else file.path)))
    if isinstance(file, LinesFile) and (odd := file.source.unreadable):
        which = f"Line {odd[0]}" if len(odd) == 1 else f"Line {odd[0]} and {len(odd) - 1} more"
        outcome = replace(
            outcome, report=_warning(outcome.report, f"{which} could not be read as JSON, and will stay.")
        )
    if outcome.report.tokens_after > (limit := terms.target_tokens or policy.window):
        why = Planning(store, record, conversation, policy, calibration).does_not_fit(outcome.plan, limit)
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
