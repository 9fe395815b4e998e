"""A plan in the making: what it is asked to achieve, and what it must leave."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate

from better_compact.core.history import NOTICE_TOPIC, History, Item, Kind, Payload, Verb
from better_compact.core.plan import Edit, Fold, Plan, Stage, sizes_under
from better_compact.core.text import base_name, one_line, ref_of, to_bytes

# What each item is to a cut: something that stays, or Work.

RECORD_LINE = re.compile(r"^\[Archive record of \d+ earlier steps?: (bc:\d{18})\]$", re.MULTILINE)

_MOST_STANDING, _STANDING_SHARE = 25_000, 0.25
_MOST_REMINDERS, _REMINDERS_SHARE = 6_000, 0.05
_LONGEST_QUESTION, _QUESTION_SHARE = 1_000, 0.1
_SKILL_NAME = re.compile(r'Base directory for this skill: (.+)|<skill>\n<name>([^<]+)|<skill name="([^"]+)')
_INSTRUCTS = re.compile(r"Contents of [^\n]{1,500}\.md|AGENTS\.md|[Tt]he user (?:has )?sent|while you were working")
_ATTACHED = re.compile(r'(?:<system-reminder>\n)?Called the Read tool with the following input: \{"\w+": ?"([^"]+)"')


class Rank(IntEnum):
    FIXED = 0
    """Instructions, the latest todo state, and what is pinned."""
    CONVERSATION = 1
    STANDING = 2
    """Skills in use, the approved plan, attachments and reminders, within their budgets."""
    WORK = 3


class Ranking:
    def __init__(
        self,
        history: History,
        sizes: Sequence[int],
        tail: int,
        limit: int,
        pins: Collection[str],
        keep_words: Collection[str],
        recent_tools: int,
    ) -> None:
        """`sizes` are under the previous plan, so what has left has none."""
        self._history, self._sizes = history, sizes
        self._in_view = [(index, history.items[index]) for index, size in enumerate(sizes) if size]
        self._ranks = {index: _usual_rank(history, item) for index, item in self._in_view}
        self.superseded: set[int] = set()
        """Skill text and reminders of which there is a newer copy."""
        self.riders = self._newest_riders()
        """By item, the person's words and rules that must outlast its result."""
        self._keep_todo_state()
        self._keep_reminders(min(_MOST_REMINDERS, limit * _REMINDERS_SHARE))
        self._keep_standing(min(_MOST_STANDING, limit * _STANDING_SHARE))
        self._keep_what_was_named(keep_words, tail, recent_tools / 2)
        self.kept_steps = self._steps_with_words(min(_LONGEST_QUESTION, limit * _QUESTION_SHARE))
        for index, item in self._in_view if pins else ():
            if (
                item.ref in pins
                or item.body.ref in pins
                or (item.kind is Kind.EVENT and is_pinned(name_of(item), pins))
            ):
                self._ranks[index] = Rank.FIXED
        self.kept_steps.update(
            item.step for index, item in self._in_view if item.step is not None and self._ranks[index] < Rank.WORK
        )

    def __getitem__(self, index: int) -> Rank:
        return self._ranks.get(index, Rank.WORK)

    def _newest_riders(self) -> dict[int, list[str]]:
        newest = {rider: index for index, item in enumerate(self._history.items) for rider in item.action.riders}
        riders: dict[int, list[str]] = {}
        for rider, index in newest.items():
            riders.setdefault(index, []).append(rider)
        return riders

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
                or _INSTRUCTS.search(item.part.text, 0, 1_000)
                or (not name_of(item) and (room := room - self._sizes[index]) >= 0)
            ):
                self._ranks[index] = Rank.STANDING
            seen.add(topic)

    def _keep_standing(self, room: float) -> None:
        seen = set()
        for index, item in reversed(self._in_view):
            if self._ranks[index] is not Rank.WORK or index in self.superseded:
                continue
            if (name := self._standing_name(index, item)) is None:
                continue
            if name in seen:
                self.superseded.update([index] if item.kind is Kind.SKILL or item.action.verb is Verb.SKILL else [])
            elif self._sizes[index] <= room:
                self._ranks[index], room = Rank.STANDING, room - self._sizes[index]
            seen.add(name)

    def _standing_name(self, index: int, item: Item) -> object:
        verb = item.action.verb
        if item.kind is Kind.CALL:
            # Claude Code's call only launches a skill, whose text follows by itself.
            is_text = verb is Verb.SKILL and item.body.tokens > 40
            return (verb, name_of(item)) if (is_text or verb is Verb.PLAN) and item.result and not item.failed else None
        if item.kind is Kind.SKILL:
            return Verb.SKILL, name_of(item) or item.ref
        if item.kind not in (Kind.EVENT, Kind.REMINDER):
            return None
        # The text of a file that was attached follows the line that names it.
        follows_name = index > 0 and _ATTACHED.match(self._history.items[index - 1].part.text)
        return item.ref if item.part.attachments or name_of(item) or follows_name else None

    def _keep_what_was_named(self, words: Collection[str], tail: int, room: float) -> None:
        for index, item in reversed(self._in_view) if words else ():
            fits = index < tail and item.result and item.tokens == self._sizes[index] <= room
            if fits and self._ranks[index] is Rank.WORK and any(map(item.content.lower().__contains__, words)):
                self._ranks[index], room = Rank.STANDING, room - item.tokens

    def _steps_with_words(self, longest: float) -> set[int]:
        """A step stays for the person's words in it. Where its calls are long, a record quotes the words instead."""
        steps = set()
        for index, item in self._in_view:
            if item.step is None or not (item.action.quotes_person or index in self.riders):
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
    return item.kind in (Kind.RECORD, Kind.EVENT) and RECORD_LINE.match(item.part.text) is not None


