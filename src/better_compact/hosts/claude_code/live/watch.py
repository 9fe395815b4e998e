"""Whether to compact between turns: at the preset's trigger, or once the prompt cache has expired."""

from functools import cache
from typing import Any

from better_compact.engine import idle
from better_compact.engine.models import usual_cache_ttl
from better_compact.engine.policy import Reason
from better_compact.files.claude_code import meter
from better_compact.files.claude_code.session import ClaudeCodeFile
from better_compact.hosts.claude_code.live.compaction import UNASKED, attempt
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.hosts.claude_code.live.view import view_of_file


def watch(situation: Situation, now: float) -> dict[str, Any]:
    """`compact` names a compaction to start now, `waitMs` says when to ask again, and a message that is begun after
    `coldFrom` has a compaction queued ahead of it. A small session's file is not even read.
    """
    policy, tokens = situation.policy(), situation.tokens
    if not policy.automatic or (tokens is not None and tokens <= policy.target()):
        return {}
    read_file = cache(situation.read_file)

    def pays(name: str) -> bool:
        file = read_file()
        if file is None:
            return False
        view, reason = view_of_file(situation, file), UNASKED[name]
        if view.tokens <= (policy.trigger if reason is Reason.TRIGGER else policy.target()):
            return False
        outcome, carried = attempt(situation, view, situation.policy(view.model), reason, dry_run=True)
        after = view.calibration.real(carried.tokens)
        return outcome.plan is not None and after < view.tokens and policy.pays(reason, view.tokens, after)

    has_run = situation.request.maybe("ranOn", str) == situation.model
    if has_run and (tokens or 0) > policy.trigger and pays("trigger"):
        return {"compact": "trigger"}
    if not situation.settings.idle_enabled:
        return {}
    expiry = (has_run and situation.cache_expiry) or _recorded_expiry(situation, read_file(), has_run=has_run)
    if expiry is None:
        return {}
    busy = (situation.request.maybe("status", str) or "idle") != "idle"
    check = idle.while_idle(expiry if has_run else None, now=now, busy=busy)
    is_cold = idle.before_message(expiry, now=now, busy=False)
    if (is_cold or not has_run) and not pays("cold"):
        return {}
    if check.compact:
        return {"compact": "cold"}
    return {"coldFrom": expiry * 1000, "waitMs": check.wait and round(check.wait * 1000) + 1}


def _recorded_expiry(situation: Situation, file: ClaudeCodeFile | None, *, has_run: bool) -> float | None:
    """For a session that was just opened, after a change of model, or where the host has seen nothing cached."""
    if file is None:
        return None
    replies = [
        entry for entry in file.messages if meter.input_tokens(entry) and situation.is_on(entry["message"]["model"])
    ]
    uses = [idle.CacheUse(at, situation.model) for entry in replies if (at := file.time_of(entry))]
    known = None if has_run else meter.cache_ttl(replies) or usual_cache_ttl(situation.model)
    return idle.cache_expiry(uses, situation.model, known or situation.settings.cache_ttl)
