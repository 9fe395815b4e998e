"""Where each settings file lies, and which of its keys stands for which setting."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from better_compact.store import default_home

Layout = Mapping[str, str]
"""A field of `Settings`, and its dotted key in a file."""

_COMPACTION: Layout = {
    "automatic": "automatic",
    "preset": "preset",
    "max_tokens": "maxTokens",
    "keep": "keep",
    "handover": "handover",
    "cache_read_weight": "cacheReadWeight",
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

_WITH_TRIMMING: Layout = {**_COMPACTION, "trim_unused": "trimUnused"}

GLOBAL: Layout = {**_WITH_TRIMMING, **SIDE_MODEL}
CLAUDE_CODE: Layout = {name: f"claudeCode.{key}" for name, key in _WITH_TRIMMING.items()}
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


def claude_code_files(home: Path | None = None, trusted_project: Path | None = None) -> list[SettingsFile]:
    """The person's own is a section of the global file, so that a change in Claude Code leaves other hosts alone."""
    own = SettingsFile(global_file(home).names, CLAUDE_CODE)
    if trusted_project is None:
        return [own]
    return [own, SettingsFile((trusted_project / ".claude" / "better-compact.json",), _WITH_TRIMMING)]


def pi_files(agent_dir: Path, trusted_project: Path | None = None) -> list[SettingsFile]:
    """For Oh My Pi too, which is given no project."""
    folders = [agent_dir, trusted_project / ".pi"] if trusted_project else [agent_dir]
    return [SettingsFile((folder / "better-compact.json",), PI) for folder in folders]


def opencode_files(folders: Sequence[Path]) -> list[SettingsFile]:
    return [SettingsFile(_jsonc_or_json(folder / "better-compact"), OPENCODE) for folder in dict.fromkeys(folders)]


def _jsonc_or_json(stem: Path) -> tuple[Path, ...]:
    return stem.with_suffix(".jsonc"), stem.with_suffix(".json")
