"""Lets a later compaction of a plain list of messages tell our records from what a person typed.

Such a list has nowhere to mark them, and their wording proves nothing, since a person can paste it. So the archive
holds a receipt for the exact text of each. Without this they would pile up as typed text, which may never be removed.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

from better_compact.errors import BetterCompactError
from better_compact.formats.base import Format
from better_compact.history.parts import NOTICE_TOPIC, RECORD_OPENING, Kind, Part
from better_compact.history.text import ref_of, to_bytes
from better_compact.plan.model import Plan
from better_compact.store import Store


def file_receipts(store: Store, transcript: str, plan: Plan) -> None:
    receipts = [_receipt("notice", plan.notice), *(_receipt("record", fold.text) for fold in plan.folds)]
    store.archive.add(transcript, (), receipts)


def knowing_own_notes(format: Format, store: Store) -> Format:
    def recognized(part: Part) -> Part:
        if part.kind is Kind.PROMPT and part.text.startswith(RECORD_OPENING):
            if _holds(store, _receipt("record", part.text)):
                return replace(part, kind=Kind.RECORD)
            if _holds(store, _receipt("notice", part.text)):
                return replace(part, kind=Kind.REMINDER, name=NOTICE_TOPIC)
        return part

    return with_parts(format, recognized)


def with_parts(format: Format, adjust: Callable[[Part], Part]) -> Format:
    """The same format, but for what `adjust` makes of each part that it finds."""
    adjusted = copy(format)
    adjusted.parts = lambda message: list(map(adjust, format.parts(message)))  # type: ignore[method-assign]
    return adjusted


def _receipt(kind: str, text: str) -> str:
    return f"Better Compact wrote {kind} {ref_of(to_bytes(text)).removeprefix('bc:')}"


def _holds(store: Store, receipt: str) -> bool:
    try:
        return store.archive.fetch(ref_of(to_bytes(receipt))) == receipt
    except BetterCompactError:
        return False
