"""Makes the plan of a cut, and archives what it removes. Live sessions and closed files both come here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from better_compact.core.handover import Note, note_in
from better_compact.core.history import History, Item, Kind
from better_compact.core.ladder import Proposal, make_plan
from better_compact.core.ladder.goal import Goal, Surroundings
from better_compact.core.plan import (
    LABEL_TOKENS,
    Plan,
    Size,
    room_for,
    size_under,
    without_summaries,
)
from better_compact.core.policy import Policy, Reason
from better_compact.core.refetches import Way
from better_compact.core.timing import Decision, Moment, Situation
from better_compact.core.tokens import estimate_tokens
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.outcome import Outcome
from better_compact.engine.pins import Pins
from better_compact.engine.prompt_cache import PromptCache, instructions_in, summed_up
from better_compact.engine.refetch_rate import expected_refetching
from better_compact.engine.refetches import Refetches
from better_compact.engine.report import Report, shares_of
from better_compact.engine.session_archive import Originals
from better_compact.engine.workspace import Folder
from better_compact.errors import Warnings
from better_compact.formats.conversation import Conversation
from better_compact.store import LastRequest, SessionRecord, Store
from better_compact.summaries.relay import Relay

if TYPE_CHECKING:
    # Imported on use: most compactions have no side model, and its code takes a tenth of a command's time to load.
    from better_compact.engine.summarizing import Summarizing
    from better_compact.summaries.exchange import Cancellation
    from better_compact.summaries.jobs import SummaryJobs
    from better_compact.summaries.summarizer import Summarizer

_LEAST_GAIN = 100
_MOST_QUIET_TURNS = 2
"""The turn after an undo, and the command itself, which a host may store as a prompt."""


def turns_in(history: History, *, with_a_message: bool = False) -> int:
    """Prompts with no reply between them open one turn. A host may store each of its own commands as a prompt."""
    is_prompt = [item.step is None for item in history.items if item.kind is Kind.PROMPT or item.step is not None]
    return sum(opens for opens, _ in groupby([*is_prompt, with_a_message]))


@dataclass(frozen=True, kw_only=True)
class Planning:
    """One conversation under one policy."""

    store: Store
    plans: StoredPlans
    record: SessionRecord
    conversation: Conversation
    policy: Policy
    refetches: Refetches
    workspace: Folder | None = None
    """The folder that the agent works in, where we run beside its files."""
    summarizer: "Summarizer | None" = None
    jobs: "SummaryJobs | None" = None
    """The session's. It has some once it has had a summarizer."""
    reasoning_is_stale: bool = False
    """Whether the model would refuse the reasoning in view, because what precedes it has changed."""

    @cached_property
    def summaries(self) -> "Summarizing":
        from better_compact.engine.summarizing import Summarizing

        return Summarizing(self.store, self.plans.archive, self.conversation.history, self.policy)

    def size(self, plan: Plan | None) -> Size:
        """Of the request under `plan`, before calibration."""
        tokens, thoughts = size_under(self.conversation.history, plan)
        offered = sum(map(estimate_tokens, self.conversation.offers(plan).values()))
        return Size(self.policy.host.overhead + tokens + offered, thoughts)

    def tokens(self, plan: Plan | None) -> int:
        return self.policy.calibration.real(*self.size(plan))

    def situation(self, cache: PromptCache, moment: Moment, plan: Plan | None, asked: Reason | None) -> Situation:
        """All that the decision to cut goes by."""
        # A host that stores our cuts brings a pin back itself, with no cut.
        if asked is None and (plan or moment is Moment.REQUEST) and self._pins.are_missing(plan):
            asked = Reason.PIN
        is_free = cache.has_expired or asked is Reason.COLD_CACHE
        return Situation(
            policy=self.policy,
            moment=moment,
            tokens=self.tokens(plan),
            history=self.conversation.history,
            plan=plan,
            prices=lambda: cache.prices,
            refetching=lambda: expected_refetching(self.store, self.record),
            cache_expiry=cache.expiry,
            asked=asked,
            must_cut=asked is Reason.PIN or self.reasoning_is_stale,
            is_held=self._is_held(moment),
            is_new_model=cache.is_for_another_model,
            has_new_summaries=is_free and plan is not None and self.summaries.has_news(plan),
            staying=cache.last.staying if cache.last else 0,
        )

    def _is_held(self, moment: Moment) -> bool:
        if self.record.is_paused or not self.record.quiet_turns:
            return self.record.is_paused
        turns = turns_in(self.conversation.history, with_a_message=moment is Moment.MESSAGE)
        # The host's own summary, or a long rewind, takes turns away, and must not make the hold last for as many more.
        return 0 <= self.record.quiet_turns - turns <= _MOST_QUIET_TURNS

    def propose(self, reason: Reason, previous: Plan | None = None, note: Note | None = None) -> Proposal | None:
        """Writes nothing, and calls no model. None if there is nothing worth removing.

        With no new `note`, the last one stays.
        """
        goal = self._goal(reason, previous)
        written = self.summaries.written(previous) if previous else []
        room = room_for(goal.target)
        taken = min(room, sum(estimate_tokens(each.text) + LABEL_TOKENS for each in written))
        # Only while the cache is cold is a summary reason enough for a new plan.
        has_news = reason is Reason.COLD_CACHE and self.summaries.has_news(previous)
        adjusted = replace(
            goal,
            target=goal.target - taken,
            summary_room=room - taken if self.summarizer or written else 0,
            note=self._with_results(note or note_in(self.conversation.history, previous)),
            off_topic=self.summaries.off_topic() if self.policy.options.relevance_threshold else frozenset(),
            must_change=self.reasoning_is_stale or reason is Reason.PIN,
            pins=self._pins.texts(),
            refetched=self._refetched(previous),
        )
        bare = previous and without_summaries(previous)
        proposal = make_plan(self.conversation.history, adjusted, self._surroundings(), bare)
        if proposal is None and bare and has_news:
            tokens = size_under(self.conversation.history, bare).tokens
            proposal = Proposal(replace(bare, stages=(), tokens_after=tokens), {})
        if proposal is None:
            return None
        plan = replace(proposal.plan, tokens_before=size_under(self.conversation.history, previous).tokens)
        if self.summarizer or written:
            plan = self.summaries.placed(plan, self.summary_room(plan, reason, previous), written)
        least = 1 if plan.tokens_before > goal.ceiling else _LEAST_GAIN
        is_worth_it = (
            self.tokens(previous) - self.tokens(plan) >= least
            or reason is Reason.PIN
            or (goal.binds_reasoning and self.reasoning_is_stale)
            or (has_news and previous is not None and plan.folds != previous.folds)
        )
        return proposal._replace(plan=plan) if is_worth_it else None

    def only_amends(self, reason: Reason) -> bool:
        """Where the person wants no cut, a plan that has to change gains what is pinned and loses only reasoning."""
        if reason not in (Reason.PIN, Reason.HISTORY_CHANGE, Reason.MODEL_CHANGE):
            return reason is Reason.UNDO
        return self._is_held(Moment.REQUEST) or not self.policy.options.automatic

    def _with_results(self, note: Note | None) -> Note | None:
        """A note reaches only what its own session has seen."""
        if note is None or not note.refs:
            return note
        held = {
            ref: item for item in self.conversation.history.items if item.result for ref in (item.ref, item.body.ref)
        }
        archive = self.plans.archive
        texts = {ref: archive.original(held[ref]).content if ref in held else archive.text(ref) for ref in note.refs}
        return replace(note, results={ref: text for ref, text in texts.items() if text})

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

    def archive(self, proposal: Proposal, room: int, wait: float, cancellation: "Cancellation | None" = None) -> Plan:
        """Archive what a cut removes, and give its plan with the summaries that are ready in time and fit `room`.

        This must have returned before the plan is used. The transcript takes the whole range, so it reads in order.
        """
        history, plan = self.conversation.history, proposal.plan
        self.plans.register(history)
        items = history.items[: plan.stop]
        # Where the store failed for a moment, the plan took a stub for an original, and so refers to the stub.
        removable = dict.fromkeys([*self.plans.archive.originals(items), *self._as_planned(items)])
        lists = [*proposal.listings.values(), *self.plans.archive.receipts(plan)]
        self.store.archive.add(self.record.transcript, removable, lists, self.conversation.time_of)
        if not (wait > 0 and self.summarizer and self.jobs) or (cancellation and cancellation.cancelled):
            return plan
        self.start_summaries(plan, room)
        self.jobs.wait(wait, cancellation)
        self.archive_receipts(plan := self.summaries.placed(plan, room))
        return plan

    def abandon_summaries(self, waited: float, warnings: Warnings) -> None:
        """Where there is no next plan for a late summary to wait for."""
        if self.jobs is None:
            return
        if self.jobs.pending:
            warnings.add(f"No summary: the side model was not done in {waited:g} s. The record stands without it.")
        self.jobs.cancel()

    def archive_receipts(self, plan: Plan) -> None:
        """After summaries have been added to an archived plan."""
        if any(fold.summary for fold in plan.folds):
            self.store.archive.add(self.record.transcript, (), self.plans.archive.receipts(plan))

    def report(self, previous: Plan | None, plan: Plan | None, reason: Reason | None, *warnings: str) -> Report:
        fresh = plan if plan is not previous else None
        before = self.tokens(previous)
        after = before if plan is previous else self.tokens(plan)
        report = Report(
            raw_tokens=self.tokens(None),
            tokens_before=before,
            tokens_after=after,
            target=self.policy.target(reason, before),
            trigger=self.policy.trigger,
            window=self.policy.host.window,
            reason=reason.value if reason and plan is not previous else None,
            stages=shares_of(before - after, fresh.stages) if fresh else {},
            transcript=plan.transcript if plan else None,
            summaries=sum(bool(fold.summary) for fold in plan.folds) if plan else 0,
            warnings=warnings,
        )
        return self._with_side_work(report, self.jobs) if self.jobs else report

    def outcome(self, plan: Plan | None, reason: Reason | None) -> Outcome:
        """Of a rewrite, for its host to judge."""
        return Outcome(self.conversation, plan, self.report(None, plan, reason), Decision(reason))

    def as_last_request(self, plan: Plan | None, staying: int, stated_window: int) -> LastRequest:
        """`stated_window` is the host's word, which a refusal may have shown to be too large."""
        policy, host, (sent, thoughts) = self.policy, self.policy.host, self.size(plan)
        request = LastRequest(host.now, host.model or "", sent, policy.calibration, thoughts, staying)
        instructions = summed_up(instructions_in(self.conversation.history, policy))
        return request._replace(instructions=instructions, windows=(stated_window, host.window))

    def _with_side_work(self, report: Report, jobs: "SummaryJobs") -> Report:
        transport = self.summarizer and self.summarizer.transport
        spending = transport.spending if isinstance(transport, Relay) else jobs.spent.spending
        return replace(report, summaries_pending=jobs.pending, summary_spending=spending)

    @cached_property
    def _pins(self) -> Pins:
        return Pins(self.store, self.plans, self.conversation, self.workspace, self.record.pins)

    @cached_property
    def _original(self) -> Originals:
        return self.plans.archive.original

    def _as_planned(self, items: Iterable[Item]) -> Iterator[Item]:
        return (item for item in items if item.kind is not Kind.SYSTEM and self._original(item) is item)

    def _refetched(self, previous: Plan | None) -> frozenset[int]:
        found = self.refetches.since_the_last_cut(self.conversation.history, previous)
        return frozenset(refetch.item for refetch in found if refetch.way in (Way.READ, Way.COMMAND, Way.RECALL))

    def _goal(self, reason: Reason, previous: Plan | None) -> Goal:
        goal = self.policy.goal(reason, self.tokens(previous))
        if self.only_amends(reason):
            return replace(goal, target=goal.window, ceiling=goal.window, limit=goal.window, drops_all_work=False)
        return goal

    def _surroundings(self) -> Surroundings:
        return Surroundings(
            format=self.conversation.format.name,
            window=self.policy.host.window,
            transcript=self.store.archive.location(self.record.transcript),
            recall_hint=self.policy.host.recall_hint,
            original=self._original,
            recalled=self._pins.recalled(),
            workspace=self.workspace,
        )
