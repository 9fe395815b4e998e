"""Answers the host's compaction, or archives everything ahead of the host's own summary."""

import json
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from better_compact.core.history import RECORD_OPENING
from better_compact.core.policy import HostState, Policy, Reason
from better_compact.engine.session import Outcome, Session
from better_compact.engine.stored_plans import list_archived
from better_compact.errors import DoesNotFit
from better_compact.hosts.claude_code.handover import ALREADY_IN_VIEW, hand_over
from better_compact.hosts.claude_code.rows import rows_for
from better_compact.hosts.claude_code.view import WAY_BACK, HookCall, View, view_of_rows
from better_compact.summaries.exchange import Relay

UNASKED = {"trigger": Reason.TRIGGER, "cold": Reason.COLD_CACHE, "pays": Reason.PAYS}
"""The compactions that the plugin starts itself, by the names that it passes on."""
_MOST_ANSWERS = 200
_ROUND_BYTES = 3 << 20
"""The host reads at most 4 MB of what a program prints."""
_WHY = {
    Reason.PAYS: " since carrying old work had cost as much as a cut",
    Reason.TRIGGER: " at the trigger",
    Reason.COLD_CACHE: " since the prompt cache had expired",
    Reason.OVERFLOW: " since the request was too long",
}

_NEAR_ENOUGH = 1.1


class Compacted(NamedTuple):
    answer: dict[str, Any]
    """What the plugin gives the host."""
    estimate: int


def compact(call: HookCall) -> dict[str, Any]:
    """Gives what stands, or a reason to skip, or requests for the host's model to answer first."""
    request = call.request
    view = view_of_rows(call, request.need("rows", list))
    trigger, state, session = request.need("trigger", str), call.state(view), call.open(view)
    answers = request.maybe("answers", dict) or {}
    relay, options, policy = Relay(answers), session.options, session.policy(state)
    reason = _reason(call, view, policy)
    if not policy.drops_all_work and _pruning_is_enough(call, session, state, view, reason):
        options = replace(options, may_fold=False)
    session.configure(call.source.load(), lent=relay)

    outcome = session.rewrite(state, reason, options=options)
    answer, estimate = compacted(call, view, outcome)
    before, after = view.tokens, view.calibration.real(estimate)
    # The host must get under its threshold now, or it would ask again before every request.
    if trigger == "auto" and not call.is_idle and (after >= before or after > (state.threshold or state.window)):
        raise DoesNotFit(f"What cannot be pruned, such as typed text and tool definitions, takes {after:,} tokens.")
    if outcome.plan is None or after >= before:
        return {
            "skip": "Better Compact found nothing to remove",
            "warnings": [*outcome.report.warnings, *session.warnings.take()],
        }
    if relay.unanswered and len(answers) < _MOST_ANSWERS:
        return {"requests": one_round(relay.unanswered), "atOnce": options.preset.summarizer_concurrency}

    # A record holds no reasoning and no picture, even of the steps that the plan leaves alone.
    session.archive_all()
    session.note_file(view.source, outcome.plan)
    report = outcome.report
    spent = f" Summaries: {report.summary_spending}." if report.summary_spending.calls else ""
    sizes = f"from {report.tokens_before:,} to {report.tokens_after:,} tokens"
    whose = "a subagent's context " if call.agent else ""
    return {
        **answer,
        "tokensAfter": round(estimate * view.calibration.scale),
        "text": f"Pruned {whose}{sizes}{_why(call, reason)}, and archived the rest.{spent}",
        "warnings": report.warnings,
    }


def compacted(call: HookCall, view: View, outcome: Outcome) -> Compacted:
    lines = view.conversation.messages
    if not call.takes_a_record:
        rows, estimate = rows_for(lines, view.listed, outcome.patches)
        return Compacted({"rows": rows}, estimate)
    restored = () if call.request.maybe("isAlone", bool) else view.restored
    text, rows, standing, estimate = hand_over(lines, view.listed, restored, outcome.patches)
    return Compacted({"record": text, "rows": rows, "standing": standing, "pointer": ALREADY_IN_VIEW}, estimate)


def archive(call: HookCall) -> dict[str, Any]:
    """Gives the text that follows the host's summary."""
    view = view_of_rows(call, call.request.need("rows", list))
    session = call.open(view)
    transcript = session.archive_all()
    listing = list_archived(session.store, session.id, session.conversation.history)
    session.note_file(view.source)
    return {
        "text": f"{RECORD_OPENING}, not a message from the user.] Better Compact archived all that the summary above "
        f"replaces, and lists it at {listing}. To get any of it back, {WAY_BACK}, "
        f"or grep the plain-text transcript: {transcript}"
    }


def one_round(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As many as the host will read, and at least one. The rest are asked for again."""
    totals = accumulate(len(json.dumps(request)) for request in requests)
    return requests[: max(sum(total <= _ROUND_BYTES for total in totals), 1)]


def _reason(call: HookCall, view: View, policy: Policy) -> Reason:
    trigger = call.request.need("trigger", str)
    if trigger != "auto":
        return UNASKED.get(trigger, Reason.MANUAL)
    # The host says that of its idle compaction, its threshold and a refused request alike.
    if call.is_idle:
        return Reason.COLD_CACHE
    return Reason.TRIGGER if view.tokens > policy.trigger else Reason.OVERFLOW


def _why(call: HookCall, reason: Reason) -> str:
    if call.request.need("trigger", str) != "auto":
        return _WHY.get(reason, "")
    # A subagent's threshold is not known, so neither is whether its request was refused.
    return "" if call.agent else " since the prompt cache was about to expire" if call.is_idle else _WHY[reason]


def _pruning_is_enough(call: HookCall, session: Session, state: HostState, view: View, reason: Reason) -> bool:
    """For a target that the host's own prompt and the tail fill.

    Else the ladder would fold every step, and have a summary written, to free next to nothing.
    """
    folded = session.rewrite(state, reason, dry_run=True)
    if not (folded.plan and folded.plan.folds):
        return False
    pruned = session.rewrite(state, reason, options=replace(session.options, may_fold=False), dry_run=True)
    after_folding, after_pruning = (
        view.calibration.real(compacted(call, view, each).estimate) for each in (folded, pruned)
    )
    reachable = max(folded.report.target, after_folding)
    return after_pruning <= min(reachable * _NEAR_ENOUGH, folded.report.trigger, view.tokens - 1)
