"""What each item is to a cut: something that stays, or Work."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.history import History, Item, Kind
from better_compact.core.ladder.goal import Goal
from better_compact.core.ladder.kept_results import KeptResults
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.paths import is_pinned
from better_compact.core.text import one_line
from better_compact.core.tokens import estimate_tokens
from better_compact.core.workspace import Workspace

_MOST_STANDING, _STANDING_SHARE = 25_000, 0.25
_MOST_REFETCHED, _REFETCHED_SHARE = 10_000, 0.1
_SHARE_OF_ALL = 0.4
"""Of the limit, what the task, skills, attachments, `keep` and refetches take together."""
_MOST_REMINDERS, _REMINDERS_SHARE = 6_000, 0.05
_MOST_PARTS = 30
"""Of a prompt with its pictures."""
_LONGEST_QUESTION, _QUESTION_SHARE = 1_000, 0.1
_MOST_UNCONFIRMED, _UNCONFIRMED_SHARE = 12_000, 0.15
_STUB_TOKENS = 50


class Rank(IntEnum):
    FIXED = 0
    """Instructions, the latest todo state, and what is pinned."""
    CONVERSATION = 1
    STANDING = 2
    """The task, skills in use, the approved plan, attachments, reminders and kept results, within their budgets."""
    WORK = 3


class Ranking:
    def __init__(
        self, history: History, sizes: Sequence[int], tail: int, goal: Goal, workspace: Workspace | None
    ) -> None:
        """`sizes` are under the previous plan, so what has left has none."""
        self._history, self._sizes = history, sizes
        limit, pins = goal.limit, goal.pins
        self._in_view = [(index, history.items[index]) for index, size in enumerate(sizes) if size]
        self._ranks = {index: _usual_rank(history, item) for index, item in self._in_view}
        self.superseded: set[int] = set()
        """Skill text and reminders of which there is a newer copy."""
        longest_call = min(_LONGEST_QUESTION, limit * _QUESTION_SHARE)
        self.injected = self._choose_injected(min(_MOST_UNCONFIRMED, limit * _UNCONFIRMED_SHARE), longest_call)
        """By item, the person's words and rules that must outlast its result."""
        self._keep_todo_state()
        self._keep_reminders(min(_MOST_REMINDERS, limit * _REMINDERS_SHARE))
        self.results = KeptResults(history, sizes, tail, goal, workspace)
        self._share_out(limit)
        self._keep_what_was_named(goal.instructions, tail, goal.recent_tools / 2)
        self.kept_steps = self._steps_with_words(longest_call)
        unmet = set(pins)
        for index, item in reversed(self._in_view) if pins else ():
            if not unmet.isdisjoint(refs_of(item)) or (item.kind is Kind.EVENT and is_pinned(name_of(item), pins)):
                self._ranks[index] = Rank.FIXED
                # One copy of a picture is enough.
                unmet.difference_update(each.ref for each in item.body.attachments if sizes[index] == item.tokens)
        self.kept_steps.update(
            item.step for index, item in self._in_view if item.step is not None and self._ranks[index] < Rank.WORK
        )

    def __getitem__(self, index: int) -> Rank:
        return self._ranks.get(index, Rank.WORK)

    def _choose_injected(self, room: float, longest_call: float) -> dict[int, list[str]]:
        """Any tool can print what only reads like the person's words. So the shortest of those stay, within `room`."""
        items = self._history.items
        newest = {text: index for index, item in enumerate(items) for text in item.action.injected}
        costs = {}
        for text, index in newest.items():
            call = min(items[index].part.tokens, int(longest_call))
            costs[text] = 0 if text == items[index].body.typed else estimate_tokens(text) + call + _STUB_TOKENS
        chosen = set()
        for text in sorted(costs, key=costs.__getitem__):
            room -= costs[text]
            if room >= 0:
                chosen.add(text)
        injected: dict[int, list[str]] = {}
        for text, index in newest.items():
            if text in chosen:
                injected.setdefault(index, []).append(text)
        return injected

    def _keep_todo_state(self) -> None:
        todos: dict[str, list[int]] = {}
        for index, item in self._in_view:
            if item.action.verb is Verb.TODO and not item.failed:
                task = item.action.subject
                todos[task] = [] if item.action.closes else [*todos.get(task, ()), index] if task else [index]
        self._ranks.update((index, Rank.FIXED) for indexes in todos.values() for index in indexes)

    def _keep_reminders(self, room: float) -> None:
        """Those that open the session or hold rules stay. Of the rest, which mostly tell news, the newest do."""
        first_step, seen = next(iter(self._history.steps), len(self._sizes)), {NOTICE_TOPIC}
        for index, item in reversed(self._in_view):
            if item.kind is not Kind.REMINDER:
                continue
            if (topic := item.part.name or item.ref) in seen:
                self.superseded.add(index)
            elif (
                item.part.name
                or index < first_step
                or item.part.instructs
                or (not name_of(item) and (room := room - self._sizes[index]) >= 0)
            ):
                self._ranks[index] = Rank.STANDING
            seen.add(topic)

    def _share_out(self, limit: int) -> None:
        standing, room = min(_MOST_STANDING, limit * _STANDING_SHARE), limit * _SHARE_OF_ALL
        for keep, most in (
            (self.results.keep_task, standing),
            (self._keep_standing, standing),
            (self.results.keep_listed, limit * _STANDING_SHARE),
            (self.results.keep_refetched, min(_MOST_REFETCHED, limit * _REFETCHED_SHARE)),
        ):
            room -= keep(min(most, room))
            self._ranks.update((index, min(self[index], Rank.STANDING)) for index in self.results.kept)

    def _keep_standing(self, most: float) -> float:
        """The newest come first, but what came with a prompt comes before the pictures that a loop sends."""
        seen, room = set(), most
        for index, item in sorted(self._in_view, key=lambda each: (self._is_a_loose_picture(each[0]), -each[0])):
            if self._ranks[index] is not Rank.WORK or index in self.superseded:
                continue
            if (name := self._standing_name(index, item)) is None:
                continue
            if name in seen:
                self.superseded.update([index] if item.kind is Kind.SKILL or item.action.verb is Verb.SKILL else [])
            elif self._sizes[index] <= room:
                self._ranks[index], room = Rank.STANDING, room - self._sizes[index]
            seen.add(name)
        return most - room

    def _is_a_loose_picture(self, index: int) -> bool:
        items = self._history.items
        if items[index].kind is not Kind.EVENT or not items[index].part.attachments:
            return False
        nearby = items[max(index - _MOST_PARTS, 0) : index + _MOST_PARTS]
        return not any(item.kind is Kind.PROMPT and item.place.message == items[index].place.message for item in nearby)

    def _standing_name(self, index: int, item: Item) -> object:
        verb = item.action.verb
        if item.kind is Kind.CALL:
            # Some calls only launch a skill, whose text follows by itself.
            is_text = verb is Verb.SKILL and item.body.tokens > 40
            return (verb, name_of(item)) if (is_text or verb is Verb.PLAN) and item.result and not item.failed else None
        if item.kind is Kind.SKILL:
            return Verb.SKILL, name_of(item) or item.ref
        if item.kind not in (Kind.EVENT, Kind.REMINDER):
            return None
        # The text of a file that was attached follows the line that names it.
        before = self._history.items[index - 1].part
        follows_name = index > 0 and before.subject and before.kind is not Kind.SKILL
        return item.ref if item.part.attachments or name_of(item) or follows_name else None

    def _keep_what_was_named(self, instructions: str, tail: int, room: float) -> None:
        if not instructions:
            return
        # Imported on use: few cuts come with instructions.
        from better_compact.core.mentions import most_about

        whole = {index: item for index, item in self._in_view if item.result and item.tokens == self._sizes[index]}
        for index in most_about(instructions, {index: item.content for index, item in whole.items()}):
            if index < tail and self._ranks[index] is Rank.WORK and self._sizes[index] <= room:
                self._ranks[index], room = Rank.STANDING, room - self._sizes[index]

    def _steps_with_words(self, longest: float) -> set[int]:
        """A step stays for the person's words in it. Where its calls are long, a record quotes the words instead."""
        steps = set()
        for index, item in self._in_view:
            if item.step is None or not (item.action.quotes_person or index in self.injected):
                continue
            if sum(each.part.tokens for each in self._members(item.step) if each.kind is Kind.CALL) <= longest:
                steps.add(item.step)
                if item.action.quotes_person:
                    self._ranks[index] = min(self._ranks[index], Rank.CONVERSATION)
        return steps

    def _members(self, step: int) -> Iterator[Item]:
        return map(self._history.items.__getitem__, self._history.steps[step])


