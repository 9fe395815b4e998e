"""The plugin's commands, but for the one that compacts."""

from dataclasses import replace
from typing import Any

from better_compact.core.plan import Plan
from better_compact.core.policy import PRESETS
from better_compact.engine.status import Status
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.view import HookCall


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
    file = call.file if plan else None
    if plan and file and any(part.text == plan.notice for entry in file.messages for part in FORMAT.parts(entry)):
        return plan
    return None
