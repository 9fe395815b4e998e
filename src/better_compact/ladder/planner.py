"""The one loop that takes the mildest edits that reach the target."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from better_compact.history.items import History
from better_compact.history.parts import Kind
from better_compact.history.tokens import block_tokens
from better_compact.ladder import folding, notice, oversized, pruning, value
from better_compact.ladder.digest import listing_line
from better_compact.ladder.draft import Draft
from better_compact.ladder.goal import Goal, Setting
from better_compact.ladder.pruning import take
from better_compact.plan.model import Plan, Stage

_WORKING_SET_SHARE = 0.9
"""Of the room beside the fixed parts and the tail, what holds whole tool traffic while steps are folded."""
_LONGEST_REPLY_SHARE = 0.1


class Proposal(NamedTuple):
    plan: Plan
    listings: Mapping[str, str]
    """Texts that the plan refers to, by ref. They must be archived, with the items, before the plan is used."""


def make_plan(history: History, goal: Goal, setting: Setting, previous: Plan | None = None) -> Proposal | None:
    """Go on from `previous`, which must fit `history`. None if there is nothing more to take."""
    if not history.items:
        return None
    draft = Draft(history, goal, previous)
    if draft.tokens + (previous.notice_tokens if previous else 0) > goal.target:
        draft.target -= notice.room_for(draft, setting)
        _climb(draft)
    elif goal.binds_reasoning and goal.must_void_reasoning:
        pruning.void_reasoning(draft)
    return _finish(draft, setting, previous) if draft.freed else None


def _climb(draft: Draft) -> None:
    goal = draft.goal
    if goal.binds_reasoning:
        pruning.void_reasoning(draft)
    oversized.shorten_pastes(draft)
    take(draft, pruning.skills_and_reminders(draft), Stage.SKILLS)
    take(draft, pruning.superseded(draft), Stage.SUPERSEDED)

    take(draft, pruning.spent_arguments(draft), Stage.OLD_TOOLS)
    take(draft, pruning.answered_arguments(draft), Stage.OLD_TOOLS)
    ranked, needed = value.rank(draft)
    working_set = _best(draft, needed, _working_room(draft)) if goal.may_fold else []
    recent = _best(draft, ranked, goal.recent_tools - _tail_tool_tokens(draft))
    take(
        draft, pruning.tool_traffic(draft, ranked[: len(ranked) - max(len(recent), len(working_set))]), Stage.OLD_TOOLS
    )
    take(draft, pruning.reasoning(draft), Stage.REASONING)
    take(draft, pruning.tool_traffic(draft, ranked[: len(ranked) - len(working_set)]), Stage.REMAINING_TOOLS)

    if not goal.may_fold:
        take(draft, pruning.bare_stubs(draft), Stage.REMAINING_TOOLS)
    elif draft.excess > 0:
        draft.target -= goal.summary_room
        oversized.shorten_records(draft)
        _fold(draft, working_set)

    spare = goal.target - draft.target
    if draft.tokens + spare > goal.ceiling:
        # Half-way, so that the next few steps do not meet the trigger again.
        oversized.shorten_tail(draft, (min(goal.target, goal.ceiling) + goal.ceiling) // 2 - spare)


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


def _finish(draft: Draft, setting: Setting, previous: Plan | None) -> Proposal:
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
