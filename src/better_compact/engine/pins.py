"""What the person has pinned: whether a name means anything, and how what has left the view comes back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from better_compact.core import markup, refs
from better_compact.core.actions import Action, Passage
from better_compact.core.history import Item, Kind, Part
from better_compact.core.ladder.files import whole_views
from better_compact.core.ladder.followed_files import FollowedFiles
from better_compact.core.ladder.ranking import name_of, refs_of
from better_compact.core.paths import is_pinned, located, normal
from better_compact.core.plan import Plan, sizes_under
from better_compact.core.refetches import Removed
from better_compact.core.text import base_name
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.refetches import calls_behind
from better_compact.engine.workspace import Folder
from better_compact.errors import InvalidInput, UnknownRef
from better_compact.formats.conversation import Conversation
from better_compact.store import Store

_MOST_CALLS = 30
"""Of those in the archive that name one file."""
_ARGUMENT = re.compile(r"^(\w+):(?: (.*))?$", re.MULTILINE)
_NUMBER = re.compile(r"[0-9]{1,9}")


@dataclass(frozen=True)
class Pins:
    store: Store
    plans: StoredPlans
    conversation: Conversation
    workspace: Folder | None
    names: Sequence[str]
    """Refs, and files by the end of their paths."""

    def ensure_they_are_known(self) -> None:
        """With no history at hand a file is taken on trust, since the agent may be about to read it."""
        if not self.conversation.history.items:
            return
        views = list(markup.file_views_in(self._notice))
        for name in self._files:
            is_seen = any(self._items_on(name)) or any(is_pinned(view.path, [name]) for view in views)
            if not (is_seen or (self.workspace and self.workspace.holds(name)) or self._archived_calls(name)):
                raise InvalidInput(
                    f"This session has seen no file named {name!r}, so nothing was pinned. "
                    "Give a ref, or the file's path from the project's folder."
                )

    def texts(self) -> dict[str, str]:
        """Each ref's text. A file has none, but one that was read as a picture adds the ref of that."""
        pictures = {ref: f"{name} {self._text(ref)}" for name in self._files for ref in self.pictures_of(name)}
        return {**pictures, **{name: self._text(name) for name in self.names}}

    def pictures_of(self, name: str) -> list[str]:
        """The refs of the pictures or documents that the last read of the file gave."""
        items = map(self.plans.archive.original, self._items_on(name))
        outputs = [item.body.content for item in items]
        if not outputs and self._notice:
            outputs = [call.output for call in self._archived_calls(name)]
        return next(filter(None, map(markup.attachment_refs, reversed(outputs))), [])

    def are_missing(self, plan: Plan | None) -> bool:
        """Whether the last cut left out something that has been pinned since."""
        notice = plan.notice if plan else self._notice
        if not (self.names and notice):
            return False
        history = self.conversation.history
        sizes = zip(history.items, sizes_under(history, plan), strict=True)
        whole = {item for item, size in sizes if size == item.tokens and self.plans.archive.original(item) is item}
        shown = {ref for item in whole for ref in refs_of(item)}
        if any(self._text(name) for name in self.names if name not in shown and not markup.holds_pin(notice, name)):
            return True
        return any(
            not whole.issuperset(self._items_on(name)) or (self._notice and self._archived_calls(name))
            for name in self._files
            if not markup.lists_pinned_file(notice, name)
        )

    def recalled(self) -> list[Passage]:
        """What the archive holds of the pinned files, for a history that a cut has rewritten."""
        return [passage for name in self._files if self._notice for passage in self._passages(name)]

    def views(self, tokens: int) -> str:
        if not self._notice:
            return ""
        items = list(map(self.plans.archive.original, self.conversation.history.items))
        followed = FollowedFiles(items, len(items), self.workspace, self._is_pinned, self.recalled())
        views = whole_views(followed, list(filter(self._is_pinned, followed.files)), tokens)
        return "\n".join(map(markup.file_view, views))

    @property
    def _files(self) -> list[str]:
        return [name for name in self.names if not refs.is_ref(name)]

    @cached_property
    def _notice(self) -> str:
        """The one that a cut has written into the history."""
        return self.conversation.history.notice if self.names else ""

    def _is_pinned(self, path: str) -> bool:
        return is_pinned(path, self._files)

    def _text(self, name: str) -> str:
        with suppress(UnknownRef):
            content = self.store.archive.fetch(name, self.plans.scope()) if refs.is_ref(name) else ""
            return content if isinstance(content, str) else markup.attachment_mark(content.media_type, name)
        return ""

    def _items_on(self, name: str) -> Iterator[Item]:
        items = self.conversation.history.items
        for at, action in located(items):
            is_subject = is_pinned(action.subject, [name])
            if _names(action, name, self.plans.archive.original(items[at]).body.content if is_subject else ""):
                yield items[at]
        yield from (item for item in items if item.kind is Kind.EVENT and is_pinned(name_of(item), [name]))

    def _archived_calls(self, name: str) -> list[Removed]:
        """Those that name the file, of the calls that a cut has taken out of the history. Oldest first."""
        records = (item.part.text for item in self.conversation.history.items if item.kind in (Kind.RECORD, Kind.EVENT))
        file = base_name(normal(name)).lower()
        calls = (call for record in records for call in calls_behind(record, self.plans.archive.text, file))
        return [call for call in calls if _names(self._action_of(call), name, call.output)][-_MOST_CALLS:]

    def _passages(self, name: str) -> list[Passage]:
        """The archive holds an edit only as text. The disk can place its lines, and elsewhere it voids older reads."""
        passages: list[Passage] = []
        for call in self._archived_calls(name):
            action = self._action_of(call)
            changed = [path for path in action.changes if is_pinned(path, [name])]
            if changed and self.workspace is None:
                passages.clear()
            elif changed:
                passages.append(Passage(changed[0], None, call.call.split("\n")))
            passages += (passage for passage in action.passages() if is_pinned(passage.path, [name]))
        return [passage._replace(is_exact=False) for passage in passages]

    def _action_of(self, call: Removed) -> Action:
        """Arguments that take more than a line are left empty. A read has none."""
        tool, _, fields = call.call.partition("\n")
        arguments = {key: int(value) if _NUMBER.fullmatch(value) else value for key, value in _ARGUMENT.findall(fields)}
        return self.conversation.format.interpret(
            Part(Kind.CALL, name=tool, arguments=arguments), Part(Kind.RESULT, text=call.output, failed=call.failed)
        )


def _names(action: Action, name: str, output: str) -> bool:
    """A picture comes back with no lines, so only the call's subject names it."""
    shows_it = is_pinned(action.subject, [name]) and bool(markup.attachment_refs(output))
    return shows_it or any(is_pinned(path, [name]) for path in action.paths)