def is_pinned(path: str, pins: Collection[str]) -> bool:
    return any(path == pin or path.replace("\\", "/").endswith(f"/{pin.removeprefix('./')}") for pin in pins)


def name_of(item: Item) -> str:
    """Of a skill or an attached file. Empty where it has none."""
    if item.kind is Kind.CALL:
        return item.action.subject
    if item.kind in (Kind.SKILL, Kind.EVENT) and item.part.name:
        return one_line(item.part.name, 200)
    found = (_SKILL_NAME if item.kind is Kind.SKILL else _ATTACHED).match(item.part.text)
    name = "".join(found.groups("")) if found else ""
    return one_line(base_name(name.rstrip("/")) if item.kind is Kind.SKILL else name, 200)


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


# A plan in the making, and what it is asked to achieve.


@dataclass(frozen=True, kw_only=True)
class Goal:
    """Sizes are estimated tokens of messages. The system prompt and tools are already taken off."""

    target: int
    ceiling: int
    """Above this even the raw tail gives way."""
    limit: int
    """Above this the conversation does."""
    window: int
    tail: int
    recent_tools: int
    least_kept: int
    """Room for findings and files in work, even where the conversation has taken all of the target."""
    most_kept: int
    drops_all_work: bool = False
    """Whether the Work goes even below the target."""
    may_fold: bool = True
    """Whether steps may leave. If not, every message stays."""
    unseen_reasoning: int = 0
    """What a block of reasoning takes beyond the text that it shows."""
    binds_reasoning: bool = False
    """Whether the model refuses reasoning that is older than an edit."""
    must_change: bool = False
    """Whether a new plan is needed even below the target."""
    payload: Payload | None = None
    """With one, only attachments go."""
    summary_room: int = 0
    """Left free when folding, for a side model's summaries."""
    off_topic: frozenset[int] = frozenset()
    """Items that relevance filtering leaves out of the records. They are archived and listed all the same."""
    keep_words: frozenset[str] = frozenset()
    """Lower-case words from the person's instructions. The newest tool traffic that mentions them stays."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """What the person pinned: refs with their archived text, and names of files with none."""


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What the ladder is told of the world outside."""

    format: str
    window: int
    transcript: str
    way_back: str
    """How the model recalls a ref in this host, as the end of "To get any of it back, ..."."""
    original: Callable[[Item], Item] = lambda item: item
    """An item as it was before an earlier compaction rewrote it into a stub."""


