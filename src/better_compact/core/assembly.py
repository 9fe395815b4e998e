"""Joins parts into items and steps, one native message at a time."""

from collections import deque
from collections.abc import Sequence

from better_compact.core.history import ASSISTANT_KINDS, Flaws, History, Interpreter, Item, Kind, Part, Place


class Assembler:
    def __init__(self, interpret: Interpreter, *, joins_replies: bool, unique_call_ids: bool) -> None:
        self._interpret = interpret
        self._joins_replies = joins_replies
        self._unique_call_ids = unique_call_ids
        self._items: list[Item] = []
        self._tokens = 0
        self._digests: dict[int, str] = {}
        self._unchanged = 0
        """How many items still stand as they did in the last history."""
        self._messages = 0
        self._step = -1
        self._step_message = -1
        self._replying = False
        self._awaiting_results = False
        self._open_calls: dict[str, deque[int]] = {}
        self._unanswered: dict[int, None] = {}
        self._step_of_id: dict[str, int] = {}
        self._blanks: list[Place] = []
        self._orphans: list[int] = []
        self._displaced: list[int] = []
        self._repeated: list[int] = []

    def add(self, parts: Sequence[Part]) -> None:
        for position, part in enumerate(parts):
            place = Place(self._messages, position)
            if part.kind is Kind.BLANK:
                self._blanks.append(place)
                continue
            self._tokens += part.tokens
            if part.kind in ASSISTANT_KINDS:
                self._add_to_reply(part, place)
            elif part.kind is Kind.RESULT and part.call_id in self._open_calls:
                self._answer(part, place)
            else:
                if part.kind is Kind.RESULT:
                    self._orphans.append(len(self._items))
                self._replying = self._awaiting_results = False
                self._items.append(Item(part, place, None, self._interpret))
        self._messages += 1

    def history(self) -> History:
        # Calls that end the history are still running, not unanswered.
        running = self._step if self._replying else None
        flaws = Flaws(
            blanks=tuple(self._blanks),
            orphans=tuple(self._orphans),
            unanswered=tuple(index for index in self._unanswered if self._items[index].step != running),
            displaced=tuple(self._displaced),
            repeated=tuple(self._repeated),
        )
        # A copy, since another thread may be hashing the last history.
        known = self._digests.copy().items()
        self._digests = {stop: digest for stop, digest in known if stop <= self._unchanged}
        self._unchanged = len(self._items)
        return History(tuple(self._items), flaws, self._tokens, self._digests)

    def _add_to_reply(self, part: Part, place: Place) -> None:
        index = len(self._items)
        if place.message != self._step_message and not (self._replying and self._joins_replies):
            self._step = index
        self._step_message = place.message
        self._replying = self._awaiting_results = True
        self._items.append(Item(part, place, self._step, self._interpret))
        if part.kind is not Kind.CALL:
            return
        earlier_step = self._step_of_id.get(part.call_id)
        if earlier_step == self._step or (earlier_step is not None and self._unique_call_ids):
            self._repeated.append(index)
        if earlier_step != self._step:
            self._open_calls.pop(part.call_id, None)
        self._step_of_id[part.call_id] = self._step
        self._open_calls.setdefault(part.call_id, deque()).append(index)
        self._unanswered[index] = None

    def _answer(self, result: Part, place: Place) -> None:
        waiting = self._open_calls[result.call_id]
        index = waiting.popleft()
        if not waiting:
            del self._open_calls[result.call_id]
        del self._unanswered[index]
        call = self._items[index]
        if call.step != self._step or not self._awaiting_results:
            self._displaced.append(index)
        self._replying = False
        self._unchanged = min(self._unchanged, index)
        self._items[index] = Item(call.part, call.place, call.step, self._interpret, result, place)
