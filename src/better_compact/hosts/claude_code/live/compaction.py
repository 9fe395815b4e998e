"""Answers the host's compaction, or archives everything ahead of the host's own summary."""

import json
from dataclasses import replace
from itertools import accumulate
from typing import Any

from better_compact.engine.planning import archive_whole, record_of
from better_compact.engine.policy import Policy, Reason
from better_compact.errors import DoesNotFit, InvalidInput
from better_compact.history.parts import RECORD_OPENING
from better_compact.hosts.claude_code.live.situation import WAY_BACK, Situation
from better_compact.hosts.claude_code.live.terms import attempt, keeping_what_was_named, pruning_is_enough
from better_compact.hosts.claude_code.live.view import View, view_of_rows
from better_compact.settings.side_model import summarizer_for
from better_compact.store.sessions import SessionRecord
from better_compact.summaries.relay import Relay

UNASKED = {"trigger": Reason.TRIGGER, "cold": Reason.COLD_CACHE}
"""The compactions that the plugin starts itself, by the names that it passes on."""
_MOST_ANSWERS = 200
_ROUND_BYTES = 3 << 20
"""The host reads at most 4 MB of what a program prints."""
_WHY = {
    Reason.TRIGGER: " at the trigger",
    Reason.COLD_CACHE: " since the prompt cache had expired",
    Reason.OVERFLOW: " since the request was too long",
}


def compact(situation: Situation) -> dict[str, Any]:
    """Gives the rows that stand, or a reason to skip, or requests for the host's model to answer first."""
    request = situation.request
    view = view_of_rows(situation, request.need("rows", list))
    policy, trigger = situation.policy(view.model), request.need("trigger", str)
    reason = _reason(trigger, view, policy)
    view = keeping_what_was_named(view, policy, reason)
    if pruning_is_enough(situation, view, policy, reason):
        policy = replace(policy, may_fold=False)
    answers = request.maybe("answers", dict) or {}
    relay, warnings = Relay(answers), list[str]()
    try:
        summarizer = summarizer_for(situation.settings, lent=relay)
    except InvalidInput as error:
        summarizer, warnings = None, [f"{error} Digests stand in for summaries."]

    outcome, carried = attempt(situation, view, policy, reason, summarizer)
    before, after = view.tokens, view.calibration.real(carried.tokens)
    # The host must get under its threshold now, or it would ask again before every request.
    if trigger == "auto" and (after >= before or after > (policy.host_threshold or policy.window)):
        raise DoesNotFit(f"What cannot be pruned, such as typed text and tool definitions, takes {after:,} tokens.")
    if outcome.plan is None or after >= before:
        return {"skip": "Better Compact found nothing to remove", "warnings": warnings}
    if relay.unanswered and len(answers) < _MOST_ANSWERS:
        return {"requests": one_round(relay.unanswered), "atOnce": policy.preset.summarizer_concurrency}

    situation.store.sessions.put(_record(situation, view), outcome.plan)
    report = outcome.report
    spent = f" Summaries: {report.summary_spending}." if report.summary_spending.calls else ""
    whose = "a subagent's context " if situation.agent else ""
    # A subagent's threshold is not known, so neither is whether its request was refused.
    why = "" if situation.agent else _WHY.get(reason, "")
    return {
        "rows": carried.rows,
        "tokensAfter": round(carried.tokens * view.calibration.scale),
        "text": f"Pruned {whose}from {before:,} to {after:,} tokens{why}, and archived the rest.{spent}",
        "warnings": [*warnings, *report.warnings],
    }


def archive(situation: Situation) -> dict[str, Any]:
    """Gives the text that follows the host's summary."""
    view, store = view_of_rows(situation, situation.request.need("rows", list)), situation.store
    record = _record(situation, view)
    archive_whole(store, record, view.conversation.history.items)
    return {
        "text": f"{RECORD_OPENING}, not a message from the user.] Better Compact archived all that the summary above "
        f"replaces. To get any of it back, {WAY_BACK}, or grep the plain-text transcript: "
        f"{store.archive.transcript_path(record.transcript)}"
    }


def one_round(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As many as the host will read, and at least one. The rest are asked for again."""
    totals = accumulate(len(json.dumps(request)) for request in requests)
    return requests[: max(sum(total <= _ROUND_BYTES for total in totals), 1)]


def _reason(trigger: str, view: View, policy: Policy) -> Reason:
    if trigger == "auto":
        # The host calls both its threshold and a refused request that. Below the trigger it can only be the latter.
        return Reason.TRIGGER if view.tokens > policy.trigger else Reason.OVERFLOW
    return UNASKED.get(trigger, Reason.MANUAL)


def _record(situation: Situation, view: View) -> SessionRecord:
    record = record_of(situation.store, situation.session, situation.project)
    return record.held_by(view.source) if view.source else record
