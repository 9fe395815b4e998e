"""Where each settings file lies, and which of its keys stands for which setting."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from better_compact.settings.model import RULES
from better_compact.store import default_home

Layout = Mapping[str, str]
"""A field of `Settings`, and its dotted key in a file."""

_COMPACTION: Layout = {
    "automatic": "automatic",
    "preset": "preset",
    "max_tokens": "maxTokens",
    "offer_recall": "offerRecall",
    "summary_effort": "summaryEffort",
    "trigger_percent": "custom.triggerPercent",
    "target_percent": "custom.targetPercent",
    "recent_tool_tokens": "custom.recentToolTokens",
    "summarizer_concurrency": "custom.summarizerConcurrency",
    "idle_enabled": "idle.enabled",
    "cache_ttl": "idle.cacheTtlSeconds",
    "relevance_filtering": "relevance.filtering",
    "relevance_threshold": "relevance.threshold",
}

SIDE_MODEL: Layout = {
    "side_provider": "sideModel.provider",
    "side_model": "sideModel.model",
    "side_base_url": "sideModel.baseUrl",
    "side_window": "sideModel.window",
    "side_key_variable": "sideModel.apiKeyEnv",
}
"""In the global file alone, so that a cloned project cannot send a session or a key anywhere."""

GLOBAL: Layout = {**_COMPACTION, **SIDE_MODEL}
CLAUDE_CODE: Layout = {name: f"claudeCode.{key}" for name, key in _COMPACTION.items()}
PI: Layout = {**_COMPACTION, "omp_compaction_owner": "ompCompactionOwner"}
OPENCODE: Layout = {
    "enabled": "enabled",
    "debug": "debug",
    "auto_update": "autoUpdate",
    "commands_enabled": "commands.enabled",
    **{name: f"compaction.{key}" for name, key in _COMPACTION.items()},
    "allow_subagents": "experimental.allowSubAgents",
    "permission": "compress.permission",
}

VERSION = 1
_LONGEST_QUOTE = 60
_NOT_OURS_TO_JUDGE = ("$schema", "version", "claudeCode")
"""The last is checked as a file of its own."""


@dataclass(frozen=True)
class SettingsFile:
    names: tuple[Path, ...]
    """The first that exists is the file."""
    layout: Layout

    @property
    def path(self) -> Path:
        return next((name for name in self.names if os.path.lexists(name)), self.names[0])


def global_file(home: Path | None = None) -> SettingsFile:
    return SettingsFile(_jsonc_or_json((home or default_home()).expanduser().absolute() / "settings"), GLOBAL)


def claude_code_files(home: Path | None = None) -> list[SettingsFile]:
    """A section of the global file, so that a change made in Claude Code leaves other hosts alone."""
    return [SettingsFile(global_file(home).names, CLAUDE_CODE)]


def pi_files(agent_dir: Path, trusted_project: Path | None = None) -> list[SettingsFile]:
    """For Oh My Pi too, which is given no project."""
    folders = [agent_dir, trusted_project / ".pi"] if trusted_project else [agent_dir]
    return [SettingsFile((folder / "better-compact.json",), PI) for folder in folders]


def opencode_files(folders: Sequence[Path]) -> list[SettingsFile]:
    return [SettingsFile(_jsonc_or_json(folder / "better-compact"), OPENCODE) for folder in dict.fromkeys(folders)]


def _jsonc_or_json(stem: Path) -> tuple[Path, ...]:
    return stem.with_suffix(".jsonc"), stem.with_suffix(".json")


# One file's keys, as checked values of settings.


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
    from difflib import get_close_matches

    section, _, name = key.rpartition(".")
    if key in _NOT_OURS_TO_JUDGE:
        return []
    if name == "sideModel":
        return [f"{key} is read only at the top of the global settings file."]
    if key.replace('"', "") in known:
        return [f"{key} is not a setting. Write nested objects in place of the dots."]
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
    caps = [each for each in known if each.endswith("maxTokens") and "token" in name.lower()]
    meant = get_close_matches(name, siblings, 1, 0.8) or caps
    return [f"{key[:_LONGEST_QUOTE]} is not a setting. {f'Did you mean {meant[0]}?' if meant else 'It is ignored.'}"]


def _quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
