"""Turns a plan, and the repairs that a history needs, into changes to native messages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.history import History, Item, Kind, Place
from better_compact.core.plan import Plan


class Change(NamedTuple):
    """What a format does to one part."""

    remove: bool = False
    text: str | None = None
    """Replaces all of the part's content, attachments too."""
    call_id: str | None = None


REMOVE = Change(remove=True)


class Note(NamedTuple):
    """A user-role message of ours."""

    text: str
    is_notice: bool = False


class Answer(NamedTuple):
    """An error result for a call that has none."""

    call: Place
    call_id: str
    text: str = "No result was recorded."


class Moved(NamedTuple):
    """A result, taken from where it stood to where providers require it."""

    place: Place
    change: Change


class Joined(NamedTuple):
    """Native messages and notes of one role, sent as one message."""

    pieces: tuple[int | Note, ...]


Extra = Note | Answer | Moved | Joined


@dataclass
class Layout:
    changes: defaultdict[int, dict[int, Change]] = field(default_factory=lambda: defaultdict(dict))
    """By message, then by part."""
    before: defaultdict[int, list[Extra]] = field(default_factory=lambda: defaultdict(list))
    after: defaultdict[int, list[Extra]] = field(default_factory=lambda: defaultdict(list))
    taken: set[int] = field(default_factory=set)
    """Messages that are sent within a `Joined`, and not in their place."""
    hangs_on_the_end: bool = False
    """Whether it holds only until the next message is added."""

    def change_at(self, place: Place) -> Change:
        return self.changes.get(place.message, {}).get(place.part, Change())

    def put(self, place: Place, change: Change) -> None:
        self.changes[place.message][place.part] = change

    def restore(self, place: Place) -> None:
        self.changes[place.message].pop(place.part, None)
        if not self.changes[place.message]:
            del self.changes[place.message]


def lay_out(history: History, plan: Plan | None) -> Layout:
    layout = Layout()
    if plan:
        _apply_plan(layout, history, plan)
        _restore_reasoning(layout, history, plan)
    if any(history.flaws):
        _repair(layout, history)
    if plan:
        for index, note in sorted(_notes(plan), key=lambda placed: placed[0]):
            _insert_before(layout, history, index, note)
    return layout


def _apply_plan(layout: Layout, history: History, plan: Plan) -> None:
    for edit in plan.edits:
        item = history.items[edit.item]
        if edit.text is None:
            _remove(layout, item)
            continue
        layout.put(item.result_place or item.place, Change(text=edit.text))
    for fold in plan.folds:
        for index in fold.items:
            _remove(layout, history.items[index])


def _restore_reasoning(layout: Layout, history: History, plan: Plan) -> None:
    """Where it may leave only with its step. The plan has written it off, or was made for another model."""
    for item in (history.items[edit.item] for edit in plan.edits):
        if item.kind is Kind.REASONING and item.part.bound:
            layout.restore(item.place)


def _remove(layout: Layout, item: Item) -> None:
    layout.put(item.place, REMOVE)
    if item.result_place:
        layout.put(item.result_place, REMOVE)


def _notes(plan: Plan) -> Iterator[tuple[int, Note]]:
    for fold in plan.folds:
        yield (fold.items[-1] + 1 if fold.rolling else fold.items[0]), Note(fold.text)
    yield plan.tail, Note(plan.notice, is_notice=True)


def _insert_before(layout: Layout, history: History, index: int, note: Note) -> None:
    """Place a note before an item, but never between a call and its result."""
    item = history.items[index]
    if item.reply is not None:
        layout.before[history.items[item.reply].place.message].append(note)
        return
    last_result = _last_result_message(history, index)
    if last_result >= item.place.message:
        layout.after[last_result].append(note)
    else:
        layout.before[item.place.message].append(note)


def _last_result_message(history: History, index: int) -> int:
    """The last message with a result for the latest reply before `index`."""
    items = history.items
    reply = next((items[at].reply for at in range(index, -1, -1) if items[at].reply is not None), None)
    if reply is None:
        return -1
    calls = (items[at] for at in range(reply, index) if at not in history.flaws.displaced)
    return max((call.result_place.message for call in calls if call.result_place), default=-1)


def _last_message_of_reply(history: History, index: int) -> int:
    items = history.items
    while index + 1 < len(items) and items[index + 1].reply == items[index].reply:
        index += 1
    return items[index].place.message


def _repair(layout: Layout, history: History) -> None:
    flaws, items = history.flaws, history.items
    for place in flaws.blanks:
        layout.put(place, REMOVE)
    for index in flaws.repeated:
        item = items[index]
        for place in filter(None, (item.place, item.result_place)):
            layout.put(place, layout.change_at(place)._replace(call_id=f"{item.part.call_id[:30]}_{index}"))
    for index in sorted(flaws.unanswered + flaws.displaced):
        item = items[index]
        call = layout.change_at(item.place)
        if call.remove:
            continue
        after_step = layout.after[_last_message_of_reply(history, index)]
        if item.result_place:
            after_step.append(Moved(item.result_place, layout.change_at(item.result_place)))
            layout.put(item.result_place, REMOVE)
        else:
            after_step.append(Answer(item.place, call.call_id or item.part.call_id))
    for index in flaws.orphans:
        _quote_result(layout, history, index, "tool output whose call is missing")
    for call_index, index in flaws.late:
        call, result = layout.change_at(items[call_index].place), layout.change_at(items[index].place)
        if call.remove:
            _quote_result(layout, history, index, f"late output of an archived call of {items[call_index].part.name}")
        else:
            text = markup.stub_line("result", items[index].ref) if result.remove else result.text
            if text or call.call_id:
                layout.put(items[index].place, Change(text=text, call_id=call.call_id))


def _quote_result(layout: Layout, history: History, index: int, what: str) -> None:
    item = history.items[index]
    change = layout.change_at(item.place)
    if not change.remove:
        layout.put(item.place, REMOVE)
        quoted = markup.quote(markup.OUTPUT, change.text or item.content)
        _insert_before(layout, history, index, Note(markup.data_record(what, quoted)))