def is_own_record(item: Item) -> bool:
    """One that an earlier compaction wrote into the history itself."""
    return item.kind in (Kind.RECORD, Kind.EVENT) and bool(markup.record_ref(item.part.text))


def refs_of(item: Item) -> set[str]:
    """All by which it can be pinned."""
    return {item.ref, item.body.ref, *(each.ref for each in item.body.attachments)}


def name_of(item: Item) -> str:
    """Of a skill or an attached file. Empty where it has none."""
    if item.kind is Kind.CALL:
        return item.action.subject
    if item.kind in (Kind.SKILL, Kind.EVENT) and item.part.name:
        return one_line(item.part.name, 200)
    return one_line(item.part.subject, 200)


def is_conversation(history: History, item: Item) -> bool:
    """What the person typed, and each turn's final reply."""
    if item.kind is Kind.SPEECH and item.step is not None:
        return not any(history.items[index].is_tool_traffic for index in history.steps[item.step])
    return (
        item.kind is Kind.PROMPT
        or item.action.verb is Verb.REPLY
        or (item.kind is Kind.RECORD and not is_own_record(item))
    )


def _usual_rank(history: History, item: Item) -> Rank:
    if item.kind is Kind.SYSTEM or item.part.pinned or item.body.pinned:
        return Rank.FIXED
    return Rank.CONVERSATION if is_conversation(history, item) else Rank.WORK
