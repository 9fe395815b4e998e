"""Joins a file's backup with what the host has added to the file since."""

from collections import Counter
from collections.abc import Iterator

from better_compact.errors import InvalidInput
from better_compact.files.base import Earlier, SessionFile
from better_compact.store.backups import Backup, Backups, State, state_of


class Diverged(InvalidInput):
    """The file was changed in other ways than by adding to it."""


def state_now(file: SessionFile) -> State:
    return state_of(file.source.lines, file.units)


def original_of(backups: Backups, file: SessionFile, now: State) -> list[bytes] | None:
    """The file with every compaction undone and every later turn kept. None if it has no backup."""
    own = backups.path_of(file.session, file.path)
    for path in [own] if own.exists() else backups.of_other_files(file.session, file.path):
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
