"""What each item is to a cut: something that stays, or Work."""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum

from better_compact.core.history import NOTICE_TOPIC, History, Item, Kind, Verb
from better_compact.core.text import base_name, one_line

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
