"""Decides on a cut, makes its plan, and archives what it removes. Live sessions and closed files both come here."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from better_compact.core.history import History, Kind
from better_compact.core.ladder import Proposal, make_plan
from better_compact.core.ladder.draft import Goal, Surroundings, is_conversation
from better_compact.core.ladder.stubs import STUB_LINE
from better_compact.core.ledger import Prices
from better_compact.core.plan import (
    LABEL_TOKENS,
    Plan,
    Size,
    Stage,
    room_for,
    size_under,
    sizes_under,
    without_summaries,
)
from better_compact.core.policy import Calibration, Carried, HostState, Options, Policy, Reason
from better_compact.core.text import REF, estimate_tokens
from better_compact.engine.earlier_cuts import Originals, receipts
from better_compact.engine.status import Report, shares_of
from better_compact.errors import BetterCompactError, DoesNotFit, UnknownRef, Warnings
from better_compact.formats import Conversation
from better_compact.formats.models import binds_reasoning, input_limit, list_prices
from better_compact.store import LastRequest, SessionRecord, Store
from better_compact.summaries.exchange import Relay

if TYPE_CHECKING:
    # Imported on use: most compactions have no side model, and its code takes a tenth of a command's time to load.
    from better_compact.engine.summarizing import Summarizing
    from better_compact.summaries.exchange import Cancellation
    from better_compact.summaries.summarizer import Summarizer, SummaryJobs

_LEAST_GAIN = 100
_NEAR_THE_LIMIT = 0.9
_OLD_STEPS = "old calls and their stubs"


def policy_for(options: Options, host: HostState, last: LastRequest | None) -> Policy:
    """With the model's input limit, and the calibration that its last request has led to."""
    if (limit := input_limit(host.model, host.window)) < host.window:
        host = replace(host, window=limit)
    if last is None or last.model != (host.model or ""):
        calibration = host.calibration or Calibration()
    else:
        calibration = last.calibration.observe(last.sent, host.usage, last.thoughts) if host.usage else last.calibration
    return Policy(options, host, calibration, binds_reasoning(host.model))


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

    @cached_property
    def _originals(self) -> Originals:
        return Originals(self.store)

    def size(self, plan: Plan | None) -> Size:
        """Of the request under `plan`, before calibration."""
        tokens, thoughts = size_under(self.conversation.history, plan)
        offered = sum(map(estimate_tokens, self.conversation.offers(plan).values()))
        return Size(self.policy.host.overhead + tokens + offered, thoughts)

    def tokens(self, plan: Plan | None) -> int:
        return self.policy.calibration.real(*self.size(plan))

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
            summary_room=room - taken if self.summarizer or written else 0,
            off_topic=self.summaries.off_topic() if self.policy.options.relevance_threshold else frozenset(),
            must_change=self.reasoning_is_stale or reason is Reason.PIN,
            pins={pin: self._pinned_text(pin) for pin in self.record.pins},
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
        self.vouch_for(plan := self.summaries.placed(plan, room))
        return plan

    def abandon_summaries(self, waited: float, warnings: Warnings) -> None:
        """Where there is no next plan for a late summary to wait for."""
        if self.jobs is None:
            return
        if self.jobs.pending:
            warnings.add(f"No summary: the side model was not done in {waited:g} s. A digest stands in for it.")
        self.jobs.cancel()

    def archive(self, proposal: Proposal) -> None:
        """Must have returned before the plan is used. The transcript takes the whole range, so it reads in order."""
        items = self.conversation.history.items[: proposal.plan.stop]
        removable = (self._originals(item) for item in items if item.kind is not Kind.SYSTEM)
        lists = [*proposal.listings.values(), *receipts(proposal.plan)]
        self.store.archive.add(self.record.transcript, removable, lists, self.conversation.time_of)

    def vouch_for(self, plan: Plan) -> None:
        """After summaries have been added to an archived plan."""
        if any(fold.summary for fold in plan.folds):
            self.store.archive.add(self.record.transcript, (), receipts(plan))

    def lacks_a_pin(self, plan: Plan | None) -> bool:
        """Whether the person has pinned a ref that the plan keeps out of view."""
        refs = {pin for pin in self.record.pins if plan and REF.fullmatch(pin) and pin not in plan.notice}
        if plan and refs:
            history = self.conversation.history
            shown = (
                item
                for item, size in zip(history.items, sizes_under(history, plan), strict=True)
                if size == item.tokens
            )
            refs.difference_update(ref for item in shown for ref in (item.ref, item.body.ref))
        return any(map(self._pinned_text, refs))

    def _pinned_text(self, pin: str) -> str:
        with suppress(UnknownRef):
            if REF.fullmatch(pin) and isinstance(content := self.store.archive.fetch(pin), str):
                return content
        return ""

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
            reason=reason.value if fresh and reason else None,
            stages=shares_of(before - after, fresh.stages) if fresh else {},
            transcript=plan.transcript if plan else None,
            summaries=sum(bool(fold.summary) for fold in plan.folds) if plan else 0,
            warnings=warnings,
        )
        return self._with_side_work(report, self.jobs) if self.jobs else report

    def _with_side_work(self, report: Report, jobs: "SummaryJobs") -> Report:
        transport = self.summarizer and self.summarizer.transport
        spending = transport.spending if isinstance(transport, Relay) else jobs.spent.spending
        return replace(report, summaries_pending=jobs.pending, summary_spending=spending)

    def warn_of_the_limit(self, plan: Plan | None, warnings: Warnings) -> None:
        tokens, limit = self.tokens(plan), self.policy.options.target_tokens or self.policy.limit
        if plan and Stage.CONVERSATION in dict(plan.stages):
            outgrown = f"The conversation itself has outgrown the limit of {limit:,} tokens"
            warnings.add(f"{outgrown}, so its oldest and longest parts were archived, with refs.", "gave way")
        elif tokens > limit * _NEAR_THE_LIMIT:
            staying = f"What stays after a cut takes {tokens:,} of {limit:,} tokens"
            warnings.add(f"{staying}. Past that, the oldest of the conversation is archived.", "near the limit")

    def too_large(self, plan: Plan | None, window: int, failure: Exception | None) -> list[str]:
        """Said of every request that goes out so after a failure, since the provider will refuse it."""
        if (tokens := self.tokens(plan)) <= window:
            return []
        text = f"This request takes {tokens:,} tokens, over the window of {window:,}, and was not compacted."
        if self.policy.options.strict:
            raise failure if isinstance(failure, BetterCompactError) else DoesNotFit(text) from failure
        return [text] if failure else []

    def does_not_fit(self, plan: Plan | None, limit: int) -> DoesNotFit:
        parts = _remaining(self.conversation.history, plan)
        parts["system prompt and tool definitions"] += self.policy.host.overhead - self.policy.calibration.estimate(0)
        named = ", ".join(
            f"{name} {round(size * self.policy.calibration.scale):,}" for name, size in parts.most_common() if size
        )
        remedy = "Shorten the largest of these, or use a model with a larger window."
        if not self.policy.options.may_fold and parts[_OLD_STEPS]:
            remedy = "--aggressive also folds old steps, with their stubs."
        return DoesNotFit(
            f"What cannot be removed takes {self.tokens(plan):,} tokens, and the limit is {limit:,}: {named}. "
            f"Nothing was lost. {remedy}"
        )

    def _goal(self, reason: Reason, previous: Plan | None) -> Goal:
        return self.policy.goal(reason, self.tokens(previous))

    def _surroundings(self) -> Surroundings:
        return Surroundings(
            format=self.conversation.format.name,
            window=self.policy.host.window,
            transcript=self.store.archive.location(self.record.transcript),
            way_back=self.policy.host.way_back,
            original=self._originals,
        )


