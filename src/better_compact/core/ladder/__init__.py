"""The ladder: a list of stages, and the one loop that runs them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from better_compact.core.history import History, Kind
from better_compact.core.ladder import folding, notice, pruning, value
from better_compact.core.ladder.draft import Draft, Goal, Surroundings
from better_compact.core.ladder.folding import listing_line
from better_compact.core.ladder.pruning import shorten_pastes, shorten_records, shorten_tail, take
from better_compact.core.plan import Plan, Stage
from better_compact.core.tokens import block_tokens

_WORKING_SET_SHARE = 0.9
"""Of the room beside the fixed parts and the tail, what holds whole tool traffic while steps are folded."""
_LONGEST_REPLY_SHARE = 0.1


# The one loop that takes the mildest edits that reach the target.


class Proposal(NamedTuple):
    plan: Plan
    listings: Mapping[str, str]
    """Texts that the plan refers to, by ref. They must be archived, with the items, before the plan is used."""


def make_plan(history: History, goal: Goal, setting: Surroundings, previous: Plan | None = None) -> Proposal | None:
    """Go on from `previous`, which must fit `history`. None if there is nothing more to take."""
    if not history.items:
        return None
    draft = Draft(history, goal, previous)
    if draft.tokens + (previous.notice_tokens if previous else 0) > goal.target:
        draft.target -= notice.room_for(draft, setting)
        ladder = Ladder(draft)
        for stage in STAGES:
            stage(ladder)
    elif goal.binds_reasoning and goal.must_void_reasoning:
        pruning.void_reasoning(draft)
    return _finish(draft, setting, previous) if draft.freed else None


class Ladder:
    """One climb. Each stage takes only as much as the target asks for."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def void_bound_reasoning(self) -> None:
        if self.draft.goal.binds_reasoning:
            pruning.void_reasoning(self.draft)

    def shorten_pastes(self) -> None:
        shorten_pastes(self.draft)

    def remove_skills_and_reminders(self) -> None:
        take(self.draft, pruning.skills_and_reminders(self.draft), Stage.SKILLS)

    def supersede_reads(self) -> None:
        take(self.draft, pruning.superseded(self.draft), Stage.SUPERSEDED)

    def stub_old_results(self) -> None:
        draft = self.draft
        take(draft, pruning.spent_arguments(draft), Stage.OLD_TOOLS)
        take(draft, pruning.answered_arguments(draft), Stage.OLD_TOOLS)
        self._ranked, needed = value.rank(draft)
        self._working_set = _best(draft, needed, _working_room(draft)) if draft.goal.may_fold else []
        recent = _best(draft, self._ranked, draft.goal.recent_tools - _tail_tool_tokens(draft))
        self._stub_all_but(max(len(recent), len(self._working_set)), Stage.OLD_TOOLS)

    def remove_reasoning(self) -> None:
        take(self.draft, pruning.reasoning(self.draft), Stage.REASONING)

    def stub_remaining_results(self) -> None:
        self._stub_all_but(len(self._working_set), Stage.REMAINING_TOOLS)
        if not self.draft.goal.may_fold:
            take(self.draft, pruning.bare_stubs(self.draft), Stage.REMAINING_TOOLS)

    def fold_steps(self) -> None:
        draft = self.draft
        if draft.goal.may_fold and draft.excess > 0:
            draft.target -= draft.goal.summary_room
            shorten_records(draft)
            _fold(draft, self._working_set)

    def shorten_tail(self) -> None:
        draft, goal = self.draft, self.draft.goal
        spare = goal.target - draft.target
        if draft.tokens + spare > goal.ceiling:
            # Half-way, so that the next few steps do not meet the trigger again.
            shorten_tail(draft, (min(goal.target, goal.ceiling) + goal.ceiling) // 2 - spare)

    def _stub_all_but(self, best: int, stage: Stage) -> None:
        take(self.draft, pruning.tool_traffic(self.draft, self._ranked[: len(self._ranked) - best]), stage)


STAGES = (
    Ladder.void_bound_reasoning,
    Ladder.shorten_pastes,
    Ladder.remove_skills_and_reminders,
    Ladder.supersede_reads,
    Ladder.stub_old_results,
    Ladder.remove_reasoning,
    Ladder.stub_remaining_results,
    Ladder.fold_steps,
    Ladder.shorten_tail,
)


def _fold(draft: Draft, working_set: list[int]) -> None:
    """Fold around the working set, and give up its least valuable part while that is not enough."""
    reply = value.reply_under_discussion(draft)
    if sum(draft.sizes[index] for index in reply) <= draft.target * _LONGEST_REPLY_SHARE:
        working_set = working_set + reply
    while True:
        folding.collapse_runs(draft, working_set)
        folding.roll_up(draft, working_set)
        if draft.excess <= 0 or not working_set:
            return
        size = sum(draft.sizes[index] for index in working_set)
        kept = _best(draft, working_set, size - draft.excess)
        given_up = [index for index in working_set[: len(working_set) - len(kept)] if index not in reply]
        take(draft, pruning.tool_traffic(draft, given_up), Stage.REMAINING_TOOLS)
        working_set = kept


def _best(draft: Draft, ranked: Sequence[int], tokens: float) -> list[int]:
    """The end of `ranked` that fits `tokens`."""
    start = len(ranked)
    while start and draft.sizes[ranked[start - 1]] <= tokens:
        start -= 1
        tokens -= draft.sizes[ranked[start]]
    return list(ranked[start:])


def _working_room(draft: Draft) -> float:
    fixed = sum(draft.sizes[index] for index in draft.old(Kind.SYSTEM, Kind.PROMPT, Kind.RECORD, Kind.REMINDER))
    fixed += sum(draft.sizes[at] for at in draft.protected if at < draft.tail and draft.items[at].action.quotes_person)
    return _WORKING_SET_SHARE * (draft.target - fixed - sum(draft.sizes[draft.tail :]))


def _tail_tool_tokens(draft: Draft) -> int:
    return sum(
        size for item, size in zip(draft.items[draft.tail :], draft.sizes[draft.tail :], strict=True) if item.result
    )


def _finish(draft: Draft, setting: Surroundings, previous: Plan | None) -> Proposal:
    history = draft.history
    pruning.remove_old_notices(draft)
    removed_ref = _list_removed(draft, previous)
    text = notice.notice(draft, setting, removed_ref)
    notice_tokens = block_tokens(text)
    stop = max([draft.tail, *(index + 1 for index in draft.edits)])
    plan = Plan(
        format=setting.format,
        stop=stop,
        digest=history.digest(stop),
        tail=draft.tail,
        edits=tuple(sorted(draft.edits.values())),
        folds=tuple(draft.folds),
        notice=text,
        notice_tokens=notice_tokens,
        removed_ref=removed_ref,
        stages=tuple((stage.value, draft.freed[stage]) for stage in Stage if draft.freed[stage]),
        tokens_before=history.tokens - (previous.tokens_saved if previous else 0),
        tokens_after=draft.tokens + notice_tokens,
        tokens_saved=history.tokens - draft.tokens - notice_tokens,
        window=setting.window,
        voids_reasoning=draft.goal.binds_reasoning,
        transcript=setting.transcript,
    )
    return Proposal(plan, draft.listings)


def _list_removed(draft: Draft, previous: Plan | None) -> str:
    """Name what newly left with no stub of its own, and chain the list to the one before."""
    known = {edit.item for edit in previous.edits if edit.text is None} if previous else set()
    earlier = previous.removed_ref if previous else ""
    fresh = sorted(index for index, edit in draft.edits.items() if edit.text is None and index not in known)
    lines = list(dict.fromkeys(listing_line(draft.items[index]) for index in fresh if draft.items[index].content))
    if not lines:
        return earlier
    return draft.archive("\n".join([f"{earlier} earlier removals", *lines] if earlier else lines))
