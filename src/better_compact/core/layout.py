"""Turns a plan, and the repairs that a history needs, into changes to native messages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.history import ASSISTANT_KINDS, History, Item, Kind, Part, Place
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


# Rules on which role may follow which. A cut changes a message's neighbours, so these run after it is laid out.


class _Role(Enum):
    """Where a message holds parts of several, the first of these counts."""

    ASSISTANT = auto()
    TOOL = auto()
    USER = auto()
    LEADER = auto()
    """A system message that must be followed by a reply."""
    SYSTEM = auto()


class _Slot(NamedTuple):
    """One outgoing message."""

    role: _Role
    at: int
    """The native message that it is, or stands beside."""
    note: Note | None = None
    is_native: bool = False


def lead_replies(layout: Layout, history: History) -> None:
    """A system message goes after any record, straight before the next reply that is sent. Several become one."""
    roles = _roles(history)
    waiting: list[int] = []
    last: _Slot | None = None
    for slot in _outgoing(layout, history, roles):
        if slot.role is _Role.LEADER:
            waiting += [slot.at] if last else []
            continue
        if waiting and slot.role is _Role.ASSISTANT and last:
            is_as_it_came = waiting == [slot.at - 1] and last.is_native and last.at == slot.at - 2
            if is_as_it_came and not layout.before.get(slot.at):
                waiting = []
            elif last.role is not _Role.ASSISTANT:
                layout.before[slot.at].append(Joined(tuple(waiting)))
                layout.taken.update(waiting)
                waiting = []
        last = slot
    if waiting and last and (len(waiting) > 1 or waiting[0] < last.at):
        layout.after[max(last.at, waiting[-1])].append(Joined(tuple(waiting)))
        layout.taken.update(waiting)
        layout.hangs_on_the_end = True


def alternate_roles(layout: Layout, history: History, *, can_join: bool) -> None:
    """Nothing is made up to bridge a gap: a record goes back to the user message that opened its turn."""
    roles = _roles(history)
    _keep_replies_after_results(layout, history, roles)
    opener, last = None, None
    for slot in list(_outgoing(layout, history, roles)):
        if slot.note and last is _Role.TOOL and opener:
            _notes_beside(layout, slot, slot.note).remove(slot.note)
            (_notes_beside(layout, opener, opener.note) if opener.note else layout.after[opener.at]).append(slot.note)
            continue
        opener, last = slot if slot.role is _Role.USER else opener, slot.role
    for role, slots in groupby(list(_outgoing(layout, history, roles)), key=lambda slot: slot.role):
        run = list(slots)
        is_as_it_came = all(slot.is_native for slot in run) and run[-1].at - run[0].at == len(run) - 1
        if can_join and role is _Role.USER and len(run) > 1 and not is_as_it_came:
            _join(layout, run)


def _keep_replies_after_results(layout: Layout, history: History, roles: dict[int, _Role]) -> None:
    """Where a step stays and the reply that ended its turn was cut, that reply comes back."""
    items = history.items
    spoken = {items[step].place.message: members for step, members in history.steps.items()}
    result = None
    for slot in list(_outgoing(layout, history, roles)):
        if result is not None and slot.role is _Role.USER and slot.is_native:
            between = (spoken[at] for at in range(slot.at, result, -1) if at in spoken)
            for index in next((each for each in between if not any(items[at].is_tool_traffic for at in each)), ()):
                layout.restore(items[index].place)
        if not slot.note:
            result = slot.at if slot.role is _Role.TOOL else None


def _join(layout: Layout, run: list[_Slot]) -> None:
    first, joined = run[0], Joined(tuple(slot.note or slot.at for slot in run))
    if first.note:
        home = _notes_beside(layout, first, first.note)
        home.insert(home.index(first.note), joined)
    else:
        layout.after[first.at].insert(0, joined)
    for slot in run:
        if slot.note:
            _notes_beside(layout, slot, slot.note).remove(slot.note)
        else:
            layout.taken.add(slot.at)


def _notes_beside(layout: Layout, slot: _Slot, note: Note) -> list[Extra]:
    return layout.before[slot.at] if note in layout.before.get(slot.at, ()) else layout.after[slot.at]


def _outgoing(layout: Layout, history: History, roles: dict[int, _Role]) -> Iterator[_Slot]:
    sent = {place.message for place, _ in _placed(history) if not layout.change_at(place).remove} - layout.taken
    for at in sorted(roles):
        yield from _inserted(layout.before.get(at, []), at)
        if at in sent:
            yield _Slot(roles[at], at, is_native=True)
        yield from _inserted(layout.after.get(at, []), at)


def _inserted(extras: list[Extra], at: int) -> Iterator[_Slot]:
    for extra in extras:
        if isinstance(extra, Note):
            yield _Slot(_Role.USER, at, extra)
        else:
            yield _Slot(_Role.SYSTEM if isinstance(extra, Joined) else _Role.TOOL, at)


def _roles(history: History) -> dict[int, _Role]:
    roles: dict[int, _Role] = {}
    for place, part in _placed(history):
        roles[place.message] = min(_role_of(part), roles.get(place.message, _Role.SYSTEM), key=lambda role: role.value)
    return roles


def _role_of(part: Part) -> _Role:
    if part.leads_reply:
        return _Role.LEADER
    if part.kind in ASSISTANT_KINDS:
        return _Role.ASSISTANT
    return {Kind.RESULT: _Role.TOOL, Kind.SYSTEM: _Role.SYSTEM}.get(part.kind, _Role.USER)


def _placed(history: History) -> Iterator[tuple[Place, Part]]:
    for item in history.items:
        yield item.place, item.part
        if item.result and item.result_place:
            yield item.result_place, item.result