class Draft:
    """It starts from the previous plan, and only ever takes more of the history away."""

    def __init__(self, history: History, goal: Goal, surroundings: Surroundings, previous: Plan | None) -> None:
        self.history, self.items, self.goal, self.surroundings = history, history.items, goal, surroundings
        self.edits = {edit.item: edit for edit in previous.edits} if previous else {}
        self.folds = list(previous.folds) if previous else []
        self.folded = {index for fold in self.folds for index in fold.items}
        self.sizes = sizes_under(history, previous)
        for index in history.thoughts if goal.unseen_reasoning else ():
            self.sizes[index] += goal.unseen_reasoning if self.sizes[index] else 0
        self.tokens = sum(self.sizes) + sum(fold.tokens for fold in self.folds)
        """With the room that is set aside for the notice."""
        self.tail = max(self._find_tail(), previous.tail if previous else 0)
        self.target = 0 if goal.drops_all_work else goal.target
        self.freed = Counter[Stage]()
        self.listings: dict[str, str] = {}
        """Lists of refs that the plan's records point to. They are archived with the items."""
        self._quoted: dict[int, int] = {}

    @property
    def excess(self) -> int:
        return self.tokens - self.target

    @cached_property
    def ranks(self) -> Ranking:
        goal = self.goal
        return Ranking(self.history, self.sizes, self.tail, goal.limit, goal.pins, goal.keep_words, goal.recent_tools)

    @cached_property
    def ages(self) -> list[int]:
        """For each item, the tokens of raw history after it. That measures work done since, which time does not."""
        ends = list(accumulate(item.tokens for item in self.items))
        return [ends[-1] - end for end in ends]

    def original(self, index: int) -> Item:
        return self.surroundings.original(self.items[index])

    def old_work(self, *kinds: Kind) -> Iterator[int]:
        """Work of these kinds that is before the tail and still in view. Oldest first."""
        for index in range(self.tail):
            if self.sizes[index] and self.items[index].kind in kinds and self.ranks[index] is Rank.WORK:
                yield index

    def shows_content(self, index: int) -> bool:
        return index not in self.folded and (index not in self.edits or self.edits[index].partial)

    def shows_file(self, index: int) -> bool:
        """Whether what the item read or wrote is still in view. A stub leaves what a call wrote."""
        item, edit = self.items[index], self.edits.get(index)
        if index in self.folded or item.kind is not Kind.CALL:
            return False
        return not (edit and edit.omitted) if item.action.edits else edit is None and self.original(index) is item

    def quote(self, tokens_by_item: Mapping[int, int]) -> None:
        """The notice will take these many tokens of each item, once it has left the view."""
        self.tokens += sum(tokens for index, tokens in tokens_by_item.items() if not self.shows_file(index))
        self._quoted = {index: tokens for index, tokens in tokens_by_item.items() if self.shows_file(index)}

    def apply(self, edit: Edit, stage: Stage) -> None:
        """Take the edit, unless it would free nothing or the item may leave only with its step."""
        index, item = edit.item, self.items[edit.item]
        quoted = 0 if item.action.edits else self._quoted.get(index, 0)
        saved = self.sizes[index] - edit.tokens - quoted
        # Version 1 left arguments out of calls. Such a call leaves with its step, and never comes back whole.
        is_partial = index in self.edits and bool(self.edits[index].omitted)
        if saved <= 0 or item.part.bound or is_partial or (edit.text is not None and self.original(index) is not item):
            return
        if quoted:
            del self._quoted[index]
        self.edits[index], self.sizes[index] = edit, edit.tokens
        self._free(saved, stage)

    def remove(self, index: int, stage: Stage) -> None:
        self.apply(Edit(index, self.items[index].ref, None, (), 0), stage)

    def fold(self, fold: Fold, absorbed: list[Fold], listing: str | None, stage: Stage) -> None:
        """Put `fold` in the place of its items and of the folds that it absorbs, unless that would free nothing."""
        fresh = [index for index in fold.items if index not in self.folded]
        saved = sum(self.sizes[index] for index in fresh) + sum(old.tokens for old in absorbed) - fold.tokens
        if saved <= 0:
            return
        for index in fresh:
            saved -= self._quoted.pop(index, 0)
            self.sizes[index] = 0
            self.edits.pop(index, None)
        self.folded.update(fresh)
        gone = {old.items[0] for old in absorbed}
        self.folds = sorted([*(old for old in self.folds if old.items[0] not in gone), fold])
        if listing:
            self.archive(listing)
        self._free(saved, stage)

    def archive(self, listing: str) -> str:
        ref = ref_of(to_bytes(listing))
        self.listings[ref] = listing
        return ref

    def _free(self, saved: int, stage: Stage) -> None:
        self.tokens -= saved
        self.freed[stage] += max(saved, 1)

    def _find_tail(self) -> int:
        """The oldest step from which everything fits the tail's budget. The newest step always counts."""
        steps = list(self.history.steps)
        if not steps:
            newest = self.items[-1].place.message
            return next(at for at, item in enumerate(self.items) if item.place.message == newest)
        tail, size, stop = steps[-1], 0, len(self.items)
        for start in reversed(steps):
            size += sum(self.sizes[start:stop])
            if size > self.goal.tail:
                break
            tail = stop = start
        return tail