def _remaining(history: History, plan: Plan | None) -> "Counter[str]":
    parts = Counter({"archive records": plan.note_tokens if plan else 0})
    names = {Kind.SYSTEM: "system prompt and tool definitions", Kind.PROMPT: "typed text", Kind.REMINDER: "reminders"}
    # With no new plan, the stubs are those of an earlier compaction.
    stubs = (index + 1 for index, item in enumerate(history.items) if STUB_LINE.match(item.body.text))
    tail = plan.tail if plan else max(stubs, default=0)
    for index, (item, size) in enumerate(zip(history.items, sizes_under(history, plan), strict=True)):
        other = _OLD_STEPS if index < tail else "the latest steps"
        parts[names.get(item.kind, "replies" if is_conversation(history, item) else other)] += size
    return parts


# Whether a cut is due, and whether the one that the ladder proposes is worth making.


class Timing:
    """For one request. Planning is dear, so a cut is tried only where an estimate says that it may pay."""

    def __init__(self, planning: Planning, previous: Plan | None, cache_ttl: float | None, staying: int) -> None:
        self.staying = staying
        """Of the Work since the last cut, what the last try would have kept."""
        self._planning, self._policy, self._previous, self._cache_ttl = planning, planning.policy, previous, cache_ttl
        self._tokens = planning.tokens(previous)

    def reason(self, *, is_cold: bool, is_new_model: bool) -> Reason | None:
        policy, plan, tokens = self._policy, self._previous, self._tokens
        if self._planning.lacks_a_pin(plan):
            return Reason.PIN
        if not policy.options.automatic:
            return None
        # Only a model's first request has no cache to break.
        if plan and is_new_model and policy.host.window < plan.window and tokens > policy.target():
            return Reason.MODEL_CHANGE
        if is_cold and (tokens > policy.target() or self._planning.summaries.has_news(plan)):
            return Reason.COLD_CACHE
        if tokens > policy.trigger:
            is_worth_a_try = tokens > policy.limit or not self.staying or self._would_pay(Reason.TRIGGER)
            return Reason.TRIGGER if is_worth_a_try else None
        reason = Reason.COLD_CACHE if is_cold else Reason.PAYS
        is_long = policy.drops_all_work and tokens > policy.least_gain(reason, tokens)
        return reason if is_long and self._would_pay(reason) else None

    def accepts(self, proposal: Proposal | None, reason: Reason) -> bool:
        after = self._planning.tokens(proposal.plan) if proposal else self._tokens
        has_news = reason is Reason.COLD_CACHE and self._planning.summaries.has_news(self._previous)
        is_needed = has_news or reason is Reason.PIN or self._planning.reasoning_is_stale
        is_accepted = proposal is not None and (is_needed or self._pays(reason, self._tokens - after))
        self.staying = 0 if is_accepted else max(round(self._carried.work) - (self._tokens - after), 1)
        return is_accepted

    def _would_pay(self, reason: Reason) -> bool:
        return self._pays(reason, round(self._carried.work) - self.staying)

    def _pays(self, reason: Reason, freed: int) -> bool:
        if not self._policy.pays(reason, self._tokens, self._tokens - freed):
            return False
        if reason is not Reason.PAYS:
            return True
        prices = list_prices(self._policy.host.model, self._cache_ttl) or Prices.usual(self._cache_ttl)
        return self._carried.pays(freed, prices)

    @cached_property
    def _carried(self) -> Carried:
        return Carried(self._planning.conversation.history, self._previous, self._policy, self._tokens)
