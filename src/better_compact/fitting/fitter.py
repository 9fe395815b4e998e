"""`fit` itself."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from better_compact.engine.own_notes import file_receipts, knowing_own_notes, with_parts
from better_compact.engine.planning import Planning, record_of
from better_compact.engine.policy import Policy, Reason
from better_compact.engine.report import Report
from better_compact.errors import InvalidInput
from better_compact.fitting.config import FitConfig
from better_compact.fitting.search import Search
from better_compact.fitting.size import weighed
from better_compact.formats.conversation import apply_patches
from better_compact.formats.wire import read_wire
from better_compact.ladder.presets import Preset
from better_compact.ladder.summarized import room_for
from better_compact.plan.model import Plan
from better_compact.store import Store
from better_compact.summaries.exchange import Transport
from better_compact.summaries.summarizer import Summarizer, as_summarizer
from better_compact.summaries.workshop import check_wait

_log = logging.getLogger("better_compact")


class Fitted(list[Any]):
    """The history. Items that needed no change are the caller's own objects."""

    def __init__(self, items: Iterable[Any], report: Report) -> None:
        super().__init__(items)
        self.report = report
        """Its sizes before and after are exact, by the rule of `fit`."""


def fit(
    history: Sequence[Any],
    context_limit: int | None = None,
    *,
    config: FitConfig | None = None,
    format: str | None = None,
    model: str | None = None,
    summarizer: Summarizer | Transport | None = None,
    concurrency: int = 4,
    wait: float = 120,
    session: str | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Bring a history within a hard budget, or raise DoesNotFit. All that is removed is archived first.

    `config` defaults to `FitConfig.load()`, and `context_limit` overrides its limit. `format` is detected.
    `model` is the one that will read the result, which matters where it binds its reasoning to the prefix.
    A `summarizer` gets `wait` seconds. Calls with one `session` share a transcript.
    """
    config = FitConfig.load() if config is None else config
    config = config if context_limit is None else replace(config, context_limit=context_limit)
    if problems := config.problems():
        raise InvalidInput(f"{'; '.join(problems)}.")
    check_wait(wait)
    limit, store = config.context_limit, Store(home)
    conversation = read_wire(history, format, lambda found: with_parts(knowing_own_notes(found, store), weighed))
    session = session or f"fit {conversation.history.digest(len(conversation.history.items))}"
    policy = Policy(
        window=limit,
        preset=Preset(trigger_percent=100, summarizer_concurrency=concurrency),
        model=model,
        target_tokens=limit,
        relevance_threshold=config.relevance_threshold if config.relevance_filtering else None,
    )
    record = record_of(store, session)
    planning = Planning(store, record, conversation, policy, summarizer=as_summarizer(summarizer))
    search = Search(planning, limit)

    before = sum(search.raw_sizes)
    plan, warnings = _compact(search, wait) if before > limit else (None, [])
    report = planning.report(None, plan, Reason.MANUAL, *warnings)
    report = replace(report, raw_tokens=before, tokens_before=before, tokens_after=sum(search.sizes(plan)))
    for warning in report.warnings:
        _log.warning(warning)
    return Fitted(apply_patches(history, conversation.patches(plan) if plan else {}), report)


def _compact(search: Search, wait: float) -> tuple[Plan, list[str]]:
    planning = search.planning
    room = room_for(search.limit) if planning.summarizer else 0
    proposal, size = search.mildest(room)
    planning.archive(proposal)
    planning.store.sessions.put(planning.record)

    room = min(room, search.limit - size)
    plan = planning.await_summaries(proposal.plan, room, wait, None)
    warnings = planning.abandon_summaries(wait)
    # The room is an estimate. With none at all, the plan is the one that was measured.
    while (excess := sum(search.sizes(plan)) - search.limit) > 0:
        room = max(room - excess - room // 10, 0)
        plan = planning.summaries.placed(plan, room)
    file_receipts(planning.store, planning.record.transcript, plan)
    return plan, warnings
