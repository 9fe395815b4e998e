"""Relevance filtering by itself, for a program that makes no cut."""

from collections.abc import Sequence
from typing import Any

from better_compact.core.options import Preset
from better_compact.engine.summarizing import window_of_side_model
from better_compact.errors import InvalidInput
from better_compact.formats.detection import read_wire
from better_compact.summaries import relevance
from better_compact.summaries.exchange import Transport
from better_compact.summaries.groups import groups_of, present_task, text_of
from better_compact.summaries.spending import Spending
from better_compact.summaries.summarizer import Asker, SpendingTotal, Summarizer, as_summarizer


class RelevanceJudge:
    """Grades text against a task: by a side model where one is given, else by shared words. It stores nothing."""

    def __init__(self, summarizer: Summarizer | Transport | None = None, *, threshold: float = 0.5) -> None:
        self._summarizer = as_summarizer(summarizer)
        self._threshold = relevance.checked_threshold(threshold)
        self._spent = SpendingTotal()

    @property
    def spending(self) -> Spending:
        return self._spent.spending

    def score(self, texts: Sequence[str], task: str) -> list[float]:
        """For each text, from 0 (unrelated) to 1. One that the side model fails to grade scores 1."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in (*texts, task)):
            raise InvalidInput("Give a list of strings to score, and the task as a string.")
        return relevance.scores(task, texts, self._asker())

    def filter(self, messages: Sequence[Any], task: str | None = None, *, format: str | None = None) -> list[Any]:
        """The messages without the groups that score below the threshold. `task` defaults to the latest prompts.

        A call stays or goes with its output. Instructions, the person's words and the latest group always stay.
        Nothing is archived, and a model that binds its reasoning to the prefix will refuse what is left of it.
        """
        history = read_wire(messages, format).history
        every = groups_of(history, range(len(history.items)))
        texts = [text_of(history, group) for group in every]
        task = present_task(history) if task is None else task
        stays = relevance.verdicts(history, every, texts, task, self._threshold, self._asker())
        gone = (history.items[index] for group, kept in zip(every, stays, strict=True) if not kept for index in group)
        places = {place.message for item in gone for place in (item.place, item.result_place) if place}
        return [message for at, message in enumerate(messages) if at not in places]

    def _asker(self) -> Asker | None:
        if self._summarizer is None:
            return None
        return Asker(
            summarizer=self._summarizer,
            window=window_of_side_model(self._summarizer),
            concurrency=Preset.summarizer_concurrency,
            memory=dict[str, str](),
            spent=self._spent,
        )
