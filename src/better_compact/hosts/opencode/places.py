"""OpenCode's folders, found as it finds them."""

import os
from pathlib import Path

from better_compact.settings import SettingsSource, opencode_files


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "opencode"


def database_path() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return (data / "opencode" / (os.environ.get("OPENCODE_DB") or "opencode.db")).absolute()


def settings_for(project: Path) -> SettingsSource:
    folders = [config_folder()]
    if extra := os.environ.get("OPENCODE_CONFIG_DIR"):
        folders.append(Path(extra).absolute())
    if os.environ.get("OPENCODE_DISABLE_PROJECT_CONFIG", "").lower() not in ("1", "true"):
        folders += [folder / ".opencode" for folder in reversed(_up_to_repository(project))]
    return SettingsSource(opencode_files(folders))


def _up_to_repository(project: Path) -> list[Path]:
    folders = [project, *project.parents]
    root = next((at for at, folder in enumerate(folders) if os.path.lexists(folder / ".git")), len(folders))
    return folders[: root + 1]
