"""Old results that stay as they were: the task, those that `keep` names, and those that the agent fetched again.

A read stays only while its file is as it was read. Once that has changed, the files in work show it as it stands.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from better_compact.core import markup
from better_compact.core.actions import Action, Read, Verb
from better_compact.core.history import History, Item, Kind
from better_compact.core.ladder.goal import Goal
from better_compact.core.ladder.task import Fetch, Task, is_code
from better_compact.core.paths import Locator, may_be_one_file, normal
from better_compact.core.text import base_name
from better_compact.core.workspace import Run, Workspace


class KeptResults:
    def __init__(
        self, history: History, sizes: Sequence[int], tail: int, goal: Goal, workspace: Workspace | None
    ) -> None:
        self._history, self._sizes, self._tail, self._goal, self._workspace = history, sizes, tail, goal, workspace
        self._task = Task(history.items)
        self._locator = Locator(workspace.root if workspace else "")
        self._actions: dict[int, Action] = {}
        for index, item in enumerate(history.items):
            if item.result is not None:
                self._actions[index] = self._locator.located(item.action) if item.action.paths else item.action
                self._locator.follow(item.action)
        self._wanted_files: dict[str, bool] = {}
        self.kept: set[int] = set()
        self.archived_task: set[int] = set()
        """Fetches of the task that do not stay, so that a record has to name them."""
        self.room_for_files = 0
        """What is left of the task's budget, for wanted files that have changed since they were read."""

    def keep_task(self, room: float) -> float:
        """Each of these three returns the tokens that it took."""
        named = self._task.fetches(list(self._actions))
        fetches = self._newest_copies([fetch.item for fetch in named if not self._is_of_an_older_text(fetch)])
        taken = self._keep(fetches, room)
        self.room_for_files = int(room - taken)
        self.archived_task = {at for at in fetches if at not in self.kept and not self._is_outdated(at)}
        self._wanted_files.update((read.path, False) for at in self.archived_task for read in self._actions[at].reads)
        return taken

    def keep_listed(self, room: float) -> float:
        listed = [index for index in reversed(self._actions) if self._is_listed(index)] if self._goal.keep else []
        return self._keep(self._newest_copies(listed), room)

    def keep_refetched(self, room: float) -> float:
        refetched = sorted(self._goal.refetched & self._actions.keys(), reverse=True)
        return self._keep(self._newest_copies([at for at in refetched if not self._history.items[at].failed]), room)

    def wants_file(self, path: str) -> bool:
        """Whether the file is the task, or is listed in `keep`, so that it comes first among the files in work."""
        if path not in self._wanted_files:
            is_task = not is_code(path) and self._task.names_file(path)
            self._wanted_files[path] = is_task or _matches_a_path(path, self._goal.keep)
        return self._wanted_files[path]

    def _keep(self, indexes: Iterable[int], room: float) -> float:
        left, steps = room, {self._history.items[index].step for index in self.kept}
        for index in indexes:
            item = self._history.items[index]
            is_whole = self._sizes[index] == item.tokens and not markup.starts_with_stub(item.body.text)
            size = item.tokens + (0 if item.step in steps else self._rest_of_step(index))
            if index not in self.kept and is_whole and size <= left and not self._is_outdated(index):
                self.kept.add(index)
                steps.add(item.step)
                left -= size
        return room - left

    def _rest_of_step(self, index: int) -> int:
        """The step stays with the result, and so do its other calls and the reasoning that is bound to it."""
        step = self._history.items[index].step
        others = (self._history.items[at] for at in self._history.steps.get(-1 if step is None else step, ()))
        stay = (item.part for item in others if item.kind is not Kind.REASONING or item.part.bound)
        return sum(part.tokens for part in stay) - self._history.items[index].part.tokens

    def _newest_copies(self, indexes: Sequence[int]) -> list[int]:
        """In the order given, without the calls that a later one of them repeats or covers."""
        calls, reads, newest = set[str](), list[Read](), set[int]()
        for index in sorted(indexes, reverse=True):
            call, its_reads = self._history.items[index].part.ref, self._actions[index].reads
            is_covered = bool(its_reads) and all(any(later.covers(read) for later in reads) for read in its_reads)
            if not (is_covered or call in calls):
                newest.add(index)
                calls.add(call)
                reads += its_reads
        return [index for index in indexes if index in newest]

    def _is_listed(self, index: int) -> bool:
        item, patterns = self._history.items[index], self._goal.keep
        if item.failed:
            return False
        return _matches_a_tool(item, patterns) or any(_matches_a_path(path, patterns) for path in self._read_by(index))

    def _read_by(self, index: int) -> Iterator[str]:
        item = self._history.items[index]
        yield from (read.path for read in self._actions[index].reads)
        if item.body.attachments and not item.action.command:
            yield item.action.subject

    def _is_outdated(self, index: int) -> bool:
        """Where every call stays, the later edits are in view too."""
        if not self._goal.may_fold or index >= self._tail:
            return False
        for read in self._actions[index].reads:
            changes = self._last_changes.get(base_name(read.path).lower(), {})
            if any(at > index and may_be_one_file(path, read.path) for path, at in changes.items()):
                return True
        return self._differs_from_the_disk(index)

    def _is_of_an_older_text(self, fetch: Fetch) -> bool:
        """For a call that is not known to have read the file. A whole document stays: nothing else would show it."""
        action = self._actions[fetch.item]
        if action.reads or not (is_code(fetch.name) or action.verb is Verb.SEARCH):
            return False
        return any(at > fetch.item for at in self._last_changes.get(fetch.name.lower(), {}).values())

    @cached_property
    def _last_changes(self) -> dict[str, dict[str, int]]:
        """By a file's name and then its path, the last item before the tail that changed it."""
        changes: dict[str, dict[str, int]] = {}
        for index, action in self._actions.items():
            if index < self._tail and not self._history.items[index].failed:
                for path in action.changes:
                    changes.setdefault(base_name(path).lower(), {})[path] = index
        return changes

    def _differs_from_the_disk(self, index: int) -> bool:
        item = self._history.items[index]
        if self._workspace is None or item.body.attachments:
            return False
        paths = {
            given.path: read.path for given, read in zip(item.action.reads, self._actions[index].reads, strict=True)
        }
        for passage in item.action.passages():
            if passage.first is None or passage.path not in paths:
                continue
            found = self._workspace.compare(paths[passage.path], [Run(passage.lines, passage.first - 1)])
            # Of a file that is gone, the read is all that is left.
            if found and found.length is not None:
                places = zip(passage.lines, found.places[0], strict=True)
                if any(place is None and line.strip() for line, place in places):
                    return True
        return False


def _matches_a_tool(call: Item, patterns: Collection[str]) -> bool:
    """A server's tool also goes by its own name, since each host joins the two in another way."""
    names = (call.part.name.lower(), call.part.name.rpartition("__")[2].lower())
    return any(fnmatchcase(name, pattern.lower()) for name in names for pattern in patterns)


def _matches_a_path(path: str, patterns: Collection[str]) -> bool:
    """A pattern matches a whole path or its end, or a folder on the way. `*` crosses slashes."""
    for pattern in patterns:
        pattern = normal(pattern).replace("**/", "").lstrip("/")
        # Brackets may be part of a name, as in app/[id]/page.tsx.
        if any(fnmatchcase(f"/{path}/", f"*/{each}/*") for each in (pattern, pattern.replace("[", "[[]"))):
            return True
    return False
