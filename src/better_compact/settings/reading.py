"""One file's keys, as checked values of settings."""

import json
from collections.abc import Iterator
from typing import Any

from better_compact.settings.layouts import CLAUDE_CODE, SIDE_MODEL, Layout
from better_compact.settings.model import RULES

VERSION = 1
_LONGEST_QUOTE = 60


def checked_values(document: dict[str, Any], layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """The settings that the document gives, and a sentence for each key that had to be skipped."""
    if document.get("version", VERSION) != VERSION:
        found = _quote(document["version"])
        return {}, [f"version is {found}, and this Better Compact reads version {VERSION}. Upgrade it to use the file."]
    names = {key: name for name, key in layout.items()}
    sections = {key[:at] for key in names for at, letter in enumerate(key) if letter == "."}
    values, problems = {}, []
    for key, value in _leaves(document, "", sections):
        if layout is CLAUDE_CODE and not key.startswith("claudeCode"):
            continue
        if key in sections:
            problems.append(f"{key} must be an object, not {_quote(value)}.")
        elif key not in names:
            problems += _about_unknown(key, [*names, *sections])
        elif (rule := RULES[names[key]]).accepts(value):
            # JSON does not tell 4e4 from 40000.
            values[names[key]] = int(value) if isinstance(value, float) and value.is_integer() else value
        else:
            # People paste the key itself where its variable's name belongs.
            shown = "" if names[key] in SIDE_MODEL else f", not {_quote(value)}"
            problems.append(f"{key} must be {rule.wanted}{shown}.")
    return values, problems


def _leaves(section: dict[str, Any], prefix: str, sections: set[str]) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + (json.dumps(name) if "." in name else name)
        if key in sections and isinstance(value, dict):
            yield from _leaves(value, f"{key}.", sections)
        else:
            yield key, value


def _about_unknown(key: str, known: list[str]) -> list[str]:
    """Other tools and other versions keep keys here too, so only a likely slip is reported."""
    from difflib import get_close_matches

    section, _, name = key.rpartition(".")
    if name == "sideModel":
        return [f"{key} is read only at the top of the global settings file."]
    if key.replace('"', "") in known:
        return [f"{key} is not a setting. Write nested objects in place of the dots."]
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
    return [f"{key} is not a setting. Did you mean {each}?" for each in get_close_matches(name, siblings, 1, 0.8)]


def _quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
