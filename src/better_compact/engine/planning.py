"""Makes a plan and archives what it removes. Live sessions and closed files both come through here."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from better_compact.engine.calibration import Calibration
from better_compact.engine.policy import Policy, Reason
from better_compact.engine.report import Report
from better_compact.errors import DoesNotFit
from better_compact.formats.conversation import Conversation
from better_compact.history.items import History
from better_compact.history.parts import Kind
from better_compact.ladder.goal import Setting
from better_compact.ladder.planner import Proposal, make_plan
from better_compact.plan.model import Plan
from better_compact.store import Store
from better_compact.store.sessions import SessionRecord, key_of

_LEAST_GAIN = 100


@dataclass(frozen=True)
class Planning:
    """One conversation under one policy."""

    store: Store
    record: SessionRecord
    conversation: Conversation
    policy: Policy
    calibration: Calibration = Calibration()  # noqa: RUF009

    def estimate(self, plan: Plan | None) -> int:
        """The size of the request under `plan`, before calibration."""
        return self.policy.overhead + self.conversation.history.tokens - (plan.tokens_saved if plan else 0)

    def tokens(self, plan: Plan | None) -> int:
        return self.calibration.real(self.estimate(plan))

    def propose(self, reason: Reason, previous: Plan | None = None) -> Proposal | None:
        """Writes nothing. None if there is nothing worth removing."""
        goal = self.policy.goal(reason, self.tokens(previous), self.calibration)
        setting = Setting(
            format=self.conversation.format.name,
            window=self.policy.window,
            transcript=str(self.store.archive.transcript_path(self.record.transcript)),
            way_back=self.policy.way_back,
        )
        proposal = make_plan(self.conversation.history, goal, setting, previous)
        if proposal is None or (goal.binds_reasoning and goal.must_void_reasoning):
            return proposal
        least = 1 if proposal.plan.tokens_before > goal.ceiling else _LEAST_GAIN
        return proposal if proposal.plan.tokens_before - proposal.plan.tokens_after >= least else None

    def archive(self, proposal: Proposal) -> None:
        """Must have returned before the plan is used. The transcript takes the whole range, so it reads in order."""
        items = self.conversation.history.items[: proposal.plan.stop]
        removable = (item for item in items if item.kind is not Kind.SYSTEM)
        self.store.archive.add(self.record.transcript, removable, proposal.listings.values())

    def report(self, previous: Plan | None, plan: Plan | None, reason: Reason | None, *warnings: str) -> Report:
        fresh = plan if plan is not previous else None
        return Report(
            raw_tokens=self.tokens(None),
            tokens_before=self.tokens(previous),
            tokens_after=self.tokens(plan),
            target=self.policy.target(reason, self.tokens(previous)),
            trigger=self.policy.trigger,
            window=self.policy.window,
            reason=reason.value if fresh and reason else None,
            stages={name: round(freed * self.calibration.scale) for name, freed in fresh.stages} if fresh else {},
            transcript=plan.transcript if plan else None,
            warnings=warnings,
        )

    def does_not_fit(self, plan: Plan | None, limit: int) -> DoesNotFit:
        parts = _remaining(self.conversation.history, plan)
        parts["system prompt and tool definitions"] += self.policy.overhead - self.calibration.estimate(0)
        named = ", ".join(
            f"{name} {round(size * self.calibration.scale):,}" for name, size in parts.most_common() if size
        )
        return DoesNotFit(
            f"What cannot be removed takes {self.tokens(plan):,} tokens, and the limit is {limit:,}: {named}. "
            "Nothing was lost. Shorten the largest of these, or use a model with a larger window."
        )


def new_record(session: str, project: str | None = None, source: str = "") -> SessionRecord:
    return SessionRecord(session, key_of(session), project or str(Path.cwd()), source)


def _remaining(history: History, plan: Plan | None) -> "Counter[str]":
    sizes = {index: item.tokens for index, item in enumerate(history.items)}
    parts = Counter[str]()
    if plan:
        sizes.update({edit.item: edit.tokens for edit in plan.edits})
        sizes.update({index: 0 for fold in plan.folds for index in fold.items})
        parts["archive records"] = plan.notice_tokens + sum(fold.tokens for fold in plan.folds)
    names = {Kind.SYSTEM: "system prompt and tool definitions", Kind.PROMPT: "typed text", Kind.REMINDER: "reminders"}
    for index, size in sizes.items():
        parts[names.get(history.items[index].kind, "the latest steps and todo state")] += size
    return parts
