"""`/better-compact` and its subcommands. None of them calls the model."""

from typing import Any

from better_compact.engine.breakdown import break_down, stored_plan
from better_compact.engine.policy import Reason
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode import texts
from better_compact.hosts.opencode.situation import Situation


def run(situation: Situation, request: Request) -> dict[str, Any]:
    word = request.need("arguments", str).strip().lower()
    live = situation.session.live
    history = live.conversation.history
    if not situation.settings.commands_enabled:
        return {"text": "Better Compact's commands are off: `commands.enabled` is false."}
    if word not in ("", "context", "stats"):
        return {"text": texts.help(unknown="" if word == "help" else word)}
    if not history.items:
        return {"text": "This session holds nothing yet."}
    if not word:
        return _compact(situation, request)
    plan = stored_plan(live.store, live.id, history) if situation.is_served else None
    breakdown = break_down(history, plan, calibration=situation.calibration)
    show = texts.context if word == "context" else texts.stats
    return {"text": show(situation, breakdown, plan)}


def _compact(situation: Situation, request: Request) -> dict[str, Any]:
    session = situation.session
    if situation.refusal:
        return {"text": situation.refusal}
    if request.maybe("busy", bool):
        session.state["asked"] = True
        return {"text": "Compacting before the next request."}
    # Digests stand in until the next request sets their summaries to be written.
    summarizer, session.live.summarizer = session.live.summarizer, None
    try:
        outcome = situation.prepare(Reason.MANUAL, sending=False)
    finally:
        session.live.summarizer = summarizer
    report = session.state["report"] = outcome.report
    return {
        "text": texts.asked_for(report),
        "patches": session.changes_to(outcome.patches),
        "warnings": report.warnings,
    }
