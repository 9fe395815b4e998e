"""Whether the plugin is to start a compaction, and how long it need not ask again."""

import math
from dataclasses import replace
from typing import Any

from better_compact.core.cache import GRACE, CacheUse, cache_expiry
from better_compact.formats.models import usual_cache_ttl
from better_compact.hosts.claude_code import meter
from better_compact.hosts.claude_code.compaction import UNASKED, compacted
from better_compact.hosts.claude_code.view import HookCall, view_of_file

_GROWTH_BETWEEN_ASKS = 1.1
_STEPS_BETWEEN_ASKS = 8


def due_between_turns(call: HookCall) -> dict[str, Any]:
    """`compact` names a compaction to start now, and `askAt` says when to ask again. A message that comes before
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
    wait = math.ceil((check.wait or 0) * 1000)
    return {
        "quietUntil": expiry * 1000,
        **({"askAt": (expiry + GRACE) * 1000} if call.takes_a_record else {"waitMs": wait}),
    }


def due_before_message(call: HookCall) -> dict[str, Any]:
    """Nothing while subagents work, since the threshold that is lowered for the message is theirs too."""
    busy = bool(call.request.maybe("busy", bool))
    if not _is_above_target(call):
        return {}
    state = replace(call.state(), cache_expiry=_expiry(call) or math.inf)
    if not busy and call.open().is_cold(state) and _pays(call, "cold"):
        return {"compact": "cold"}
    return {"compact": "trigger"} if not busy and _pays_at_the_trigger(call) else {}


def due_during_turn(call: HookCall) -> dict[str, Any]:
    """Before a request of the main conversation or a subagent's.

    The plugin waits for the next answer above `limit` tokens, or after a pause of `pauseMs`.
    """
    file = call.file
    view = view_of_file(call, file) if file else None
    policy, tokens = call.open().policy(call.state(view)), call.tokens or 0
    if not (file and policy.options.automatic):
        return {}
    lifetime = meter.cache_ttl(file.messages) or usual_cache_ttl(call.model) or math.inf
    is_cold = policy.options.cuts_when_cold and (call.request.maybe("pauseMs", int) or 0) > lifetime * 1000
    why = "cold" if is_cold and tokens > policy.target() else "trigger" if tokens > policy.trigger else None
    if why and _pays(call, why):
        return {"compact": why}
    pause = {"pauseMs": lifetime * 1000} if policy.options.cuts_when_cold and lifetime < math.inf else {}
    return {"limit": policy.trigger if tokens <= policy.trigger else tokens * _GROWTH_BETWEEN_ASKS, **pause}


def _has_run(call: HookCall) -> bool:
    """Whether this process's latest turn was on the present model."""
    return call.request.maybe("ranOn", str) == call.model


def _is_above_target(call: HookCall) -> bool:
    policy = call.open().policy(call.state())
    return policy.options.automatic and (call.tokens or 0) > policy.target()


def _pays_at_the_trigger(call: HookCall) -> bool:
    return (call.tokens or 0) > call.open().policy(call.state()).trigger and _pays(call, "trigger")


def _pays(call: HookCall, name: str) -> bool:
    file = call.file
    if file is None:
        return False
    view, reason = view_of_file(call, file), UNASKED[name]
    session, state = call.open(view), call.state(view)
    outcome = session.rewrite(state, reason, dry_run=True)
    after, policy = view.calibration.real(compacted(call, view, outcome).estimate), session.policy(state)
    return outcome.plan is not None and after < view.tokens and policy.pays(reason, view.tokens, after)


def _expiry(call: HookCall) -> float | None:
    """The host's own. The file stands in for it in a session that was just opened, and after a change of model."""
    has_run, lifetime = _has_run(call), call.settings.cache_ttl
    if not call.settings.idle_enabled:
        return None
    if has_run and (call.cache_expiry or not lifetime):
        return call.cache_expiry
    file = call.file
    if file is None:
        return None
    metered = filter(meter.input_tokens, file.messages)
    replies = [entry for entry in metered if call.is_on(entry["message"].get("model"))]
    # A reply's time is later than its request's start, so this errs towards a warm cache.
    uses = [CacheUse(at, call.model) for entry in replies if (at := file.time_of(entry))]
    known = None if has_run else meter.cache_ttl(replies) or usual_cache_ttl(call.model)
    return cache_expiry(uses, call.model, known or lifetime)
