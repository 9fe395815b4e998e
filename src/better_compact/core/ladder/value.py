"""How much the work still needs each old piece of the history.

An agent mostly goes back to text that it wrote itself, then to files that it is changing, and seldom to anything else.
"""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from better_compact.core.history import Item, Kind, Verb
from better_compact.core.ladder.draft import Draft

_WRITTEN = 24.0
_UNSETTLED = 24.0
"""An unresolved error, the latest test outcome, or the latest plan."""
_NEWEST_VIEW = 8.0
_OLDER_VIEW = 4.0
_OTHER_READ = 1.0
_OUTPUT = 0.4
_IN_USE_PER_TOKEN = 1.5
"""Reads since the last change or prompt are what the next edit is made from, whatever their size."""

_HALF_LIFE = 50_000
"""Tokens of later work that halve an item's worth. As many since its file was last changed halve it again."""
_NARRATION_TOKENS = 40
"""What stays in view along with a call."""
_LEAST_NEEDED = 0.04
"""Worth per token below which whole traffic gives way to its stub before any step is folded."""


class Ranking(NamedTuple):
    """Old tool traffic that still shows its content, least valuable for its size first."""

    all: list[int]
    needed: list[int]
    """The end of `all` that the work is likely to go back to."""


def rank(draft: Draft) -> Ranking:
    items, words = draft.items, draft.goal.keep_words
    work = _Work(draft)

    def merit(index: int) -> tuple[bool, float]:
        asked_for = bool(words) and any(map(items[index].content.lower().__contains__, words))
        return asked_for, work.worth(index) / (draft.sizes[index] + _NARRATION_TOKENS)

    traffic = (index for index in draft.old(Kind.CALL, Kind.EVENT, Kind.RESULT) if draft.shows_content(index))
    merits = {index: merit(index) for index in traffic if items[index].kind is not Kind.CALL or items[index].result}
    ranked = sorted(merits, key=merits.__getitem__)
    return Ranking(ranked, [index for index in ranked if merits[index] >= (False, _LEAST_NEEDED)])


def reply_under_discussion(draft: Draft) -> list[int]:
    """The assistant's words just before the latest prompt. Without them, "yes, do the second" means nothing."""
    items = draft.items
    prompt = next((at for at in reversed(range(len(items))) if items[at].kind is Kind.PROMPT), 0)
    step = next((item.step for item in reversed(items[:prompt]) if item.step is not None), None)
    if step is None or step >= draft.tail:
        return []
    return [at for at in draft.history.steps[step] if items[at].kind is Kind.SPEECH and draft.sizes[at]]


class _Work:
    """Where the work stands at the end of the history."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._last_change: dict[str, int] = {}
        self._last_read: dict[str, int] = {}
        self._preparing_since = 0
        latest: dict[Verb, int] = {}
        for index, item in enumerate(draft.items):
            action = item.action
            if item.kind is Kind.PROMPT or action.changes:
                self._preparing_since = index
            if action.verb in (Verb.TEST, Verb.PLAN) and item.result:
                latest[action.verb] = index
            for path in action.changes:
                self._last_change[path] = index
            for read in action.reads:
                self._last_read[read.path] = index
        self._unsettled = {*latest.values(), *unresolved_failures(draft.items)}

    def worth(self, index: int) -> float:
        item, ages, size = self._draft.items[index], self._draft.ages, self._draft.sizes[index]
        action = item.action
        changed = max((self._last_change.get(path, -1) for path in action.paths), default=-1)
        fading: float = 0.5 ** ((ages[index] + ages[max(index, changed)]) / _HALF_LIFE)
        if action.reads and index > self._preparing_since:
            return _IN_USE_PER_TOKEN * fading * size
        if action.changes and not item.failed:
            weight, size = _WRITTEN, _written_tokens(item)
        elif index in self._unsettled:
            weight = _UNSETTLED
        elif action.reads and changed >= 0:
            is_newest = any(self._last_read.get(path) == index for path in action.paths)
            weight = _NEWEST_VIEW if is_newest else _OLDER_VIEW
        else:
            weight = _OTHER_READ if action.reads or action.verb is Verb.OTHER else _OUTPUT
        # Twice the text is not needed twice as often.
        return weight * fading * sqrt(size)


def _written_tokens(item: Item) -> int:
    return max((size for key, size in item.part.argument_tokens.items() if key not in item.action.spent), default=0)


# Which failed calls still stand.


def unresolved_failures(items: Sequence[Item]) -> list[int]:
    """Calls that failed and were the last attempt at their task, newest first."""
    last_attempts = {attempt_of(item): index for index, item in enumerate(items) if item.result}
    return sorted((index for index in last_attempts.values() if items[index].failed), reverse=True)


def attempt_of(call: Item) -> tuple[str, str]:
    """What a call set out to do. A command that is tried again often differs in its later words."""
    action = call.action
    if action.verb is Verb.RUN:
        command = action.subject[:200]
        command = command.partition("&&")[2] if command.startswith("cd ") and "&&" in command else command
        return action.verb, " ".join(command.split(maxsplit=2)[:2])
    return (call.part.name if action.verb is Verb.OTHER else action.verb), action.subject
