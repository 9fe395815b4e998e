"""Follows a session's files through its steps, and says how sure we can be of each.

With a workspace, the disk decides. Without one, a file is unconfirmed after any step not known to leave it alone.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import accumulate
from weakref import WeakKeyDictionary

from better_compact.core import markup
from better_compact.core.actions import Action, FileEdit, Passage
from better_compact.core.history import Item, Kind
from better_compact.core.ladder.known_file import KnownFile
from better_compact.core.paths import UNSURE, Locator, is_absolute, may_be_one_file
from better_compact.core.text import base_name
from better_compact.core.workspace import Workspace

_HORIZON = 400
"""A file that has not been touched for this many steps is not in work."""
_DISTINCTIVE = 40
_FROM_OUTSIDE = (Kind.PROMPT, Kind.EVENT, Kind.REMINDER, Kind.RECORD, Kind.RESULT)
"""Where the person or the host speaks, either may have changed a file, and hosts say so in many ways."""

_passages: WeakKeyDictionary[Item, tuple[Passage, ...]] = WeakKeyDictionary()


class Standing(Enum):
    CONFIRMED = auto()
    UNCONFIRMED = auto()
    CHANGED = auto()
    """The disk has other lines than the session saw. Those that are left are confirmed."""
    GONE = auto()


class FollowedFiles:
    def __init__(
        self,
        items: Sequence[Item],
        tail: int,
        workspace: Workspace | None,
        is_wanted: Callable[[str], bool] = lambda _: False,
        recalled: Sequence[Passage] = (),
    ) -> None:
        """A file that `is_wanted` is followed however long ago it was touched. `recalled` comes from the archive."""
        self._items, self._tail, self._workspace = items, tail, workspace
        self._is_wanted, self._recalled = is_wanted, recalled
        self.files: dict[str, KnownFile] = {}
        self.steps = list(accumulate(item.step == index for index, item in enumerate(items)))
        """For each item, the number of its step."""
        self.carried: dict[str, int] = {}
        """For each file in an earlier notice, the step that last touched it before that."""
        self._last_doubt = -1
        self._named_for_sure = set[str]()
        """It leaves out paths that depend on where a shell was when an earlier cut took the commands before them."""
        self._has_lost_the_shell = False
        self._namesakes: dict[str, list[str]] = {}
        self._follow()

    def check(self, path: str) -> Standing:
        """Where the disk can be asked, the file keeps only the lines that stand there. Call it once for each file."""
        file = self.files[path]
        if UNSURE in path:
            return Standing.UNCONFIRMED
        if self._workspace is None:
            return Standing.CONFIRMED if file.confirmed > self._last_doubt else Standing.UNCONFIRMED
        if (comparison := self._workspace.compare(path, file.runs())) is None:
            return Standing.UNCONFIRMED
        if comparison.length is None:
            was_there = bool(file.runs()) and path in self._named_for_sure
            self.files[path] = KnownFile()
            return Standing.GONE if was_there else Standing.CONFIRMED
        return Standing.CHANGED if file.settle(comparison) else Standing.CONFIRMED

    def _follow(self) -> None:
        steps = self.steps
        locator = Locator(self._workspace.root if self._workspace else "")
        calls: dict[int, tuple[Action, dict[str, str]]] = {}
        wanted = set[str]()
        for index, item in enumerate(self._items):
            if item.result is not None:
                action = item.action
                paths = {path: locator.path(path, in_shell=action.in_shell) for path in (*action.paths, *action.missed)}
                calls[index] = action, paths
                wanted.update(paths.values() if steps[-1] - steps[index] < _HORIZON else ())
                locator.follow(action)
        for index, item in enumerate(self._items):
            if item.kind is Kind.REMINDER and item.part.name == markup.NOTICE_TOPIC:
                self._take_over(item.part.text, index, locator)
            elif item.kind in _FROM_OUTSIDE or (item.kind is Kind.CALL and item.action.may_write):
                self._last_doubt = steps[index]
            if index in calls:
                action, paths = calls[index]
                followed = {given: path for given, path in paths.items() if self._is_followed(path, wanted)}
                self._apply(index, item, action, followed)

    def _is_followed(self, path: str, wanted: set[str]) -> bool:
        return path in wanted or path in self.files or self._is_wanted(path)

    def _apply(self, index: int, item: Item, action: Action, paths: dict[str, str]) -> None:
        step = self.steps[index]
        if action.missed:
            # It may have failed because the file is not what the agent thought.
            for path in paths.values():
                for other in self._namesakes_of(path):
                    self.files[other].confirmed = -1
            return
        files = {given: self._file(path) for given, path in paths.items()}
        for given, file in files.items():
            if is_absolute(given) or not (action.in_shell and self._has_lost_the_shell):
                self._named_for_sure.add(paths[given])
            file.touched, file.is_changed = step, file.is_changed or given in action.changes
        # The disk has the tail's edits. Without it, the files are shown as they were where the tail begins.
        is_followed = index < self._tail or self._workspace is not None
        for edit in action.edits or map(FileEdit, action.changes):
            if edit.path in files:
                self._edit(paths[edit.path], edit, index, is_followed=is_followed)
        for passage in _passages_of(item):
            if passage.path in files and is_followed:
                files[passage.path].read(passage, index, step)
            elif passage.path in files and passage.first is not None:
                # The tail shows these lines, so the record need not.
                files[passage.path].forget({line for line in passage.lines if len(line.strip()) >= _DISTINCTIVE})

    def _file(self, path: str) -> KnownFile:
        if path not in self.files:
            self.files[path] = KnownFile()
            self._namesakes.setdefault(base_name(path).lower(), []).append(path)
        return self.files[path]

    def _edit(self, path: str, edit: FileEdit, index: int, *, is_followed: bool) -> None:
        for other in self._namesakes_of(path):
            file = self.files[other]
            if is_followed and (other == path or (edit.old and edit.old in "\n".join(file.text.lines))):
                file.edit(edit, index, self.steps[index])
                file.touched = self.steps[index]
            elif is_followed and may_be_one_file(path, other):
                file.drop()
            if other != path or not is_followed:
                file.confirmed = -1

    def _namesakes_of(self, path: str) -> list[str]:
        """The followed files that it may be. A relative and an absolute path may name one file."""
        others = self._namesakes.get(base_name(path).lower(), ())
        return [
            other for other in others if UNSURE in path + other or ".." in path + other or may_be_one_file(path, other)
        ]

    def _take_over(self, notice: str, index: int, locator: Locator) -> None:
        """In a rewritten history, the last notice is all that is left of the earlier steps."""
        self._has_lost_the_shell = True
        for passage in self._recalled:
            self._file(locator.path(passage.path)).read(passage, index, self.steps[index])
        for view in markup.file_views_in(notice):
            self._named_for_sure.add(path := locator.path(view.path))
            file, idle = self._file(path), view.attributes.get("last_used", "").partition(" ")[0]
            file.touched = self.carried[path] = self.steps[index] - (int(idle) if idle.isdecimal() else 0)
            file.is_changed |= "read_only" not in view.attributes
            for first, lines in view.parts:
                file.read(Passage(path, first, lines, is_exact=False), index, self.steps[index])


def _passages_of(item: Item) -> tuple[Passage, ...]:
    if item not in _passages:
        _passages[item] = () if item.body.attachments else tuple(item.action.passages())
    return _passages[item]
