"""Runs the ladder on a view, with two allowances for a target that the host's own prompt and the tail fill."""

from dataclasses import replace

from better_compact.engine.one_shot import Outcome, compact_once
from better_compact.engine.own_notes import with_parts
from better_compact.engine.policy import Policy, Reason
from better_compact.formats.claude_code import FORMAT
from better_compact.formats.conversation import Conversation
from better_compact.hosts.claude_code.live.carrying import Carried, carry_out
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.hosts.claude_code.live.view import View
from better_compact.summaries.summarizer import Summarizer

_NEAR_ENOUGH = 1.1
_NAMED_SHARE = 0.25
"""Of the conversation, at most."""


def attempt(
    situation: Situation,
    view: View,
    policy: Policy,
    reason: Reason,
    summarizer: Summarizer | None = None,
    *,
    dry_run: bool = False,
) -> tuple[Outcome, Carried]:
    outcome = compact_once(
        situation.store,
        view.conversation,
        policy,
        session=situation.session,
        project=situation.project,
        source=view.source,
        reason=reason,
        calibration=view.calibration,
        dry_run=dry_run,
        summarizer=summarizer,
    )
    return outcome, carry_out(view.conversation.messages, view.listed, outcome.patches)


def pruning_is_enough(situation: Situation, view: View, policy: Policy, reason: Reason) -> bool:
    """Else the ladder would fold every step, and have a summary written, to free next to nothing."""
    outcome, folded = attempt(situation, view, policy, reason, dry_run=True)
    if not (outcome.plan and outcome.plan.folds):
        return False
    _, pruned = attempt(situation, view, replace(policy, may_fold=False), reason, dry_run=True)
    reachable = max(outcome.report.target, view.calibration.real(folded.tokens))
    return view.calibration.real(pruned.tokens) <= min(reachable * _NEAR_ENOUGH, policy.trigger, view.tokens - 1)


def keeping_what_was_named(view: View, policy: Policy, reason: Reason) -> View:
    """The ladder takes the tool traffic that instructions name last, but would still take it. The newest is pinned."""
    goal, history = policy.goal(reason, view.tokens, view.calibration), view.conversation.history
    room, named = min(goal.recent_tools / 2, history.tokens * _NAMED_SHARE), set[str]()
    for item in reversed(history.items) if goal.keep_words else ():
        if item.result and item.tokens <= room and any(map(item.content.lower().__contains__, goal.keep_words)):
            named.add(item.part.call_id)
            room -= item.tokens
    if not named:
        return view
    format = with_parts(FORMAT, lambda part: replace(part, pinned=True) if part.call_id in named else part)
    return replace(view, conversation=Conversation(format, view.conversation.messages))
