"""What the person reads in pi and Oh My Pi, and the settings that they change there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from better_compact.core.glance import ledger_lines
from better_compact.core.policy import Reason
from better_compact.engine.session import Outcome
from better_compact.engine.status import Report, Status
from better_compact.errors import InvalidInput
from better_compact.formats.models import UNKNOWN_WINDOW
from better_compact.hosts.commands import cap_text, max_tokens
from better_compact.settings import Loaded, SettingsSource
from better_compact.settings.layouts import PI
from better_compact.settings.model import ABOUT, RULES, Settings

_LABELS = {
    "automatic": "Automatic compaction",
    "preset": "Preset",
    "max_tokens": "Max tokens",
    "summary_effort": "Summary effort",
    "idle_enabled": "Idle compaction",
    "cache_ttl": "Cache lifetime (seconds)",
    "trigger_percent": "Custom trigger (%)",
    "target_percent": "Custom target (%)",
    "recent_tool_tokens": "Custom recent tool tokens",
    "summarizer_concurrency": "Custom summaries at once",
    "omp_compaction_owner": "Compaction owner",
}
ROWS = tuple(name for name in _LABELS if name != "omp_compaction_owner")
_STEPS: dict[str, list[Any]] = {
    "max_tokens": [None, 50_000, 100_000, 150_000, 200_000, 400_000],
    "cache_ttl": [None, 300, 1_800, 3_600],
    "trigger_percent": [50, 60, 70, 75, 80, 85, 90, 95],
    "target_percent": [10, 15, 20, 25, 30, 35, 40, 45],
    "recent_tool_tokens": [0, 12_000, 20_000, 30_000, 40_000, 60_000, 80_000],
    "summarizer_concurrency": [1, 2, 4, 6, 8],
}
"""A list cycles through its values. The file takes any number."""


# What the person reads in the host.


def status_line(outcome: Outcome) -> str | None:
    report = outcome.report
    if outcome.plan is None:
        return None
    return f"Better Compact: {_short(report.tokens_after)} of {_short(report.raw_tokens)} tokens sent"


def compacted(report: Report) -> str:
    if not report.compacted:
        return ""
    opening = "The prompt cache has expired. Compacted" if report.reason == Reason.COLD_CACHE else "Compacted"
    pending = " Summaries are being written." if report.summaries_pending else ""
    return f"{opening} {report.tokens_before:,} to {report.tokens_after:,} tokens. Nothing was lost.{pending}"


def nothing_to_do(report: Report) -> str:
    return f"Nothing to compact: the context holds {report.tokens_after:,} tokens, and what is there must stay."


def report_text(status: Status, loaded: Loaded) -> str:
    now, plan = status.report, status.plan
    rows = [("Context", f"{now.tokens_after:,} tokens"), ("Preset", loaded.settings.preset)]
    if now.window != UNKNOWN_WINDOW:
        rows = [("Context", f"{now.tokens_after:,} of {now.window:,} tokens ({now.tokens_after / now.window:.0%})")]
        rows.append(("Preset", f"{loaded.settings.preset}: {status.rule}"))
    rows.append(("Cache", _cache(status)))
    rows += _labelled("Notes", status.remarks)
    if plan is None:
        rows.append(("Plan", "none"))
    else:
        saved = now.raw_tokens - now.tokens_after
        rows.append(("Plan", f"keeps {saved:,} of {now.raw_tokens:,} tokens out of each request"))
        rows += _labelled("Last cut", [f"{name}: {freed:,} freed" for name, freed in status.stages.items()])
        rows.append(("Archive", plan.transcript))
    if now.summaries or now.summaries_pending or now.summary_spending.calls:
        spent = f"; {now.summary_spending}" if now.summary_spending.calls else ""
        rows.append(("Summaries", f"{now.summaries} in use, {now.summaries_pending} under way{spent}"))
    if status.account.cuts:
        rows += _labelled("Ledger", ledger_lines(status.account, status.policy.host.now))
    rows += [("Settings", str(path)) for path in loaded.files]
    rows += [("Problem", problem) for problem in loaded.problems]
    return "\n".join(["Better Compact", *(f"  {label:<10}{text}" for label, text in rows)])


def _labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if at else label, line) for at, line in enumerate(lines)]


def _cache(status: Status) -> str:
    if not status.cache_ttl:
        return "lifetime not known; set idle.cacheTtlSeconds to compact when idle"
    if (left := status.cache_left) is None:
        return "nothing sent yet"
    state = "expired" if left <= 0 else f"{left / 60:.0f} min left" if left >= 90 else f"{left:.0f} s left"
    return f"{state}; idle compaction is {'on' if status.cuts_when_idle else 'off'}"


def _short(tokens: int) -> str:
    return f"{tokens / 1000:.0f}k" if tokens >= 10_000 else f"{tokens / 1000:.1f}k"


# The rows of the host's settings list, and the commands that change one setting.


def settings_rows(settings: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "id": name,
            "label": _LABELS[name],
            "description": ABOUT[name],
            "currentValue": _shown(name, getattr(settings, name)),
            "values": list(_choices(name)),
        }
        for name in names
    ]


def rows_as_text(rows: Sequence[dict[str, Any]], agent_dir: Path) -> str:
    lines = [f"  {PI[row['id']]:<30}{row['currentValue']}" for row in rows]
    return "\n".join(["Better Compact settings", *lines, f"Change them in {agent_dir / 'better-compact.json'}."])


def save_setting(source: SettingsSource, name: str, shown: str, names: Sequence[str]) -> str:
    """With no value, says what the setting is."""
    if name not in names:
        raise InvalidInput(f"There is no setting {name!r} here.")
    if name == "max_tokens":
        return max_tokens(source, shown)
    choices = _choices(name)
    offered = f"Choose one of: {', '.join(choices)}."
    if not shown:
        return f"{_LABELS[name]}: {_shown(name, getattr(source.load().settings, name))}. {offered}"
    if shown.lower() not in choices:
        raise InvalidInput(f"{_LABELS[name]} cannot be {shown[:40]!r}. {offered}")
    path = source.save(name, choices[shown.lower()])
    later = " for new sessions" if name == "omp_compaction_owner" else ""
    return f"{_LABELS[name]}: {shown.lower()}{later}. Saved in {path}."


def _choices(name: str) -> dict[str, Any]:
    values = _STEPS.get(name) or RULES[name].schema.get("enum") or [True, False]
    return {_shown(name, value): value for value in values}


def _shown(name: str, value: Any) -> str:
    if name == "max_tokens":
        return cap_text(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else str(value)
