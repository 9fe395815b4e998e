"""Knows our own output when a history holds it: a file that was compacted, or messages that a framework stored.

A list of messages has nowhere to mark a record, and its wording proves nothing, since a person can paste it. So the
archive holds a receipt for the exact text of each. A stub is ours if the archive holds its call with its result.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

from better_compact.core.history import NOTICE_TOPIC, RECORD_OPENING, Item, Kind, Part
from better_compact.core.ladder.stubs import STUB_LINE
from better_compact.core.plan import Plan
from better_compact.core.text import ref_of, to_bytes
from better_compact.errors import BetterCompactError
from better_compact.formats.base import Format
from better_compact.store import Store
from better_compact.store.lineage import receipt


def receipts(plan: Plan) -> list[str]:
    return [receipt("notice", plan.notice), *(receipt("record", fold.text) for fold in plan.folds)]


def knowing_own_notes(format: Format, store: Store) -> Format:
    def recognized(part: Part) -> Part:
        if part.kind is Kind.PROMPT and part.text.startswith(RECORD_OPENING):
            for name, kind, topic in (("record", Kind.RECORD, ""), ("notice", Kind.REMINDER, NOTICE_TOPIC)):
                proof = receipt(name, part.text)
                if _archived(store, ref_of(to_bytes(proof))) == proof:
                    return replace(part, kind=kind, name=topic, hashed_as=Kind.PROMPT)
        return part

    return with_parts(format, recognized)


def with_parts(format: Format, adjust: Callable[[Part], Part]) -> Format:
    """The same format, but for what `adjust` makes of each part that it finds."""
    adjusted = copy(format)
    adjusted.parts = lambda message: list(map(adjust, format.parts(message)))  # type: ignore[method-assign]
    return adjusted


class _WholeCall(Item):
    """Its result's text holds the call too."""

    @property
    def content(self) -> str:
        return self.body.text


class Originals:
    """Gives an item as it was before it became a stub, so that no ref ever leads to a stub. Else the item itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Item, Item] = {}

    def __call__(self, item: Item) -> Item:
        if item not in self._known:
            self._known[item] = self._restored(item) or item
        return self._known[item]

    def _restored(self, item: Item) -> Item | None:
        refs = STUB_LINE.findall(item.body.text) if "[archived: " in item.body.text else ()
        if len(refs) != 1 or (text := _archived(self._store, refs[0])) is None:
            return None
        if item.result is None:
            is_bare = item.kind is not Kind.PROMPT and STUB_LINE.fullmatch(item.part.text.partition("\n")[0])
            return replace(item, part=replace(item.part, text=text)) if is_bare and item.part.tokens < 150 else None
        original = replace(item, result=replace(item.result, text=text))
        if _archived(self._store, original.ref) is not None:
            return original
        # The first release left arguments out of a call, and its stub names the whole of it.
        if "left out " in item.body.text.partition("\n")[0] and text.startswith(f"{item.part.name}\n"):
            return _WholeCall(item.part, item.place, item.step, item.interpret, original.result, item.result_place)
        return None


def _archived(store: Store, ref: str) -> str | None:
    try:
        content = store.archive.fetch(ref)
    except BetterCompactError:
        return None
    return content if isinstance(content, str) else None
