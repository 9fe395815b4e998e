"""Makes a plan and archives what it removes. Live sessions and closed files both come through here."""

from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from better_compact.core.history import NOTICE_TOPIC, RECORD_OPENING, History, Kind, Part
from better_compact.core.ladder import Proposal, make_plan
from better_compact.core.ladder.draft import Goal, Surroundings
from better_compact.core.ladder.summarized import LABEL_TOKENS, room_for, without_summaries
from better_compact.core.plan import Plan, sizes_under
from better_compact.core.policy import Policy, Reason
from better_compact.core.text import ref_of, to_bytes
from better_compact.core.tokens import estimate_tokens
from better_compact.engine.status import Report
from better_compact.errors import BetterCompactError, DoesNotFit
from better_compact.formats.base import Conversation, Format
from better_compact.store import SessionRecord, Store
from better_compact.summaries.exchange import Relay

if TYPE_CHECKING:
    # Imported on use: most compactions have no side model, and its code takes a tenth of a command's time to load.
    from better_compact.engine.summarizing import Summarizing
    from better_compact.summaries.jobs import SummaryJobs
    from better_compact.summaries.summarizer import Summarizer
    from better_compact.summaries.threads import Cancellation

_LEAST_GAIN = 100


@dataclass(frozen=True)
class Planning:
    """One conversation under one policy."""

    store: Store
    record: SessionRecord
    conversation: Conversation
    policy: Policy
    summarizer: "Summarizer | None" = None
    jobs: "SummaryJobs | None" = None
    """The session's. It has some once it has had a summarizer."""
    reasoning_is_stale: bool = False
    """Whether the model would refuse the reasoning in view, because what precedes it has changed."""

    @cached_property
    def summaries(self) -> "Summarizing":
        from better_compact.engine.summarizing import Summarizing

        return Summarizing(self.store, self.record.transcript, self.conversation.history, self.policy)

    def estimate(self, plan: Plan | None) -> int:
        """The size of the request under `plan`, before calibration."""
        return self.policy.host.overhead + self.conversation.history.tokens - (plan.tokens_saved if plan else 0)

    def tokens(self, plan: Plan | None) -> int:
        return self.policy.calibration.real(self.estimate(plan))

    def propose(self, reason: Reason, previous: Plan | None = None) -> Proposal | None:
        """Writes nothing, and calls no model. None if there is nothing worth removing."""
        goal = self._goal(reason, previous)
        written = self.summaries.written(previous) if previous else []
        room = room_for(goal.target)
        taken = min(room, sum(estimate_tokens(each.text) + LABEL_TOKENS for each in written))
        # Only while the cache is cold is a summary reason enough for a new plan.
        has_news = reason is Reason.COLD_CACHE and self.summaries.has_news(previous)
        adjusted = replace(
            goal,
            target=goal.target - taken,
            summary_room=room - taken if self.summarizer else 0,
            off_topic=self.summaries.off_topic() if self.policy.options.relevance_threshold else frozenset(),
            must_void_reasoning=self.reasoning_is_stale or has_news,
        )
        bare = previous and without_summaries(previous)
        proposal = make_plan(self.conversation.history, adjusted, self._surroundings(), bare)
        if proposal is None and bare and has_news:
            tokens = self.conversation.history.tokens - bare.tokens_saved
            proposal = Proposal(replace(bare, stages=(), tokens_after=tokens), {})
        if proposal is None:
            return None
        plan = replace(proposal.plan, tokens_before=self.estimate(previous) - self.policy.host.overhead)
        if self.summarizer or written:
            plan = self.summaries.placed(plan, self.summary_room(plan, reason, previous), written)
        least = 1 if plan.tokens_before > goal.ceiling else _LEAST_GAIN
        is_worth_it = (
            plan.tokens_before - plan.tokens_after >= least
            or (goal.binds_reasoning and self.reasoning_is_stale)
            or (has_news and previous is not None and plan.folds != previous.folds)
        )
        return proposal._replace(plan=plan) if is_worth_it else None

    def summary_room(self, plan: Plan, reason: Reason, previous: Plan | None) -> int:
        """What summaries may add to a new plan, and leave it what it was meant to be."""
        goal, bare = self._goal(reason, previous), without_summaries(plan).tokens_after
        # Where the target is out of reach, nearly all is folded, and a summary is needed most.
        limit = goal.target if bare <= goal.target else (bare + goal.ceiling) // 2
        if reason is not Reason.COLD_CACHE:
            limit = min(limit, plan.tokens_before - _LEAST_GAIN)
        return max(min(room_for(goal.target), limit - bare), 0)

    def start_summaries(self, plan: Plan | None, room: int | None = None) -> None:
        """Have written, in the background, what the plan lacks, and nothing else. `room` defaults to a next plan's."""
        if self.jobs is None:
            return
        if plan is None or self.summarizer is None:
            self.jobs.cancel()
            return
        room = room_for(self._goal(Reason.TRIGGER, plan).target) if room is None else room
        self.jobs.run_only(self.summaries.jobs(plan, room, self.summarizer, self.jobs.spent))

    def await_summaries(
        self, plan: Plan, room: int, seconds: float | None, cancellation: "Cancellation | None"
    ) -> Plan:
        """The plan, which must not be in use yet, with the summaries that are ready in time."""
        if not (self.summarizer and self.jobs) or (cancellation and cancellation.cancelled):
            return plan
        self.start_summaries(plan, room)
        self.jobs.wait(seconds, cancellation)
        return self.summaries.placed(plan, room)

    def abandon_summaries(self, waited: float) -> list[str]:
        """Where there is no next plan for a late summary to wait for. Gives a warning if any is late."""
        if self.jobs is None:
            return []
        late = self.jobs.pending
        self.jobs.cancel()
        return [f"No summary: the side model was not done in {waited:g} s. A digest stands in for it."] if late else []

    def archive(self, proposal: Proposal) -> None:
        """Must have returned before the plan is used. The transcript takes the whole range, so it reads in order."""
        items = self.conversation.history.items[: proposal.plan.stop]
        removable = (item for item in items if item.kind is not Kind.SYSTEM)
        self.store.archive.add(self.record.transcript, removable, proposal.listings.values())

    def report(self, previous: Plan | None, plan: Plan | None, reason: Reason | None, *warnings: str) -> Report:
        fresh = plan if plan is not previous else None
        report = Report(
            raw_tokens=self.tokens(None),
            tokens_before=self.tokens(previous),
            tokens_after=self.tokens(plan),
            target=self.policy.target(reason, self.tokens(previous)),
            trigger=self.policy.trigger,
            window=self.policy.host.window,
            reason=reason.value if fresh and reason else None,
            stages={name: round(freed * self.policy.calibration.scale) for name, freed in fresh.stages}
            if fresh
            else {},
            transcript=plan.transcript if plan else None,
            summaries=sum(bool(fold.summary) for fold in plan.folds) if plan else 0,
            warnings=warnings,
        )
        return self._with_side_work(report, self.jobs) if self.jobs else report

    def _with_side_work(self, report: Report, jobs: "SummaryJobs") -> Report:
        transport = self.summarizer and self.summarizer.transport
        spending = transport.spending if isinstance(transport, Relay) else jobs.spent.spending
        return replace(report, summaries_pending=jobs.pending, summary_spending=spending)

    def does_not_fit(self, plan: Plan | None, limit: int) -> DoesNotFit:
        parts = _remaining(self.conversation.history, plan)
        parts["system prompt and tool definitions"] += self.policy.host.overhead - self.policy.calibration.estimate(0)
        named = ", ".join(
            f"{name} {round(size * self.policy.calibration.scale):,}" for name, size in parts.most_common() if size
        )
        return DoesNotFit(
            f"What cannot be removed takes {self.tokens(plan):,} tokens, and the limit is {limit:,}: {named}. "
            "Nothing was lost. Shorten the largest of these, or use a model with a larger window."
        )

    def _goal(self, reason: Reason, previous: Plan | None) -> Goal:
        return self.policy.goal(reason, self.tokens(previous))

    def _surroundings(self) -> Surroundings:
        return Surroundings(
            format=self.conversation.format.name,
            window=self.policy.host.window,
            transcript=self.store.archive.location(self.record.transcript),
            way_back=self.policy.host.way_back,
        )


