"""Tells the model how files have changed since a cut, for a host that does so itself but forgets them at a cut."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from better_compact.core.actions import WHOLE_FILE
from better_compact.core.history import History, Item
from better_compact.core.ladder.followed_files import FollowedFiles
from better_compact.core.paths import UNSURE, Locator
from better_compact.core.workspace import Run
from better_compact.engine.workspace import Folder, places_in

_MOST_FILES = 100
_MOST_CHARACTERS = 6_000
"""No more than this is shown of one file's changes."""
_CONTEXT = 2
_SHORT_GAP, _LONGEST_ADDITION = 10, 60
_CUT_SECONDS = 60
"""A cut compares the files at most this long before the host records it."""


class Edited(NamedTuple):
    path: str
    parts: list[tuple[int, list[str]]] | None
    """The lines that may be new, with their neighbours, in runs with their numbers. None for a file that is gone."""


class News(NamedTuple):
    edited: list[Edited]
    paths: list[str]
    """The files that were looked at."""


def news_since_cut(history: History, later: Collection[Item], cut_at: float, workspace: Folder) -> News:
    """`later` are the calls after the cut. The host follows the files that they have edited or read whole."""
    followed = FollowedFiles(history.items, len(history.items), workspace)
    locator = Locator(workspace.root)
    actions = (item.action for item in later if not (item.action.in_shell or item.failed))
    whole = [(*action.changes, *(read.path for read in action.reads if read.lines == WHOLE_FILE)) for action in actions]
    tracked = {locator.path(path) for paths in whole for path in paths}
    files = {path: file for path, file in followed.files.items() if path not in tracked and UNSURE not in path}
    paths = sorted(files, key=lambda path: -files[path].touched)[:_MOST_FILES]
    edited = (_edited(path, files[path].runs(), cut_at, workspace) for path in paths)
    return News(list(filter(None, edited)), paths)


def _edited(path: str, runs: Sequence[Run], cut_at: float, workspace: Folder) -> Edited | None:
    if not runs or (on_disk := workspace.read(path)) is None:
        return None
    if on_disk.lines is None:
        return Edited(path, None)
    if on_disk.saved_at <= cut_at - _CUT_SECONDS:
        return None
    lines, places = on_disk.lines, places_in(on_disk.lines, runs)
    placed = [(run, found) for run, found in zip(runs, places, strict=True) if run.start is not None]
    changed = {at for run, found in placed for at in _changed(run, found)}
    # A short stretch of lines that the session has not seen is most likely new.
    standing = sorted({-1, len(lines), *(at for found in places for at in found if at is not None)})
    unseen = [range(at + 1, following) for at, following in pairwise(standing)]
    unseen = [gap for gap in unseen if any(lines[at].strip() for at in gap)]
    if not (changed or (unseen and on_disk.saved_at > cut_at)):
        return None
    added = [at for gap in unseen if len(gap) <= (_SHORT_GAP if changed else _LONGEST_ADDITION) for at in gap]
    wanted = (near for at in (*sorted(changed), *added) for near in range(at - _CONTEXT, at + _CONTEXT + 1))
    return Edited(path, list(_parts(lines, [at for at in dict.fromkeys(wanted) if 0 <= at < len(lines)])))


def _changed(run: Run, places: Sequence[int | None]) -> Iterator[int]:
    """The indexes, in the file as it is now, of what stands where lines of the run were changed, added or removed."""
    start, count = run.start or 0, len(run.lines)
    standing = [(offset, at) for offset, at in enumerate(places) if at is not None]
    if not standing:
        yield from range(start, start + count) if any(map(str.strip, run.lines)) else ()
        return
    (first, first_at), (last, last_at) = standing[0], standing[-1]
    if any(map(str.strip, run.lines[:first])) or (start == 0 and first_at != first):
        yield from range(0 if start == 0 else first_at - first, first_at + 1)
    for (offset, at), (next_offset, next_at) in pairwise(standing):
        if (next_offset, next_at) != (offset + 1, at + 1):
            yield from range(at, max(next_at, at + 1))
    if any(map(str.strip, run.lines[last + 1 :])):
        yield from range(last_at, last_at + count - last + _CONTEXT)


def _parts(lines: Sequence[str], indexes: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
    """As many of these lines as fit, the first of them first, in runs."""
    room = _MOST_CHARACTERS
    fitting = [at for at in indexes if (room := room - len(lines[at]) - 1) >= 0]
    for _, group in groupby(enumerate(sorted(fitting)), key=lambda each: each[1] - each[0]):
        run = [at for _, at in group]
        yield run[0] + 1, [lines[at] for at in run]
