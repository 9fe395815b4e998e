"""Whether the plugin is to start a compaction, and how long it need not ask again."""

import math
from dataclasses import replace
from typing import Any

from better_compact.core.cache import GRACE, CacheUse, cache_expiry
from better_compact.core.policy import HostState, Reason
from better_compact.core.rates import SHORT_TTL
from better_compact.hosts.claude_code import meter
from better_compact.hosts.claude_code.compaction import UNASKED, compacted
from better_compact.hosts.claude_code.view import HookCall, view_of_file

_GROWTH_BETWEEN_ASKS, _TOKENS_BETWEEN_ASKS, _STEPS_BETWEEN_ASKS = 0.1, 10_000, 10


def due_between_turns(call: HookCall) -> dict[str, Any]:
    """`compact` names a compaction to start now, and `askAt` says when to ask again. A message that comes before
    `quietUntil`, or at any time if that is absent, needs no call of `due_before_message`.
    """
    if not _has_run(call):
        return {"quietUntil": 0}
    if not _may_be_due(call):
        return {}
    why = _due(call, is_cold=False)
    if why == "trigger":
        return {"compact": why}
    # A cut that merely pays waits for the next message: the person is reading, and may never send one.
    quiet = {"quietUntil": 0} if why else {}
    if (expiry := _expiry(call)) is None:
        return quiet
    is_busy = call.request.maybe("status", str) not in (None, "idle")
    check = call.open().cache(replace(call.state(), cache_expiry=expiry)).while_idle(busy=is_busy)
    if check.compact:
        return {"compact": why} if (why := _due(call, is_cold=True)) else {}
    again = (
        {"askAt": (expiry + GRACE) * 1000} if call.takes_a_record else {"waitMs": math.ceil((check.wait or 0) * 1000)}
    )
    return {"quietUntil": expiry * 1000, **again, **quiet}


def due_before_message(call: HookCall) -> dict[str, Any]:
    """Nothing while subagents work, since the threshold that is lowered for the message is theirs too."""
    if call.request.maybe("busy", bool) or not _may_be_due(call):
        return {}
    is_cold = call.open().cache(replace(call.state(), cache_expiry=_expiry(call) or math.inf)).invites_a_cut
    return {"compact": why} if (why := _due(call, is_cold=is_cold)) else {}


def due_during_turn(call: HookCall) -> dict[str, Any]:
    """Before a request of the main conversation or a subagent's.

    Above `limit` tokens, or after a pause of `pauseMs`, the next request waits for a new answer. Above `askAbove`
    tokens, or after `askAfter` steps, it is asked for beside that request.
    """
    tokens, pause = call.tokens or 0, (call.request.maybe("pauseMs", int) or 0) / 1000
    # Only a subagent's file tells its model, and so its window.
    view = view_of_file(call, call.file) if call.agent and call.file else None
    policy = call.open().policy(call.state(view))
    if not policy.options.automatic:
        return {}
    if tokens > policy.target() or _may_be_due(call):
        lifetime = call.open().cache(state_with_lifetime(call)).lifetime or SHORT_TTL
        if why := _due(call, is_cold=pause > lifetime):
            return {"compact": why}
    growth = max(tokens * _GROWTH_BETWEEN_ASKS, _TOKENS_BETWEEN_ASKS)
    # The plugin's count is rough. Only far above the trigger is it sure that no cut would help.
    limit = policy.trigger if tokens <= policy.trigger + growth else tokens + growth
    when_it_pays = {"askAbove": tokens + growth, "askAfter": _STEPS_BETWEEN_ASKS} if policy.drops_all_work else {}
    return {"limit": limit, "pauseMs": SHORT_TTL * 1000, **when_it_pays}


def state_with_lifetime(call: HookCall) -> HostState:
    """It reads the session's file, which alone tells a cache of an hour from one of five minutes."""
    return replace(call.state(), cache_ttl=meter.cache_ttl(call.file.messages) if call.file else None)


def _has_run(call: HookCall) -> bool:
    """Whether this process's latest turn was on the present model."""
    return call.request.maybe("ranOn", str) == call.model


def _may_be_due(call: HookCall) -> bool:
    """By the host's count alone, which spares a short session the reading of its file."""
    policy, tokens = call.open().policy(call.state()), call.tokens or 0
    may_pay = policy.drops_all_work and tokens - call.fixed_tokens > policy.least_gain(Reason.PAYS, tokens)
    return policy.options.automatic and (may_pay or tokens > policy.target())


def _due(call: HookCall, *, is_cold: bool) -> str | None:
    if call.file is None:
        return None
    view = view_of_file(call, call.file)
    session, state = call.open(view), replace(call.state(view), cache_expiry=0 if is_cold else math.inf)
    if (reason := session.reason_due(state)) is None:
        return None
    # The host may not let all of the plan be carried out.
    after = view.calibration.real(compacted(call, view, session.rewrite(state, reason, dry_run=True)).estimate)
    names = (name for name, each in UNASKED.items() if each is reason)
    return next(names, None) if session.policy(state).pays(reason, view.tokens, after) else None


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
    state = replace(call.state(), cache_ttl=None if has_run else meter.cache_ttl(replies))
    return cache_expiry(uses, call.model, call.open().cache(state).lifetime)
