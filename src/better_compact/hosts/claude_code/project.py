"""Which settings apply in a project: its own count only where the person has told Claude Code to trust it."""

import json
import os
from pathlib import Path

from better_compact.settings import SettingsSource
from better_compact.settings.files import claude_code_files


def settings_for(project: Path, home: Path | None = None) -> SettingsSource:
    files = claude_code_files(home, project)
    # The host's file of trusted folders can be large, so it is read only for a project that has settings.
    if not (os.path.lexists(files[-1].path) and is_trusted(project)):
        files = claude_code_files(home)
    return SettingsSource(files, home=home)


def is_trusted(project: Path) -> bool:
    """A headless run asks nobody, so only the host's record tells. Trust reaches down, but not into a repository."""
    record = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~").expanduser() / ".claude.json"
    try:
        projects = json.loads(record.read_bytes())["projects"]
        trusted = {Path(path) for path, facts in projects.items() if facts.get("hasTrustDialogAccepted") is True}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    for folder in (project, *project.parents):
        if folder in trusted:
            return True
        if (folder / ".git").exists():
            break
    return False
