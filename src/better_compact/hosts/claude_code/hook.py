"""What the plugin asks of Python while a session is open. Each call is one run of `better-compact claude --hook`."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import IO, Any

from better_compact.core.cache import CacheUse, cache_expiry
from better_compact.core.history import RECORD_OPENING
from better_compact.core.plan import Plan
from better_compact.core.policy import PRESETS, HostState, Policy, Reason
from better_compact.engine.session import Outcome, Session
from better_compact.engine.status import Status
from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput
from better_compact.formats.models import usual_cache_ttl
from better_compact.hosts.bridge.protocol import LONGEST_LINE, Request
from better_compact.hosts.claude_code import meter
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.rows import PlannedRows, rows_for
from better_compact.hosts.claude_code.view import WAY_BACK, HookCall, View, view_of_file, view_of_rows
from better_compact.store.folder import FolderStore
from better_compact.summaries.exchange import Relay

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

_NEAR_ENOUGH = 1.1


PROTOCOL = 1


# Answers the host's compaction, or archives everything ahead of the host's own summary.


def compact(call: HookCall) -> dict[str, Any]:
    """Gives the rows that stand, or a reason to skip, or requests for the host's model to answer first."""
    request = call.request
    view = view_of_rows(call, request.need("rows", list))
    trigger, state, session = request.need("trigger", str), call.state(view), call.open(view)
    answers = request.maybe("answers", dict) or {}
    relay, options, policy = Relay(answers), session.options, session.policy(state)
    reason = _reason(trigger, view, policy)
    if pruning_is_enough(session, state, view, reason):
        options = replace(options, may_fold=False)
    session.configure(call.source.load(), lent=relay)

    outcome = session.rewrite(state, reason, options=options)
    planned = _rows_under(view, outcome)
    before, after = view.tokens, view.calibration.real(planned.tokens)
    # The host must get under its threshold now, or it would ask again before every request.
    if trigger == "auto" and (after >= before or after > (state.threshold or state.window)):
        raise DoesNotFit(f"What cannot be pruned, such as typed text and tool definitions, takes {after:,} tokens.")
    if outcome.plan is None or after >= before:
        return {
            "skip": "Better Compact found nothing to remove",
            "warnings": [*outcome.report.warnings, *session.warnings.take()],
        }
    if relay.unanswered and len(answers) < _MOST_ANSWERS:
        return {"requests": one_round(relay.unanswered), "atOnce": options.preset.summarizer_concurrency}

    session.note_file(view.source, outcome.plan)
    report = outcome.report
    spent = f" Summaries: {report.summary_spending}." if report.summary_spending.calls else ""
    whose = "a subagent's context " if call.agent else ""
    # A subagent's threshold is not known, so neither is whether its request was refused.
    why = "" if call.agent else _WHY.get(reason, "")
    return {
        "rows": planned.rows,
        "tokensAfter": round(planned.tokens * view.calibration.scale),
        "text": f"Pruned {whose}from {before:,} to {after:,} tokens{why}, and archived the rest.{spent}",
        "warnings": report.warnings,
    }


