"""Answers the host's compaction, or archives everything ahead of the host's own summary."""

import json
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from better_compact.core.markup import RECORD_OPENING
from better_compact.core.policy import Reason
from better_compact.engine.mildest_cut import mildest_options
from better_compact.engine.outcome import Outcome, Rewrite
from better_compact.engine.report import Report
from better_compact.engine.session import SUMMARY_WAIT, Session
from better_compact.engine.session_archive import list_archived
from better_compact.errors import DoesNotFit
from better_compact.hosts import status_text
from better_compact.hosts.claude_code import events, shelter
from better_compact.hosts.claude_code.call import RECALL_HINT, HookCall
from better_compact.hosts.claude_code.replacement import ALREADY_IN_VIEW, Replacement, replacement_for
from better_compact.hosts.claude_code.stored_lists import lists_of, row_data
from better_compact.hosts.claude_code.undoing import without_last_cut
from better_compact.hosts.claude_code.view import View, view_of_rows
from better_compact.store import key_of
from better_compact.summaries.relay import Relay

REASONS: dict[events.Cause, Reason] = {
    "trigger": Reason.TRIGGER,
    "cold": Reason.COLD_CACHE,
    "pays": Reason.PAYS,
    "mode": Reason.HISTORY_CHANGE,
}
_WHY = {
    Reason.PAYS: " since carrying old work had cost as much as a cut",
    Reason.TRIGGER: " at the trigger",
    Reason.COLD_CACHE: " since the prompt cache had expired",
    Reason.OVERFLOW: " since the request was too long",
    Reason.HISTORY_CHANGE: " so that auto mode reads your words and no tool output",
}
_MOST_ANSWERS = 200
_ROUND_BYTES = 3 << 20
"""The host reads at most 4 MB of what a program prints."""


def compact(call: HookCall, event: events.Compact) -> events.Compacted:
    view = view_of_rows(call, event.rows)
    if event.trigger == "undo":
        return _undo(call, view)
    state, session, relay = call.state(view), call.open(view), Relay(event.answers)
    reason = _reason(event, view, session.status(state).report.trigger)
    measure = partial(size_after, call, view)
    options = mildest_options(session, call.options, state, reason, measure)
    session.configure(options, call.source.load(), lent=relay)

    def is_too_large(after: int) -> bool:
        """The host must get under its threshold now, or it would ask again before every request."""
        is_forced = event.trigger == "auto" and not event.is_idle
        return is_forced and (after >= view.tokens or after > (state.threshold or state.window))

    def awaits_summaries() -> bool:
        return bool(relay.unanswered) and len(event.answers) < _MOST_ANSWERS

    def is_taken(outcome: Outcome) -> bool:
        after = measure(outcome)
        is_useful = is_exposed(call, view) or (outcome.plan is not None and after < view.tokens)
        return is_useful and not is_too_large(after)

    rewrite = Rewrite(
        is_taken=lambda outcome: is_taken(outcome) and not awaits_summaries(), file=view.source, keeps_plan=True
    )
    outcome = session.prepare(state, reason, rewrite=rewrite, own_model=relay, wait=SUMMARY_WAIT)
    if not is_taken(outcome):
        if is_too_large(after := measure(outcome)):
            raise DoesNotFit(f"What cannot be pruned, such as typed text and tool definitions, takes {after:,} tokens.")
        warnings = [*outcome.report.warnings, *session.warnings.take()]
        return {"skip": "Better Compact found nothing to remove", "warnings": warnings}
    if awaits_summaries():
        return {"requests": one_round(relay.unanswered), "atOnce": options.preset.summarizer_concurrency}

    return _compacted(call, session, view, outcome, _line_for_the_person(event, outcome.report, reason))


def prepare_undo(call: HookCall, view: View | None, *, dry_run: bool) -> tuple[Session, View, Outcome]:
    """An undo is a compaction too, whose record quotes all that the last cut removed. Raises InvalidInput."""
    shown, whole = view.tokens if view else 0, without_last_cut(view)
    session, rewrite = call.open(whole), Rewrite(dry_run=dry_run, size_after=partial(size_after, call, whole))
    return session, whole, session.prepare(replace(call.state(whole), tokens=shown), Reason.UNDO, rewrite=rewrite)


