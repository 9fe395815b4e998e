"""Stubs and records, each with what it stands for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from better_compact.engine.recall import attachments_in
from better_compact.errors import BetterCompactError
from better_compact.history.items import History, Item
from better_compact.history.parts import ASSISTANT_KINDS, Attachment
from better_compact.history.text import one_line
from better_compact.ladder.digest import RECORD_LINE
from better_compact.ladder.stubs import STUB_LINE
from better_compact.plan.model import Plan
from better_compact.store import Store

_LISTED = re.compile(r"^(bc:\d{18}) (.*)", re.MULTILINE)
_LABEL_WIDTH = 110


class Original(NamedTuple):
    label: str
    ref: str
    text: str
    attachments: tuple[Attachment, ...] = ()


class Stub(NamedTuple):
    label: str
    shown: str
    """What the model sees. Empty for what was removed outright."""
    originals: list[Original]


def archived_in(item: Item) -> list[str]:
    """The refs of the stubs that an earlier compaction left in the item."""
    text = "" if item.body.kind in ASSISTANT_KINDS else item.body.text
    return STUB_LINE.findall(text) + RECORD_LINE.findall(text)


def stubs_of(history: History, plan: Plan | None, store: Store) -> list[Stub]:
    """Those of `plan`, and those that the history already holds, in the order of the conversation."""
    items, stubs = history.items, {}
    for index, item in enumerate(items):
        if originals := [original for ref in archived_in(item) for original in _from_archive(store, ref, _label(item))]:
            stubs[index] = Stub(_label(item), item.body.text, originals)

    def originals_of(index: int) -> list[Original]:
        item = items[index]
        earlier = stubs.pop(index, None)
        return earlier.originals if earlier else [Original(_label(item), item.ref, item.content, item.body.attachments)]

    removed: list[Original] = []
    for edit in plan.edits if plan else ():
        if edit.text is not None:
            stubs[edit.item] = Stub(_label(items[edit.item]), edit.text, originals_of(edit.item))
        elif items[edit.item].content:
            removed += originals_of(edit.item)
    for fold in plan.folds if plan else ():
        originals = [original for index in fold.items if items[index].content for original in originals_of(index)]
        stubs[fold.items[0]] = Stub(fold.text.partition("\n")[0], fold.text, originals)
    last = [Stub("Removed reasoning and reminders", "", removed)] if removed else []
    return [stubs[index] for index in sorted(stubs)] + last


def _from_archive(store: Store, ref: str, label: str) -> Iterator[Original]:
    """A list gives what it names. A ref that is not in the archive was only mentioned, or has been erased."""
    waiting, seen = [(ref, label)], {ref}
    while waiting:
        ref, label = waiting.pop()
        try:
            text = store.archive.text(ref)
        except BetterCompactError:
            continue
        if (listed := _LISTED.findall(text)) and len(listed) == text.count("\n") + 1:
            waiting += reversed([entry for entry in listed if entry[0] not in seen])
            seen.update(entry[0] for entry in listed)
        else:
            yield Original(label, ref, text, tuple(attachments_in(store, text)))


def _label(item: Item) -> str:
    what = f"{item.part.name} {item.action.subject}" if item.result else f"{item.kind}: {item.part.text[:500]}"
    return one_line(what, _LABEL_WIDTH)
