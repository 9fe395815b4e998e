"""The settings that a person changes from inside a host, in its dialog or by a command."""

import re
from collections.abc import Collection
from typing import Any, TypedDict

from better_compact.core.options import LEAST_MAX_TOKENS
from better_compact.errors import InvalidInput
from better_compact.settings import SettingsSource
from better_compact.settings.model import ABOUT, RULES
from better_compact.settings.rules import Choice, Flag

_CUSTOM = "Custom preset"
_SECTIONS = {
    "Compaction": {
        "enabled": "Enabled",
        "automatic": "Automatic compaction",
        "preset": "Preset",
        "max_tokens": "Max tokens",
        "handover": "Hand-over note",
        "trim_unused": "Trim what is unused",
        "summary_effort": "Summary effort",
        "idle_enabled": "Idle compaction",
        "cache_ttl": "Cache lifetime (seconds)",
        "permission": "Permission",
        "allow_subagents": "Compact subagents",
        "omp_compaction_owner": "Compaction owner",
    },
    _CUSTOM: {
        "trigger_percent": "Custom trigger (%)",
        "target_percent": "Custom target (%)",
        "recent_tool_tokens": "Custom recent tool tokens",
        "summarizer_concurrency": "Custom summaries at once",
    },
    "Troubleshooting": {"debug": "Debug log"},
}
_TITLES = {name: title for titles in _SECTIONS.values() for name, title in titles.items()}
_STEPS: dict[str, list[int | None]] = {
    "max_tokens": [None, 50_000, 100_000, 150_000, 200_000, 400_000],
    "cache_ttl": [None, 300, 1_800, 3_600],
    "trigger_percent": [50, 60, 70, 75, 80, 85, 90, 95],
    "target_percent": [10, 15, 20, 25, 30, 35, 40, 45],
    "recent_tool_tokens": [0, 12_000, 20_000, 30_000, 40_000, 60_000, 80_000],
    "summarizer_concurrency": [1, 2, 4, 6, 8],
}
_NUMBER = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([km%]?)")
_UNITS = {"": 1, "%": 1, "k": 1_000, "m": 1_000_000}
_UNSET = {"max_tokens": "off", "cache_ttl": "not set"}
"""The settings that can be taken out of their file, and the word for that."""


class Row(TypedDict):
    name: str
    section: str
    title: str
    about: str
    text: str
    choices: list[str]
    """All that the setting can be. Empty for a number."""
    steps: list[str]
    """The usual values of a number, for a list that can only cycle through some."""


def rows(source: SettingsSource, hidden: Collection[str] = ()) -> list[Row]:
    """Those that the host's own settings file has keys for."""
    settings, keys = source.load().settings, source.own_file.layout
    return [
        Row(
            name=name,
            section=section,
            title=title,
            about=ABOUT[name],
            text=_text_of(name, getattr(settings, name)),
            choices=list(_choices(name)),
            steps=[_text_of(name, step) for step in _STEPS.get(name, ())],
        )
        for section, titles in _SECTIONS.items()
        for name, title in titles.items()
        if name in keys and name not in hidden
    ]


def as_text(source: SettingsSource) -> str:
    file = source.own_file
    values = {file.layout[row["name"]]: row["text"] for row in rows(source)}
    width = max(map(len, values))
    lines = (f"  {key:<{width}}  {text}" for key, text in values.items())
    return "\n".join(["Better Compact settings", *lines, f"Change them in {file.path}."])


def change(source: SettingsSource, name: str, text: str) -> str:
    """Save a value as the person typed it. With no `text`, say what the setting is."""
    if name not in _TITLES or name not in source.own_file.layout:
        raise InvalidInput(f"There is no setting {name[:40]!r} here.")
    done = _how_to_give(name)
    if text := text.strip().lower():
        value = _value_of(name, text)
        done = f"Saved in {source.save(name, value)}."
        if value is None and (other := source.load().origins.get(name)):
            done += f" That value is from {other.path}."
        if name in _SECTIONS[_CUSTOM] and source.load().settings.preset != "custom":
            done += " It applies once the preset is custom."
        if name == "omp_compaction_owner":
            done += " It applies to new sessions."
    return f"{_TITLES[name]}: {_text_of(name, getattr(source.load().settings, name))}. {done}"


def _value_of(name: str, text: str) -> object:
    if choices := _choices(name):
        if text in choices:
            return choices[text]
    elif text == _UNSET.get(name):
        return None
    elif number := _NUMBER.fullmatch(re.sub(r"[,_\s]", "", text)):
        value = round(float(number[1]) * _UNITS[number[2]], 3)
        return int(value) if value.is_integer() else value
    raise InvalidInput(f"{_TITLES[name]} cannot be {text[:40]!r}. {_how_to_give(name)} Nothing was changed.")


def _how_to_give(name: str) -> str:
    if name == "max_tokens":
        return f"Give a number of tokens from {LEAST_MAX_TOKENS:,}, such as 150k, or off."
    choices = _choices(name)
    return f"Choose one of: {', '.join(choices)}." if choices else f"Give {RULES[name].wanted}."


def _choices(name: str) -> dict[str, Any]:
    rule = RULES[name]
    if isinstance(rule, Flag):
        return {"on": True, "off": False}
    return {option: option for option in rule.options} if isinstance(rule, Choice) else {}


def _text_of(name: str, value: Any) -> str:
    if value is None:
        return _UNSET[name]
    if isinstance(value, bool):
        return "on" if value else "off"
    return value if isinstance(value, str) else f"{value:,}"
