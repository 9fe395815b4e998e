"""Finds the refetches since a session's last cut, whether its plan is replayed or was written into the history."""

import re
from collections.abc import Callable
from functools import partial

from better_compact.core import markup
from better_compact.core.history import History, Item, Kind
from better_compact.core.ledger import Cut
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.plan import Plan
from better_compact.core.refetches import Refetch, Removal, Removed
from better_compact.core.refs import REF
from better_compact.engine.session_archive import Originals
from better_compact.store import Store, key_of
from better_compact.store.lineage import text_within

_MOST_FETCHED = 500
_LEADS_TO_A_LIST = re.compile(r"\S+ (?:list of |record: |event: )")


class Refetches:
    """Of one session. A `plan` is the one in force. With none, the last cut is the one that the history holds."""

    def __init__(self, store: Store, session: str) -> None:
        self._store, self._session = store, session
        self._under: tuple[Plan, Removal] | None = None
        """Each request adds a call or two to judge, and the next cut asks about them all again."""

    def since_the_last_cut(self, history: History, plan: Plan | None) -> list[Refetch]:
        cuts = self._store.ledger.cuts(self._session)
        return self.since(cuts[-1] if cuts else None, history, plan) if cuts or plan else []

    def since(self, cut: Cut | None, history: History, plan: Plan | None, start: int = 0) -> list[Refetch]:
        """The items before `start` have been counted already."""
        if plan is None:
            return self._in_rewritten(cut, history, start) if history.notice else []
        if self._under is None or self._under[0] is not plan:
            hidden = _hidden_by(plan, history)
            calls = [item for index in sorted(hidden, reverse=True) if (item := history.items[index]).result]
            self._under = plan, Removal(lambda: map(Removed.of, calls), hidden, key_of(self._session))
        return self._under[1].refetches(history, start or _after(cut, history, plan.tail))

    def _in_rewritten(self, cut: Cut | None, history: History, start: int) -> list[Refetch]:
        items, transcript = history.items, key_of(self._session)
        text_of = partial(text_within, self._store, scope=[transcript])
        originals = Originals(text_of)
        ours = [index for index, item in enumerate(items) if _is_a_note(item) or originals(item) is not item]

        def removed() -> list[Removed]:
            calls: list[Removed] = []
            for item in (originals(items[index]) for index in reversed(ours)):
                if item.result:
                    calls.append(Removed.of(item))
                else:
                    calls += reversed(calls_behind(item.part.text, text_of, most=_MOST_FETCHED - len(calls)))
            return calls

        return Removal(removed, transcript=transcript).refetches(history, start or _after(cut, history, ours[-1]))


def newest_call(history: History) -> str:
    """A cut records this, since the calls up to it were made before the agent lost anything."""
    return next((item.ref for item in reversed(history.items) if item.result), "")


def _after(cut: Cut | None, history: History, tail: int) -> int:
    items = history.items
    marks = (index for index in range(tail, len(items)) if cut and items[index].ref == cut.newest_call)
    return next(marks, tail - 1) + 1


def _hidden_by(plan: Plan, history: History) -> set[int]:
    """A stub leaves in view what its call wrote."""
    stubbed = (edit.item for edit in plan.edits if edit.text is None or not history.items[edit.item].action.edits)
    return {*stubbed, *(index for fold in plan.folds for index in fold.items)}


def _is_a_note(item: Item) -> bool:
    is_a_record = item.kind in (Kind.RECORD, Kind.EVENT) and bool(markup.record_refs(item.part.text))
    return is_a_record or item.part.name == NOTICE_TOPIC


def calls_behind(
    note: str, text_of: Callable[[str], str | None], naming: str = "", most: int = _MOST_FETCHED
) -> list[Removed]:
    """The newest calls that a record stands for, oldest first. Its ref lists them, and lists earlier records.

    With `naming`, only the calls whose line in such a list holds that text are read.
    """
    calls, waiting = list[Removed](), markup.record_refs(note)
    while waiting and len(calls) < most:
        text = text_of(waiting.pop()) or ""
        if REF.match(text):
            lines = (line for line in text.split("\n") if naming in line.lower() or _LEADS_TO_A_LIST.match(line))
            waiting += (found[0] for found in map(REF.match, lines) if found)
        elif call := Removed.archived_as(text):
            calls.append(call)
        else:
            waiting += markup.record_refs(text)
    return calls[::-1]
