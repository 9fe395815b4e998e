"""The rows of `/better-compact-settings`, and saving one of them."""

import json
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings import SettingsSource
from better_compact.settings.model import ABOUT, RULES
from better_compact.settings.rules import Choice, Flag

_SECTIONS = {
    "Compaction": {
        "enabled": "Enabled",
        "automatic": "Compact automatically",
        "preset": "Preset",
        "idle_enabled": "Compact when the cache expires",
        "summary_effort": "Summary effort",
        "permission": "Permission",
        "allow_subagents": "Compact subagents",
    },
    "Custom preset": {
        "trigger_percent": "Trigger (% of window)",
        "target_percent": "Target (% of window)",
        "recent_tool_tokens": "Recent tool tokens",
        "summarizer_concurrency": "Summaries at once",
    },
    "Troubleshooting": {"debug": "Debug log"},
}
_FLAGS = {"on": True, "off": False}


def contents(source: SettingsSource) -> dict[str, Any]:
    loaded = source.load()
    rows = [
        {
            "name": name,
            "section": section,
            "title": title,
            "about": ABOUT[name],
            "text": _text_of(getattr(loaded.settings, name)),
            "choices": _choices(name),
        }
        for section, titles in _SECTIONS.items()
        for name, title in titles.items()
    ]
    return {"rows": rows, "warnings": loaded.problems}


def save(source: SettingsSource, name: str, text: str) -> str:
    if not any(name in titles for titles in _SECTIONS.values()):
        raise InvalidInput(f"The dialog has no setting {name!r}. Restart OpenCode.")
    path = source.save(name, _value_of(text.strip()))
    is_unused = name in _SECTIONS["Custom preset"] and source.load().settings.preset != "custom"
    return f"Saved in {path}." + (" It applies once the preset is custom." if is_unused else "")


def _choices(name: str) -> list[str]:
    rule = RULES[name]
    return list(_FLAGS) if isinstance(rule, Flag) else list(rule.options) if isinstance(rule, Choice) else []


def _text_of(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def _value_of(text: str) -> object:
    try:
        return json.loads(text.removesuffix("%"))
    except (ValueError, RecursionError):
        return _FLAGS.get(text, text)
