"""Carries out a cut that has been decided on: asks for the hand-over note, and commits the plan."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from better_compact.core import markup
from better_compact.core.handover import NO_MODEL_AT_HAND
from better_compact.core.ladder import Proposal
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.engine.description import ONLY_REASONING, describe
from better_compact.engine.handover import Answer, Handover, why_not_now
from better_compact.engine.planning import Planning
from better_compact.engine.prompt_cache import PromptCache
from better_compact.engine.report import Report
from better_compact.errors import Warnings
from better_compact.summaries.exchange import Cancellation
from better_compact.summaries.spending import Spending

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


class Cut(NamedTuple):
    note: str | None = None
    spending: Spending = Spending()
    without_note: str = ""

    def told_in(self, report: Report) -> Report:
        if self == Cut():
            return report
        return replace(report, note=self.note, note_spending=self.spending, without_note=self.without_note)


def make_cut(
    planning: Planning,
    cache: PromptCache,
    proposal: Proposal,
    reason: Reason,
    previous: Plan | None,
    models: ModelUse,
    warnings: Warnings,
) -> tuple[Plan, Cut]:
    """All that the plan removes is archived when this returns."""
    if planning.only_amends(reason):
        return amend(planning, proposal, previous), Cut()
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
    plan = planning.commit(proposal._replace(plan=plan), room, models.wait, models.cancellation)
    return plan, Cut(answer.note.text if answer.note else None, answer.spending, answer.failure)


def amend(planning: Planning, proposal: Proposal, previous: Plan | None) -> Plan:
    """The plan stands for the same cut as `previous`, or for none."""
    plan = replace(proposal.plan, description=ONLY_REASONING)
    if previous:
        plan = replace(plan, description=previous.description, without_note=previous.without_note)
    return planning.commit(proposal._replace(plan=plan), 0, 0)


def _with_note(
    planning: Planning, proposal: Proposal, reason: Reason, previous: Plan | None, answer: Answer
) -> Proposal | None:
    noted = planning.propose(reason, previous, answer.note)
    if noted is None or not markup.note_in(noted.plan.notice):
        return None
    return noted if planning.tokens(noted.plan) <= max(planning.policy.limit, planning.tokens(proposal.plan)) else None
