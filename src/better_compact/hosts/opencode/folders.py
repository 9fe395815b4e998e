"""OpenCode's folders, database and configuration, found as it finds them."""

import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.hosts.programs import ask
from better_compact.settings import SettingsSource
from better_compact.settings.files import opencode_files
from better_compact.settings.jsonc import read_file


def config_folder() -> Path:
    """Version 1 reads `$OPENCODE_CONFIG_DIR` as well as the usual folder, and version 2 in its place."""
    moved = os.environ.get("OPENCODE_CONFIG_DIR")
    return Path(moved).absolute() if moved and is_version_2() else _usual_config_folder()


def _usual_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "opencode"


def is_version_2() -> bool:
    """Of the `opencode` on the PATH."""
    return _is_version_2(shutil.which("opencode"))


@cache
def _is_version_2(program: str | None) -> bool:
    return program is not None and not re.match(r"\D*[01]\.", ask([program, "--version"]).output or "1.")


def database_path() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return (data / "opencode" / (os.environ.get("OPENCODE_DB") or "opencode.db")).absolute()


def settings_for(project: Path) -> SettingsSource:
    return SettingsSource(opencode_files(_config_folders(project)))


def compaction_buffer(project: Path) -> int | str | None:
    """The room that version 2 leaves when it compacts, in tokens or as "10%". It shows plugins no configuration."""
    folders = [Path(os.environ.get("OPENCODE_CONFIG_DIR") or _usual_config_folder())]
    if _reads_project_config():
        above = [*reversed(project.parents), project]
        folders += [*above, *(folder / ".opencode" for folder in above)]
    files = [folder / name for folder in folders for name in ("opencode.json", "opencode.jsonc")]
    if named := os.environ.get("OPENCODE_CONFIG"):
        files.insert(2, Path(named))
    for path in filter(Path.is_file, reversed(files)):
        with suppress(InvalidInput, AttributeError):
            section = read_file(path).get("compaction", {})
            if isinstance(buffer := section.get("buffer", section.get("reserved")), int | str):
                return buffer
    return None


def _config_folders(project: Path) -> list[Path]:
    folders = [_usual_config_folder()]
    if extra := os.environ.get("OPENCODE_CONFIG_DIR"):
        folders.append(Path(extra).absolute())
    if _reads_project_config():
        folders += [folder / ".opencode" for folder in reversed(_up_to_repository(project))]
    return folders


def _reads_project_config() -> bool:
    switches = ("OPENCODE_DISABLE_PROJECT_CONFIG", "OPENCODE_CONFIG_PROJECT_DISABLE")
    return all(os.environ.get(name, "").lower() not in ("1", "true") for name in switches)


def _up_to_repository(project: Path) -> list[Path]:
    folders = [project, *project.parents]
    root = next((at for at, folder in enumerate(folders) if os.path.lexists(folder / ".git")), len(folders))
    return folders[: root + 1]
