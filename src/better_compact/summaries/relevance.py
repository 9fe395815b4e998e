"""Grades how much each group bears on the present task. In doubt, a group stays."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from better_compact.core.actions import Verb
from better_compact.core.history import History, Item, Kind
from better_compact.core.terms import distinct_terms_in
from better_compact.core.text import to_bytes
from better_compact.errors import InvalidInput
from better_compact.summaries import prompts
from better_compact.summaries.exchange import SummaryError
from better_compact.summaries.prompts import Rejected, ends_of, limits_for
from better_compact.summaries.summarizer import Asker, run_each

_BATCH = 20
_EXCERPT_TOKENS = 300
_GRADE = re.compile(
    r"^[^\w\n]{0,8}(?:part )?(\d{1,3})[*_]{0,2}[:=][ *_]{0,4}(0(?:\.\d+)?|1(?:\.0+)?)(?![\w.,/%])", re.I | re.M
)

Group = list[int]

_INSTRUCTING_KINDS = frozenset({Kind.SYSTEM, Kind.PROMPT, Kind.REMINDER, Kind.SKILL, Kind.RECORD})
_LABELS = {
    Kind.SYSTEM: "instructions",
    Kind.PROMPT: "user",
    Kind.SPEECH: "assistant",
    Kind.REASONING: "assistant's reasoning",
    Kind.CALL: "tool call",
}
_TASK_PROMPTS = 3
"""The last prompt alone may be "go on"."""

_HALF_WAY = 0.6
"""Times the root of the task's weight, this is the weight of shared words that scores 0.5."""


def is_threshold(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1


def checked_threshold(value: float) -> float:
    if not is_threshold(value):
        raise InvalidInput(f"The relevance threshold must be a number from 0 to 1, not {value!r}.")
    return value


def scores(task: str, texts: Sequence[str], asker: Asker | None) -> list[float]:
    """From 0 to 1. What a side model fails to grade scores 1."""
    if asker is None or not task.strip():
        return lexical_scores(task, texts)
    limits = limits_for(asker.window, _BATCH * 10, asker.summarizer.effort)
    task, size = ends_of(task, limits.task), max(min(_BATCH, limits.input // (_EXCERPT_TOKENS + 20)), 1)

    def grade(batch: Sequence[str]) -> list[float]:
        prompt = prompts.grading_prompt(task, [ends_of(text, _EXCERPT_TOKENS) for text in batch])
        try:
            grades = _grades_in(asker.ask(prompts.GRADING_SYSTEM, prompt, limits.reply, _with_grades))
        except (Rejected, SummaryError):
            grades = {}
        return [grades.get(number, 1.0) for number in range(1, len(batch) + 1)]

    batches = [texts[at : at + size] for at in range(0, len(texts), size)]
    return [score for batch in run_each(grade, batches, asker.concurrency) for score in batch]


def verdicts(
    history: History, groups: Sequence[Group], texts: Sequence[str], task: str, threshold: float, asker: Asker | None
) -> list[bool]:
    """Whether each group stays. The latest does, and those that hold instructions."""
    graded = [at for at, group in enumerate(groups[:-1]) if threshold and not always_stays(history, group)]
    found = dict(zip(graded, scores(task, [texts[at] for at in graded], asker), strict=True))
    return [found.get(at, 1.0) >= threshold for at in range(len(groups))]


def _grades_in(reply: str) -> dict[int, float]:
    return {int(number): float(grade) for number, grade in _GRADE.findall(reply)}


def _with_grades(reply: str) -> str:
    if not _grades_in(reply):
        raise Rejected("held no grades")
    return reply


# The units that are graded and summarized: a model reply with the output of its calls, or a message of its own.


def groups_of(history: History, indexes: Iterable[int]) -> list[Group]:
    """No two groups share a native message, so leaving one out parts no call from its result."""
    groups: list[Group] = []
    step, last_message = None, -1
    for index in indexes:
        item = history.items[index]
        if item.place.message > last_message and (item.step is None or item.step != step):
            groups.append([])
        groups[-1].append(index)
        step, last_message = item.step, max(last_message, (item.result_place or item.place).message)
    return groups


def always_stays(history: History, group: Group) -> bool:
    return any(_instructs(history.items[index]) for index in group)


def text_of(history: History, group: Group, content: Callable[[Item], str] = lambda item: item.content) -> str:
    items = map(history.items.__getitem__, group)
    # Only what is readable of reasoning: its signature or its encrypted form says nothing.
    texts = ((item.kind, item.part.text if item.kind is Kind.REASONING else content(item)) for item in items)
    return "\n".join(f"[{_LABELS.get(kind, kind)}] {text}" for kind, text in texts if text)


def present_task(history: History) -> str:
    prompts = (item.part.text for item in reversed(history.items) if item.kind is Kind.PROMPT)
    return "\n".join(reversed(list(islice(prompts, _TASK_PROMPTS))))


def prompts_behind(history: History, indexes: Sequence[int]) -> list[Item]:
    """The prompt that these items answer, and those typed among them."""
    items = history.items
    start = next((at for at in range(indexes[0], -1, -1) if items[at].kind is Kind.PROMPT), 0)
    return [item for item in items[start : indexes[-1]] if item.kind is Kind.PROMPT]


def _instructs(item: Item) -> bool:
    return item.kind in _INSTRUCTING_KINDS or item.action.verb in (Verb.SKILL, Verb.TODO) or item.body.pinned


# Scores relevance with no model, by the words that a text shares with the task.


def lexical_scores(task: str, texts: Sequence[str]) -> list[float]:
    """From 0, for no shared word, towards 1. With no telling word in the task, nothing can be ruled out."""
    wanted = distinct_terms_in(to_bytes(task))
    if not wanted:
        return [1.0] * len(texts)
    shared = [wanted & distinct_terms_in(to_bytes(text)) for text in texts]
    holding = Counter(term for terms in shared for term in terms)
    # A word that is everywhere tells half as much as one that is in a single text.
    weights = {term: 1 - 0.5 * max(holding[term] - 1, 0) / max(len(texts) - 1, 1) for term in wanted}
    half_way = _HALF_WAY * math.sqrt(math.fsum(weights.values()))
    return [1 - 2 ** (-math.fsum(weights[term] for term in terms) / half_way) for terms in shared]
