"""Whether to compact between turns: at the preset's trigger, or once the prompt cache has expired."""

import math
from typing import Any

from better_compact.engine import idle
from better_compact.engine.models import usual_cache_ttl
from better_compact.files.claude_code import meter
from better_compact.hosts.claude_code.live.compaction import UNASKED
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.hosts.claude_code.live.terms import attempt
from better_compact.hosts.claude_code.live.view import view_of_file


def between_turns(situation: Situation, now: float) -> dict[str, Any]:
    """`compact` names a compaction to start now, and `waitMs` says when to ask again. A message that comes before
    `quietUntil`, or at any time if that is absent, needs no call of `before_message`.
    """
    if not _has_run(situation):
        return {"quietUntil": 0}
    if not _is_above_target(situation):
        return {}
    if _pays_at_the_trigger(situation):
        return {"compact": "trigger"}
    expiry = _expiry(situation)
    if expiry is None:
        return {}
    check = idle.while_idle(expiry, now=now, busy=situation.request.maybe("status", str) not in (None, "idle"))
    if check.compact:
        return {"compact": "cold"} if _pays(situation, "cold") else {}
    return {"quietUntil": expiry * 1000, "waitMs": math.ceil((check.wait or 0) * 1000)}


def before_message(situation: Situation, now: float) -> dict[str, Any]:
    """Nothing while subagents work, since the threshold that is lowered for the message is theirs too."""
    busy = bool(situation.request.maybe("busy", bool))
    if not _is_above_target(situation):
        return {}
    if idle.before_message(_expiry(situation), now=now, busy=busy) and _pays(situation, "cold"):
        return {"compact": "cold"}
    return {"compact": "trigger"} if not busy and _pays_at_the_trigger(situation) else {}


def _has_run(situation: Situation) -> bool:
    """Whether this process's latest turn was on the present model."""
    return situation.request.maybe("ranOn", str) == situation.model


def _is_above_target(situation: Situation) -> bool:
    policy = situation.policy()
    return policy.automatic and (situation.tokens or 0) > policy.target()


def _pays_at_the_trigger(situation: Situation) -> bool:
    return (situation.tokens or 0) > situation.policy().trigger and _pays(situation, "trigger")


def _pays(situation: Situation, name: str) -> bool:
    file = situation.read_file()
    if file is None:
        return False
    view, reason = view_of_file(situation, file), UNASKED[name]
    policy = situation.policy(view.model)
    outcome, carried = attempt(situation, view, policy, reason, dry_run=True)
    after = view.calibration.real(carried.tokens)
    return outcome.plan is not None and after < view.tokens and policy.pays(reason, view.tokens, after)


def _expiry(situation: Situation) -> float | None:
    """The host's own. The file stands in for it in a session that was just opened, and after a change of model."""
    has_run, lifetime = _has_run(situation), situation.settings.cache_ttl
    if not situation.settings.idle_enabled:
        return None
    if has_run and (situation.cache_expiry or not lifetime):
        return situation.cache_expiry
    file = situation.read_file()
    if file is None:
        return None
    metered = filter(meter.input_tokens, file.messages)
    replies = [entry for entry in metered if situation.is_on(entry["message"].get("model"))]
    # A reply's time is later than its request's start, so this errs towards a warm cache.
    uses = [idle.CacheUse(at, situation.model) for entry in replies if (at := file.time_of(entry))]
    known = None if has_run else meter.cache_ttl(replies) or usual_cache_ttl(situation.model)
    return idle.cache_expiry(uses, situation.model, known or lifetime)