def _undo(call: HookCall, view: View) -> events.Compacted:
    session, whole, outcome = prepare_undo(call, view, dry_run=False)
    text = f"{status_text.undone(outcome.report)} Older reasoning and pictures stay in the archive."
    return _compacted(call, session, whole, outcome, text)


def _compacted(call: HookCall, session: Session, view: View, outcome: Outcome, text: str) -> events.Compacted:
    # A record holds no reasoning and no picture, even of the steps that the plan leaves alone.
    session.archive()
    new = _replacement(call, view, outcome)
    if new.recalled:
        call.store.archive.add(key_of(session.id), (), [new.recalled])
    return {
        "record": new.summary,
        "rows": new.rows,
        "isSheltered": bool(new.recalled),
        "standing": new.standing,
        "pointer": ALREADY_IN_VIEW,
        "lists": row_data(call.store, key_of(session.id), lists_of(outcome.plan)),
        "tokensAfter": round(new.tokens * view.calibration.scale),
        "text": text,
        "warnings": list(outcome.report.warnings),
    }


def archive(call: HookCall, event: events.Archive) -> events.Compacted:
    """Gives the text that follows the host's summary."""
    view = view_of_rows(call, event.rows)
    session = call.open(view)
    transcript = session.archive(file=view.source)
    listing = list_archived(call.store, session.id, session.conversation)
    return {
        "lists": row_data(call.store, key_of(session.id), [listing]),
        "text": f"{RECORD_OPENING}, not a message from the user.] Better Compact archived all that the summary above "
        f"replaces, and lists it at {listing}. To get any of it back, {RECALL_HINT}, "
        f"or grep the plain-text transcript: {transcript}",
    }


def size_after(call: HookCall, view: View, outcome: Outcome) -> int:
    """The host may not let all of a plan be carried out."""
    return view.calibration.real(_replacement(call, view, outcome).tokens)


def is_exposed(call: HookCall, view: View) -> bool:
    """Whether the classifier reads a record that was written for another permission mode."""
    return call.event.is_classified and any(map(shelter.exposes, shelter.without_frame(view.lines)))


def one_round(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As many as the host will read, and at least one. The rest are asked for again."""
    totals = accumulate(len(json.dumps(request)) for request in requests)
    return requests[: max(sum(total <= _ROUND_BYTES for total in totals), 1)]


def _replacement(call: HookCall, view: View, outcome: Outcome) -> Replacement:
    event = call.event
    restored = () if isinstance(event, events.Compact) and event.is_alone else view.restored
    lines = view.conversation.messages
    return replacement_for(lines, view.listed, restored, outcome.patches, sheltered=event.is_classified)


def _reason(event: events.Compact, view: View, our_trigger: int) -> Reason:
    if event.trigger != "auto":
        return next((reason for cause, reason in REASONS.items() if cause == event.trigger), Reason.MANUAL)
    # The host says "auto" of its idle compaction, its threshold and a refused request alike.
    if event.is_idle:
        return Reason.COLD_CACHE
    return Reason.TRIGGER if view.tokens > our_trigger else Reason.OVERFLOW


def _line_for_the_person(event: events.Compact, report: Report, reason: Reason) -> str:
    why = _WHY.get(reason, "")
    if not report.compacted:
        return f"Rewrote the record{_WHY[Reason.HISTORY_CHANGE]}. Reasoning and pictures moved to the archive."
    if event.trigger == "auto" and event.agent_id:
        # A subagent's threshold is not known, so neither is whether its request was refused.
        why = ""
    elif event.trigger == "auto" and event.is_idle:
        why = " since the prompt cache was about to expire"
    whose = "a subagent's context " if event.agent_id else ""
    spent = f" Summaries: {report.summary_spending}." if report.summary_spending.calls else ""
    noted = " The agent left itself a note." if report.note else ""
    sizes = f"from {report.tokens_before:,} to {report.tokens_after:,} tokens"
    return f"Pruned {whose}{sizes}{why}, and archived the rest.{noted}{spent}"
