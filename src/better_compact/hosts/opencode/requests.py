"""What happens before each request to the model, and while the session waits for the next."""

from typing import Any

from better_compact.engine.idle import CacheUse, before_message, cache_expiry, while_idle
from better_compact.engine.policy import Reason
from better_compact.engine.report import Report
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.opencode import texts
from better_compact.hosts.opencode.situation import Situation


def prompt(situation: Situation, request: Request) -> dict[str, Any]:
    """OpenCode would judge a new prompt by the last reply's usage, which can be from a model with a larger window."""
    return {"goes_first": situation.policy.automatic}


def prepare(situation: Situation, request: Request) -> dict[str, Any]:
    session, settings = situation.session, situation.settings
    session.state.pop("use", None)
    if not situation.is_served:
        session.live.cancel_summaries()
        return {"patches": session.changes_to({}), "hide_recall": not settings.enabled}
    was_asked = session.state.pop("asked", False) and not situation.refusal
    # Nothing is held back here, so a request in the middle of a run can find the cache cold too.
    is_cold = situation.may_compact_idle and before_message(situation.expiry, now=situation.now, busy=False)
    outcome = situation.prepare(Reason.MANUAL if was_asked else Reason.COLD_CACHE if is_cold else None, sending=True)
    report = session.state["report"] = outcome.report
    if not situation.is_subagent:
        session.state["use"] = CacheUse(situation.now, situation.model.key)
    return {
        "patches": session.changes_to(outcome.patches),
        "notice": texts.compacted(report) if report.compacted else _question(situation, report),
        "warnings": [*report.warnings, *([] if situation.model.window else [situation.refusal])],
        "variants": situation.model.variant_by_effort(),
        "log": settings.debug and report.as_dict(),
    }


def idle(situation: Situation, request: Request) -> dict[str, Any]:
    """Gives the seconds to `wait`, or says that it is `due` and wants to be called again with the history."""
    state = situation.session.state
    has_history = request.maybe("delta", dict) is not None
    if "use" not in state or not situation.may_compact_idle:
        return {}
    # Another process may have gone on with the session.
    uses = situation.cache_uses if has_history else [state["use"]]
    state["use"] = uses[-1] if uses else state["use"]
    expiry = cache_expiry(uses, situation.model.key, situation.policy.cache_ttl)
    check = while_idle(expiry, now=situation.now, busy=bool(request.maybe("busy", bool)))
    if not (check.compact and has_history):
        return {"wait": check.wait, "due": check.compact}
    del state["use"]
    outcome = situation.prepare(Reason.COLD_CACHE, sending=False)
    report = state["report"] = outcome.report
    return {
        "patches": situation.session.changes_to(outcome.patches),
        "notice": texts.compacted(report) if report.compacted else "",
        "warnings": report.warnings,
    }


def _question(situation: Situation, report: Report) -> str:
    """A plugin cannot hold a request for an answer, so it asks once and the command says yes."""
    settings, state = situation.settings, situation.session.state
    is_due = settings.permission == "ask" and settings.automatic and report.tokens_after > report.trigger
    was_due, state["due"] = state.get("due"), is_due
    return texts.may_we(report) if is_due and not was_due else ""