def archive(call: HookCall) -> dict[str, Any]:
    """Gives the text that follows the host's summary."""
    view = view_of_rows(call, call.request.need("rows", list))
    session = call.open(view)
    transcript = session.archive_all()
    session.note_file(view.source)
    return {
        "text": f"{RECORD_OPENING}, not a message from the user.] Better Compact archived all that the summary above "
        f"replaces. To get any of it back, {WAY_BACK}, or grep the plain-text transcript: {transcript}"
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


# Runs the ladder on a view, with two allowances for a target that the host's own prompt and the tail fill.


def _rows_under(view: View, outcome: Outcome) -> PlannedRows:
    return rows_for(view.conversation.messages, view.listed, outcome.patches)


def pruning_is_enough(session: Session, state: HostState, view: View, reason: Reason) -> bool:
    """Else the ladder would fold every step, and have a summary written, to free next to nothing."""
    folded = session.rewrite(state, reason, dry_run=True)
    if not (folded.plan and folded.plan.folds):
        return False
    pruned = session.rewrite(state, reason, options=replace(session.options, may_fold=False), dry_run=True)
    after_folding, after_pruning = (view.calibration.real(_rows_under(view, each).tokens) for each in (folded, pruned))
    reachable = max(folded.report.target, after_folding)
    return after_pruning <= min(reachable * _NEAR_ENOUGH, folded.report.trigger, view.tokens - 1)


# Whether to compact between turns: at the preset's trigger, or once the prompt cache has expired.


def due_between_turns(call: HookCall) -> dict[str, Any]:
    """`compact` names a compaction to start now, and `waitMs` says when to ask again. A message that comes before
    `quietUntil`, or at any time if that is absent, needs no call of `due_before_message`.
    """
    if not _has_run(call):
        return {"quietUntil": 0}
    if not _is_above_target(call):
        return {}
    if _pays_at_the_trigger(call):
        return {"compact": "trigger"}
    expiry = _expiry(call)
    if expiry is None:
        return {}
    check = call.open().while_idle(
        replace(call.state(), cache_expiry=expiry), busy=call.request.maybe("status", str) not in (None, "idle")
    )
    if check.compact:
        return {"compact": "cold"} if _pays(call, "cold") else {}
    return {"quietUntil": expiry * 1000, "waitMs": math.ceil((check.wait or 0) * 1000)}


def due_before_message(call: HookCall) -> dict[str, Any]:
    """Nothing while subagents work, since the threshold that is lowered for the message is theirs too."""
    busy = bool(call.request.maybe("busy", bool))
    if not _is_above_target(call):
        return {}
    state = replace(call.state(), cache_expiry=_expiry(call) or math.inf)
    if not busy and call.open().is_cold(state) and _pays(call, "cold"):
        return {"compact": "cold"}
    return {"compact": "trigger"} if not busy and _pays_at_the_trigger(call) else {}


def _has_run(call: HookCall) -> bool:
    """Whether this process's latest turn was on the present model."""
    return call.request.maybe("ranOn", str) == call.model


def _is_above_target(call: HookCall) -> bool:
    policy = call.open().policy(call.state())
    return policy.options.automatic and (call.tokens or 0) > policy.target()


def _pays_at_the_trigger(call: HookCall) -> bool:
    return (call.tokens or 0) > call.open().policy(call.state()).trigger and _pays(call, "trigger")


def _pays(call: HookCall, name: str) -> bool:
    file = call.read_file()
    if file is None:
        return False
    view, reason = view_of_file(call, file), UNASKED[name]
    session, state = call.open(view), call.state(view)
    outcome = session.rewrite(state, reason, dry_run=True)
    after, policy = view.calibration.real(_rows_under(view, outcome).tokens), session.policy(state)
    return outcome.plan is not None and after < view.tokens and policy.pays(reason, view.tokens, after)


def _expiry(call: HookCall) -> float | None:
    """The host's own. The file stands in for it in a session that was just opened, and after a change of model."""
    has_run, lifetime = _has_run(call), call.settings.cache_ttl
    if not call.settings.idle_enabled:
        return None
    if has_run and (call.cache_expiry or not lifetime):
        return call.cache_expiry
    file = call.read_file()
    if file is None:
        return None
    metered = filter(meter.input_tokens, file.messages)
    replies = [entry for entry in metered if call.is_on(entry["message"].get("model"))]
    # A reply's time is later than its request's start, so this errs towards a warm cache.
    uses = [CacheUse(at, call.model) for entry in replies if (at := file.time_of(entry))]
    known = None if has_run else meter.cache_ttl(replies) or usual_cache_ttl(call.model)
    return cache_expiry(uses, call.model, known or lifetime)


# /better-compact:status and /better-compact:preset.


def status(call: HookCall) -> dict[str, Any]:
    tokens = f"{call.tokens:,} tokens" if call.tokens else "not measured until the next reply"
    now = replace(call.open().status(call.state()), plan=_active_plan(call))
    lines = [_rule(call, now), f"Context: {tokens}.", _idle(now)]
    if plan := now.plan:
        summaries = sum(bool(f.summary) for f in plan.folds)
        lines += [
            f"Active plan: {now.stubs} stubs, {len(plan.folds)} archive records, {summaries} summaries. Tokens freed:",
            *(f"- {stage}: {freed:,}" for stage, freed in now.stages.items()),
            f"Archive: {plan.transcript}",
        ]
    else:
        lines.append("No active plan. /better-compact:compact makes one.")
    return {"text": "\n".join(lines)}


def preset(call: HookCall) -> dict[str, Any]:
    name = (call.request.maybe("args", str) or "").strip().lower()
    if not name:
        return {"text": f"{_rule(call)}\nTo change it: /better-compact:preset {'|'.join(PRESETS)}|custom"}
    path = call.source.save("preset", name)
    return {"text": f"{_rule(call)}\nSaved in {path}."}


def _rule(call: HookCall, status: Status | None = None) -> str:
    status = status or call.open().status(call.state())
    return f"Preset {call.settings.preset}: {status.rule} of {status.report.window:,} tokens."


def _idle(status: Status) -> str:
    if not status.cuts_when_idle:
        return "Idle compaction is off."
    if (left := status.cache_left) is None:
        return "Idle compaction is on."
    return f"Idle compaction is on. The prompt cache {f'expires in {left:.0f} s' if left > 0 else 'has expired'}."


def _active_plan(call: HookCall) -> Plan | None:
    """The last one that the plugin made, unless a restore or another compaction has taken its notice away."""
    record = call.store.sessions.get(call.session)
    plan = call.store.sessions.plan(record.active) if record and record.active else None
    file = call.read_file() if plan else None
    if plan and file and any(part.text == plan.notice for entry in file.messages for part in FORMAT.parts(entry)):
        return plan
    return None


# One call from the plugin: a JSON object in, and a JSON object out.

_METHODS: dict[str, Callable[[HookCall], dict[str, Any]]] = {
    "hello": lambda call: {"protocol": PROTOCOL},
    "compact": compact,
    "archive": archive,
    "watch": due_between_turns,
    "message": due_before_message,
    "status": status,
    "preset": preset,
}


def answer(given: IO[bytes]) -> str:
    """Never raises: a failure is `{"error": text}`. `warnings` are for the person too."""
    try:
        call = HookCall(Request(_fields(given.read(LONGEST_LINE + 1))), FolderStore())
        result = _METHODS[call.request.need("method", str)](call)
        result["warnings"] = list(dict.fromkeys([*call.source.load().problems, *result.get("warnings", ())]))
    except BetterCompactError as error:
        result = {"error": str(error)}
    except Exception as error:
        result = {"error": f"{error!r:.300}. Please report this."}
    return json.dumps(result)


def _fields(call: bytes) -> dict[str, Any]:
    if len(call) > LONGEST_LINE:
        raise InvalidInput(f"The conversation is over {LONGEST_LINE >> 20} MB.")
    try:
        fields = json.loads(call.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        raise InvalidInput("The plugin's call is not JSON, or nests too deeply.") from None
    if not isinstance(fields, dict) or fields.get("v") != PROTOCOL or fields.get("method") not in _METHODS:
        raise InvalidInput(
            "The plugin and the Python package are of different releases. "
            "Run `better-compact install claude-code`, or update the plugin, and restart Claude Code."
        )
    return fields
