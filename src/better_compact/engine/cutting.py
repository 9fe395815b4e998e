"""One cut, for every driver: decides on it, plans it, asks for the hand-over note, and archives what it removes."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from better_compact.core import markup
from better_compact.core.handover import NO_MODEL_AT_HAND
from better_compact.core.ladder import Proposal
from better_compact.core.plan import Plan, Stage
from better_compact.core.policy import Reason
from better_compact.core.timing import Decision, Moment, Situation, decide
from better_compact.engine import limits
from better_compact.engine.description import ONLY_REASONING, describe
from better_compact.engine.handover import Answer, Handover, why_not_now
from better_compact.engine.outcome import Rewrite
from better_compact.engine.planning import Planning
from better_compact.engine.prompt_cache import PromptCache
from better_compact.engine.report import Report
from better_compact.errors import Warnings
from better_compact.summaries.exchange import Cancellation
from better_compact.summaries.relay import Unanswered

if TYPE_CHECKING:
    from better_compact.summaries.exchange import Transport


class ModelUse(NamedTuple):
    """How one cut may use models."""

    own: "Transport | None" = None
    """The session's own, which repeats its last request."""
    wait: float = 0
    """Seconds for a side model's summaries."""
    cancellation: Cancellation | None = None
    answered: Answer | None = None
    """For a cut that is made over before any request has carried it. The model is not asked again."""


class Attempt(NamedTuple):
    """What came of asking whether to cut."""

    plan: Plan | None
    """The new plan, else the one that was in force."""
    decision: Decision = Decision()
    reason: Reason | None = None
    """Why a cut was planned, even one that then freed too little."""
    staying: int = 0
    """Of the Work, what the last cut that freed too little would have kept."""
    is_archived: bool = False
    """Whether the plan is new, and all that it removes is archived."""
    answer: Answer = Answer()

    def told_in(self, report: Report) -> Report:
        note, failure, spending = self.answer.note, self.answer.failure, self.answer.spending
        if self.answer == Answer():
            return report
        return replace(report, note=note.text if note else None, note_spending=spending, without_note=failure)


def attempt_cut(
    planning: Planning,
    cache: PromptCache,
    moment: Moment,
    previous: Plan | None,
    asked: Reason | None,
    rewrite: Rewrite | None,
    models: ModelUse,
    warnings: Warnings,
) -> Attempt:
    situation = planning.situation(cache, moment, previous, asked)
    if rewrite:
        situation = replace(situation, must_cut=asked is not None)
    decision = decide(situation)
    if not (reason := decision.cut):
        return Attempt(previous, decision, staying=situation.staying)

    proposal, after = planning.propose(reason, previous), None
    if rewrite is None:
        limits.ensure_it_fits(planning, proposal.plan if proposal else previous, warnings)
    elif proposal and rewrite.size_after:
        after = rewrite.size_after(planning.outcome(proposal.plan, reason))
    decision, staying = _decide_on(situation, proposal, planning, after)
    if not (proposal and decision.cut):
        return Attempt(previous, decision, reason, staying)
    if rewrite and rewrite.dry_run:
        return Attempt(proposal.plan, decision, reason)

    if rewrite and Stage.CONVERSATION in dict(proposal.plan.stages):
        limits.warn_of_the_limit(planning, proposal.plan, warnings)
    try:
        plan, answer = _make_cut(planning, cache, proposal, reason, previous, models, warnings)
    except Unanswered:
        if rewrite is None:
            raise
        # The host is to fetch the hand-over note and come back, so nothing is archived yet.
        return Attempt(proposal.plan, decision, reason)
    if rewrite:
        planning.abandon_summaries(models.wait, warnings)
    return Attempt(plan, decision, reason, is_archived=True, answer=answer)


def _decide_on(
    situation: Situation, proposal: Proposal | None, planning: Planning, after: int | None
) -> tuple[Decision, int]:
    """Whether to make a cut that has been planned, and if not, how much of the Work it would have kept."""
    before = situation.tokens or 0
    if proposal is None:
        situation, after = replace(situation, must_cut=False, has_new_summaries=False), before
    elif after is None:
        after = planning.tokens(proposal.plan)
    decision = decide(situation, before - after)
    if decision.cut or situation.carried is None:
        return decision, 0
    return decision, max(round(situation.carried.work) - (before - after), 1)


def _make_cut(
    planning: Planning,
    cache: PromptCache,
    proposal: Proposal,
    reason: Reason,
    previous: Plan | None,
    models: ModelUse,
    warnings: Warnings,
) -> tuple[Plan, Answer]:
    """All that the plan removes is archived when this returns."""
    if planning.only_amends(reason):
        return amend(planning, proposal, previous), Answer()
    why_not = why_not_now(planning, cache, reason)
    answer = models.answered or Answer(failure=why_not or NO_MODEL_AT_HAND)
    model = None if why_not or models.answered else models.own
    if model:
        answer = Handover(planning, cache, model, models.cancellation or Cancellation()).ask(previous, proposal.plan)
    if answer.note and (noted := _with_note(planning, proposal, reason, previous, answer)):
        proposal = noted
    elif answer.note:
        answer = answer._replace(note=None, failure="there was no room for it")
    if model and answer.failure:
        warnings.add(f"The cut was made without a hand-over note: {answer.failure}.", "no note")
    description = describe(planning.conversation.history, previous, proposal.plan, planning.policy.calibration)
    plan = replace(proposal.plan, description=description, without_note=answer.failure)
    room = planning.summary_room(plan, reason, previous) if models.wait > 0 else 0
    return planning.archive(proposal._replace(plan=plan), room, models.wait, models.cancellation), answer


def amend(planning: Planning, proposal: Proposal, previous: Plan | None) -> Plan:
    """The plan stands for the same cut as `previous`, or for none."""
    plan = replace(proposal.plan, description=ONLY_REASONING)
    if previous:
        plan = replace(plan, description=previous.description, without_note=previous.without_note)
    return planning.archive(proposal._replace(plan=plan), 0, 0)


def _with_note(
    planning: Planning, proposal: Proposal, reason: Reason, previous: Plan | None, answer: Answer
) -> Proposal | None:
    noted = planning.propose(reason, previous, answer.note)
    if noted is None or not markup.note_in(noted.plan.notice):
        return None
    return noted if planning.tokens(noted.plan) <= max(planning.policy.limit, planning.tokens(proposal.plan)) else None
