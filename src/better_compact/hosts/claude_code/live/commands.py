"""/better-compact:status and /better-compact:preset."""

from typing import Any

from better_compact.formats.claude_code import FORMAT
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.ladder.presets import PRESETS
from better_compact.plan.model import Plan


def status(situation: Situation, now: float) -> dict[str, Any]:
    tokens = f"{situation.tokens:,} tokens" if situation.tokens else "not measured until the next reply"
    lines = [_terms(situation), f"Context: {tokens}.", _idle(situation, now)]
    if plan := _active_plan(situation):
        stubs, summaries = sum(edit.text is not None for edit in plan.edits), sum(bool(f.summary) for f in plan.folds)
        lines += [
            f"Active plan: {stubs} stubs, {len(plan.folds)} archive records, {summaries} summaries. Tokens freed:",
            *(f"- {stage}: {freed:,}" for stage, freed in plan.stages),
            f"Archive: {plan.transcript}",
        ]
    else:
        lines.append("No active plan. /better-compact:compact makes one.")
    return {"text": "\n".join(lines)}


def preset(situation: Situation) -> dict[str, Any]:
    name = (situation.request.maybe("args", str) or "").strip().lower()
    if not name:
        return {"text": f"{_terms(situation)}\nTo change it: /better-compact:preset {'|'.join(PRESETS)}|custom"}
    path = situation.source.save("preset", name)
    return {"text": f"{_terms(situation)}\nSaved in {path}."}


def _terms(situation: Situation) -> str:
    policy = situation.policy()
    when = f"compacts at {policy.trigger:,}" if policy.automatic else "compacts only when asked"
    return f"Preset {situation.settings.preset}: {when}, down to {policy.target():,} of {policy.window:,} tokens."


def _idle(situation: Situation, now: float) -> str:
    if not (situation.settings.idle_enabled and situation.settings.automatic):
        return "Idle compaction is off."
    expiry = situation.cache_expiry
    if expiry is None:
        return "Idle compaction is on."
    cache = f"expires in {expiry - now:.0f} s" if expiry > now else "has expired"
    return f"Idle compaction is on. The prompt cache {cache}."


def _active_plan(situation: Situation) -> Plan | None:
    """The last one that the plugin made, unless a restore or another compaction has taken its notice away."""
    record = situation.store.sessions.get(situation.session)
    plan = situation.store.sessions.plan(record.active) if record and record.active else None
    file = situation.read_file() if plan else None
    if plan and file and any(part.text == plan.notice for entry in file.messages for part in FORMAT.parts(entry)):
        return plan
    return None
