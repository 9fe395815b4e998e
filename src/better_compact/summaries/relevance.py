"""Grades how much each group bears on the present task. In doubt, a group stays."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from better_compact.core.history import History
from better_compact.core.terms import distinct_terms_in
from better_compact.core.text import to_bytes
from better_compact.errors import InvalidInput
from better_compact.summaries import prompts
from better_compact.summaries.exchange import Rejected, SummaryError
from better_compact.summaries.groups import Group, always_stays
from better_compact.summaries.limits import ends_of, limits_for
from better_compact.summaries.summarizer import Asker, run_each

_BATCH = 20
_EXCERPT_TOKENS = 300
_GRADE = re.compile(
    r"^[^\w\n]{0,8}(?:part )?(\d{1,3})[*_]{0,2}[:=][ *_]{0,4}(0(?:\.\d+)?|1(?:\.0+)?)(?![\w.,/%])", re.I | re.M
)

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


def lexical_scores(task: str, texts: Sequence[str]) -> list[float]:
    """With no model: from 0, for no shared word, towards 1. A task with no telling word rules nothing out."""
    wanted = distinct_terms_in(to_bytes(task))
    if not wanted:
        return [1.0] * len(texts)
    shared = [wanted & distinct_terms_in(to_bytes(text)) for text in texts]
    holding = Counter(term for terms in shared for term in terms)
    # A word that is everywhere tells half as much as one that is in a single text.
    weights = {term: 1 - 0.5 * max(holding[term] - 1, 0) / max(len(texts) - 1, 1) for term in wanted}
    half_way = _HALF_WAY * math.sqrt(math.fsum(weights.values()))
    return [1 - 2 ** (-math.fsum(weights[term] for term in terms) / half_way) for terms in shared]
