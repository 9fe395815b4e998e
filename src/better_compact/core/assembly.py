"""Joins parts into items and steps, one native message at a time."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from better_compact.core.history import ASSISTANT_KINDS, Flaws, History, Interpreter, Item, Kind, Part, Place
from better_compact.core.rules import Rule

UNSEEN_ID = "\0"
"""The id of a call that is given only by reference. It takes a result that no other call claims."""
_ON_REASONING = Rule.REASONING_BINDS_PREFIX | Rule.REASONING_STAYS_WITH_REPLY


class Assembler:
    def __init__(self, interpret: Interpreter, rules: Rule, *, joins_replies: bool) -> None:
        self._interpret, self._rules, self._joins_replies = interpret, rules, joins_replies
        self._items: list[Item] = []
        self._tokens = 0
        self._thoughts: list[int] = []
        self._digests: dict[int, str] = {}
        self._unchanged = 0
        """How many items still stand as they did in the last history."""
        self._messages = 0
        self._checkpoint = 0
        self._reply = self._step = self._reply_message = -1
        self._replying = self._awaiting_results = self._has_served = False
        self._open_calls: dict[str, deque[int]] = {}
        self._unanswered: dict[int, None] = {}
        self._reply_of_id: dict[str, int] = {}
        self._first_of_tie: dict[str, int] = {}
        self._held: dict[int, Part] = {}
        """Parts that await their result, as they were before they were pinned for it."""
        self._leading: int | None = None
        self._blanks: list[Place] = []
        self._orphans: list[int] = []
        self._displaced: list[int] = []
        self._repeated: list[int] = []
        self._stranded: list[int] = []
        self._late: list[tuple[int, int]] = []

    def add(self, parts: Sequence[Part]) -> None:
        for position, part in enumerate(parts):
            place = Place(self._messages, position)
            if part.kind is Kind.BLANK:
                self._blanks += [] if part.pinned else [place]
                continue
            if part.checkpoint:
                self._ignore_all_so_far()
            self._check_leading(part)
            self._tokens += part.tokens
            if part.kind in ASSISTANT_KINDS:
                self._add_to_reply(self._under_rules(part), place)
            elif part.kind is Kind.RESULT:
                self._answer(part, place)
            else:
                self._add_alone(part, place)
        self._messages += 1

    def history(self) -> History:
        # Calls that end the history are still running, not unanswered.
        running = self._reply if self._replying else None
        flaws = Flaws(
            blanks=tuple(self._blanks),
            orphans=tuple(self._orphans),
            unanswered=tuple(index for index in self._unanswered if self._items[index].reply != running),
            displaced=tuple(self._displaced),
            repeated=tuple(self._repeated),
            stranded=tuple(self._stranded),
            late=tuple(self._late),
        )
        # A copy, since another thread may be hashing the last history.
        known = self._digests.copy().items()
        self._digests = {stop: digest for stop, digest in known if stop <= self._unchanged}
        self._unchanged = len(self._items)
        return History(tuple(self._items), flaws, self._tokens, self._digests, self._checkpoint, tuple(self._thoughts))

    def _under_rules(self, part: Part) -> Part:
        """A rule on reasoning overrides what the format took it for."""
        if part.kind is not Kind.REASONING or not self._rules & _ON_REASONING:
            return part
        bound = Rule.REASONING_STAYS_WITH_REPLY in self._rules
        return part if part.bound == bound else replace(part, bound=bound)

    def _add_alone(self, part: Part, place: Place) -> None:
        self._replying = self._awaiting_results = False
        self._items.append(Item(part, place, None, self._interpret))

    def _add_to_reply(self, part: Part, place: Place) -> None:
        index = len(self._items)
        if place.message != self._reply_message and not (self._replying and self._joins_replies):
            if self._has_served:
                self._set_final_words_apart()
            self._reply = self._step = index
            self._has_served = False
        self._reply_message = place.message
        self._replying = self._awaiting_results = True
        self._has_served |= part.served
        if part.tie:
            self._tie(part, index)
        if part.awaits:
            self._held[index], part = part, replace(part, pinned=True)
        self._items.append(Item(part, place, self._step, self._interpret, reply=self._reply))
        if part.kind is Kind.CALL:
            self._open(part, index)
        elif part.kind is Kind.REASONING and not part.ignored:
            self._thoughts.append(index)

    def _open(self, call: Part, index: int) -> None:
        earlier = self._reply_of_id.get(call.call_id)
        if earlier != self._reply:
            self._open_calls.pop(call.call_id, None)
        self._reply_of_id[call.call_id] = self._reply
        self._open_calls.setdefault(call.call_id, deque()).append(index)
        if call.call_id == UNSEEN_ID:
            return
        if earlier == self._reply or (earlier is not None and Rule.UNIQUE_CALL_IDS in self._rules):
            self._repeated.append(index)
        if not call.awaits and Rule.CALLS_ARE_ANSWERED in self._rules:
            self._unanswered[index] = None

    def _answer(self, result: Part, place: Place) -> None:
        call_id = result.call_id if result.call_id in self._open_calls else UNSEEN_ID
        if not (waiting := self._open_calls.get(call_id)):
            self._orphans.append(len(self._items))
            self._add_alone(result, place)
            return
        index = waiting.popleft()
        if not waiting:
            del self._open_calls[call_id]
        self._unanswered.pop(index, None)
        self._release(index)
        call = self._items[index]
        self._replying = False
        if call.reply != self._reply or not self._awaiting_results:
            if call.part.awaits:
                # It is news, however old its call, and the plans made meanwhile must still fit.
                self._late.append((index, len(self._items)))
                self._items.append(Item(result, place, None, self._interpret))
                return
            if Rule.RESULTS_FOLLOW_CALLS in self._rules:
                self._displaced.append(index)
        self._unchanged = min(self._unchanged, index)
        self._items[index] = Item(call.part, call.place, call.step, self._interpret, result, place, call.reply)

    def _release(self, index: int) -> None:
        if (part := self._held.pop(index, None)) and index >= self._checkpoint:
            self._items[index] = replace(self._items[index], part=part)

    def _tie(self, part: Part, index: int) -> None:
        """Make one step of all replies since the first part with this tie."""
        first = self._first_of_tie.setdefault(part.tie, index)
        if first == index:
            return
        if part.served:
            del self._first_of_tie[part.tie]
            self._release(first)
        if (step := self._items[first].step) is not None and step != self._step:
            self._step = step
            self._give_step(range(step, index), step)

    def _set_final_words_apart(self) -> None:
        """A turn can be one reply. What it says after its last tool is a step by itself, so that it can stay."""
        reply = [at for at in range(self._reply, len(self._items)) if self._items[at].reply == self._reply]
        parts = [self._items[at].part for at in reply]
        start = max(position for position, part in enumerate(parts) if part.served) + 1
        if start == len(parts) or any(part.kind is Kind.CALL for part in parts):
            return
        # OpenAI's message needs the reasoning that last preceded it.
        has_reasoning = any(part.kind is Kind.REASONING and part.bound for part in parts[:start])
        if parts[start].kind is Kind.REASONING or not has_reasoning:
            self._give_step(reply[start:], reply[start])

    def _give_step(self, indexes: Sequence[int], step: int) -> None:
        for index in indexes:
            if self._items[index].step not in (None, step):
                self._items[index] = replace(self._items[index], step=step)

    def _ignore_all_so_far(self) -> None:
        for index in range(self._checkpoint, len(self._items)):
            item = self._items[index]
            part, result = (each and replace(each, ignored=True, pinned=True) for each in (item.part, item.result))
            self._items[index] = replace(item, part=part or item.part, result=result)
        self._checkpoint, self._tokens, self._thoughts = len(self._items), 0, []

    def _check_leading(self, part: Part) -> None:
        """Instructions that open the history lead nothing."""
        if self._leading is not None and part.kind not in ASSISTANT_KINDS:
            self._stranded.append(self._leading)
        has_begun = part.leads_reply and any(not item.part.leads_reply for item in self._items)
        self._leading = len(self._items) if has_begun else None
