"""A transport for a host that cannot be called, but can be handed requests and come back with the answers.

    relay = Relay(answers)  # {} at first
    outcome = Session(..., summarizer=Summarizer(relay)).prepare(host, reason, rewrite=Rewrite(), wait=120)
    if relay.unanswered: ...

Hand `relay.unanswered` to the host, and run the same compaction again, in any process, with all answers so far.
Every round's outcome is valid, so the host may stop at any. Input that is split or graded takes several.
A request that the host fails on is answered with `{"error": ...}`, and is not asked again.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from better_compact.summaries.exchange import SummaryError, SummaryReply, SummaryRequest, reply_from
from better_compact.summaries.spending import Spending, spending_on


class Unanswered(Exception):
    """The work can go on when the host has answered."""


class Relay:
    def __init__(self, answers: Mapping[str, Mapping[str, Any]]) -> None:
        """`answers` are by the requests' ids, in the shape that `exchange.reply_from` reads."""
        self._answers = answers
        self._unanswered: dict[str, SummaryRequest] = {}
        self._notes: set[str] = set()

    def __call__(self, request: SummaryRequest) -> SummaryReply:
        if request.patches is not None:
            self._notes.add(request.id)
        if request.id not in self._answers:
            self._unanswered[request.id] = request
            raise Unanswered
        try:
            return reply_from(self._answers[request.id])
        except SummaryError as error:
            error.retry_after = None
            raise

    def has_answer(self, request: SummaryRequest) -> bool:
        return request.id in self._answers

    @property
    def unanswered(self) -> list[dict[str, Any]]:
        return [self._unanswered[id].as_dict() for id in sorted(self._unanswered)]

    @property
    def spending(self) -> Spending:
        """On summaries, over all rounds."""
        total = Spending()
        for answer in (self._answers[id] for id in self._answers.keys() - self._notes):
            with suppress(SummaryError):
                total += spending_on(reply_from(answer))
        return total
