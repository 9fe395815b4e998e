"""A context in order, with what each stub and record stands for."""

from collections.abc import Iterator
from typing import NamedTuple

from better_compact.analysis.context import archived_in
from better_compact.core.history import Attachment, History, Item, Kind
from better_compact.core.plan import Plan
from better_compact.core.refs import listed_in
from better_compact.core.text import one_line
from better_compact.engine.recall import attachments_in
from better_compact.errors import BetterCompactError
from better_compact.store import Store
from better_compact.store.descent import inheritance

_LABEL_WIDTH = 110
_SPEAKERS = {Kind.PROMPT: "you", Kind.SPEECH: "agent"}


class Original(NamedTuple):
    label: str
    ref: str
    text: str
    attachments: tuple[Attachment, ...] = ()


class Entry(NamedTuple):
    label: str
    shown: str
    """What the model sees. Empty for what was removed outright."""
    originals: list[Original]
    """Empty for what stands as it was."""
    is_conversation: bool = False


class Reach:
    """What a session has archived or inherited. A stub that its tools only printed opens nothing of another's."""

    def __init__(self, store: Store, session: str, history: History) -> None:
        self._store, self._own, self._inherited = store, store.scope(session), inheritance(store, session, history)

    def originals(self, ref: str, label: str) -> Iterator[Original]:
        """A list gives what it names. A ref that is out of reach was only mentioned, or has been erased."""
        waiting, seen = [(ref, label)], {ref}
        while waiting:
            ref, label = waiting.pop()
            scope = [self._inherited[ref]] if ref in self._inherited else self._own
            try:
                text = self._store.archive.text(ref, scope)
            except BetterCompactError:
                continue
            if (listed := listed_in(text).items()) and all(map(listed_in, text.split("\n"))):
                waiting += reversed([entry for entry in listed if entry[0] not in seen])
                seen.update(entry[0] for entry in listed)
            else:
                yield Original(label, ref, text, tuple(attachments_in(self._store, text, scope)))


def entries_of(history: History, plan: Plan | None, archive: Reach) -> Iterator[Entry]:
    """With the stubs of `plan`, and those that the history already holds."""
    items, removed = history.items, list[Original]()
    edits = {edit.item: edit for edit in plan.edits} if plan else {}
    folds = {fold.items[-1 if fold.rolling else 0]: fold for fold in plan.folds} if plan else {}
    folded = {index for fold in folds.values() for index in fold.items}

    def archived(item: Item) -> list[Original]:
        return [original for ref in archived_in(item) for original in archive.originals(ref, _label(item))]

    def originals_of(item: Item) -> list[Original]:
        return archived(item) or [Original(_label(item), item.ref, item.content, item.body.attachments)]

    for index, item in enumerate(items):
        if plan and index == plan.tail:
            yield Entry("Better Compact's notice", plan.notice, [])
        if fold := folds.get(index):
            originals = [original for at in fold.items if items[at].content for original in originals_of(items[at])]
            yield Entry(fold.text.partition("\n")[0], fold.text, originals)
        elif index in folded or not item.content:
            continue
        elif (edit := edits.get(index)) is None:
            yield Entry(_label(item), item.content, archived(item), item.kind in _SPEAKERS)
        elif edit.text is None:
            removed += originals_of(item)
        else:
            yield Entry(_label(item), edit.text, originals_of(item))
    if removed:
        yield Entry("Removed reasoning and reminders", "", removed)


def _label(item: Item) -> str:
    said = f"{_SPEAKERS.get(item.kind, item.kind)}: {item.part.text[:500]}"
    what = f"{item.part.name} {item.action.subject}" if item.kind is Kind.CALL else said
    return one_line(what, _LABEL_WIDTH)
