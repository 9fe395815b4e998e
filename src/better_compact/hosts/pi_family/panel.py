"""The rows of the host's settings list, and the commands that change one setting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings import Settings, SettingsSource
from better_compact.settings.documents import edit_file
from better_compact.settings.jsonc_edits import remove_key
from better_compact.settings.layouts import PI
from better_compact.settings.model import ABOUT, RULES

_LABELS = {
    "automatic": "Automatic compaction",
    "preset": "Preset",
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
    "cache_ttl": [None, 300, 1_800, 3_600],
    "trigger_percent": [50, 60, 70, 75, 80, 85, 90, 95],
    "target_percent": [10, 15, 20, 25, 30, 35, 40, 45],
    "recent_tool_tokens": [0, 12_000, 20_000, 30_000, 40_000, 60_000, 80_000],
    "summarizer_concurrency": [1, 2, 4, 6, 8],
}
"""A list cycles through its values. The file takes any number."""


def rows(settings: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "id": name,
            "label": _LABELS[name],
            "description": ABOUT[name],
            "currentValue": _shown(getattr(settings, name)),
            "values": list(_choices(name)),
        }
        for name in names
    ]


def as_text(rows: Sequence[dict[str, Any]], agent_dir: Path) -> str:
    lines = [f"  {PI[row['id']]:<30}{row['currentValue']}" for row in rows]
    return "\n".join(["Better Compact settings", *lines, f"Change them in {agent_dir / 'better-compact.json'}."])


def save(source: SettingsSource, name: str, shown: str, names: Sequence[str]) -> str:
    """With no value, says what the setting is."""
    if name not in names:
        raise InvalidInput(f"There is no setting {name!r} here.")
    choices = _choices(name)
    offered = f"Choose one of: {', '.join(choices)}."
    if not shown:
        return f"{_LABELS[name]}: {_shown(getattr(source.load().settings, name))}. {offered}"
    if shown.lower() not in choices:
        raise InvalidInput(f"{_LABELS[name]} cannot be {shown[:40]!r}. {offered}")
    value = choices[shown.lower()]
    path = _unset(source, name) if value is None else source.save(name, value)
    later = " for new sessions" if name == "omp_compaction_owner" else ""
    return f"{_LABELS[name]}: {shown.lower()}{later}. Saved in {path}."


def _unset(source: SettingsSource, name: str) -> Path:
    file = source.load().origins.get(name)
    if file is None:
        raise InvalidInput(f"{_LABELS[name]} is not set. Nothing was changed.")
    edit_file(file.path, lambda text: remove_key(text, file.layout[name].split(".")))
    return file.path


def _choices(name: str) -> dict[str, Any]:
    values = _STEPS.get(name) or RULES[name].schema.get("enum") or [True, False]
    return {_shown(value): value for value in values}


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else str(value)