def _remaining(history: History, plan: Plan | None) -> "Counter[str]":
    parts = Counter({"archive records": plan.note_tokens if plan else 0})
    names = {Kind.SYSTEM: "system prompt and tool definitions", Kind.PROMPT: "typed text", Kind.REMINDER: "reminders"}
    for item, size in zip(history.items, sizes_under(history, plan), strict=True):
        parts[names.get(item.kind, "the latest steps and todo state")] += size
    return parts


# Lets a later compaction of a plain list of messages tell our records from what a person typed.
#
# Such a list has nowhere to mark them, and their wording proves nothing, since a person can paste it. So the archive
# holds a receipt for the exact text of each. Without this they would pile up as typed text, which may never be removed.


def file_receipts(store: Store, transcript: str, plan: Plan) -> None:
    receipts = [_receipt("notice", plan.notice), *(_receipt("record", fold.text) for fold in plan.folds)]
    store.archive.add(transcript, (), receipts)


def knowing_own_notes(format: Format, store: Store) -> Format:
    def recognized(part: Part) -> Part:
        if part.kind is Kind.PROMPT and part.text.startswith(RECORD_OPENING):
            if _holds(store, _receipt("record", part.text)):
                return replace(part, kind=Kind.RECORD)
            if _holds(store, _receipt("notice", part.text)):
                return replace(part, kind=Kind.REMINDER, name=NOTICE_TOPIC)
        return part

    return with_parts(format, recognized)


def with_parts(format: Format, adjust: Callable[[Part], Part]) -> Format:
    """The same format, but for what `adjust` makes of each part that it finds."""
    adjusted = copy(format)
    adjusted.parts = lambda message: list(map(adjust, format.parts(message)))  # type: ignore[method-assign]
    return adjusted


def _receipt(kind: str, text: str) -> str:
    return f"Better Compact wrote {kind} {ref_of(to_bytes(text)).removeprefix('bc:')}"


def _holds(store: Store, receipt: str) -> bool:
    try:
        return store.archive.fetch(ref_of(to_bytes(receipt))) == receipt
    except BetterCompactError:
        return False
