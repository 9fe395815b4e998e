"""Rules on which role may follow which. A cut changes a message's neighbours, so these run after it is laid out."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from better_compact.core.history import ASSISTANT_KINDS, History, Kind, Part, Place
from better_compact.core.layout import Extra, Joined, Layout, Note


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
