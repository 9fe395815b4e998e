"""Installs the plugin: a folder of its files, loaders among OpenCode's plugins, and an entry in `tui.json`.

Both versions are served at once, so that an upgrade of OpenCode needs no new installation.
"""

import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, LoadTrial, ask
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.opencode.database import has_session, last_written, sessions_in, table_of
from better_compact.settings import SettingsSource
from better_compact.settings.files import opencode_files
from better_compact.settings.jsonc import append_item, edit_file, read_file, remove_items, remove_key
from better_compact.settings.schema import schema_path

if TYPE_CHECKING:
    from better_compact.files.rewriting import FileOptions
    from better_compact.store.folder import FolderStore

_LOADERS = {
    "better-compact.js": "../better-compact/server.mjs",
    "better-compact-tui/tui.js": "../../better-compact/v2-tui.mjs",
}
"""Files under `plugins/`, and the module that each one names. Version 2 looks for a terminal UI only in a folder."""
_DIALOG = "./better-compact/tui.mjs"
_REMEDY = "Run `better-compact install opencode`."

RECALL_TOOL = "better_compact_recall"
"""Of two plugins' tools with one name, OpenCode keeps the last."""

SHIM = Shim(
    "better_compact.hosts.opencode.child",
    Path(__file__).with_name("shim"),
    constants={
        "recallName": RECALL_TOOL,
        "commandDescription": "Compact now, or: stats, show, undo, pause, resume, search, context, pin, help",
    },
    generated={"schema.json": schema_path("opencode").read_text("utf-8")},
)


class OpenCode(Host):
    name = "opencode"
    title = "OpenCode"
    program = "opencode"
    tested_version = "2.2.5"
    older_tested_versions = ("1.19.5",)

    def install(self) -> list[str]:
        if taken := [path for path in self._missing_loaders() if path.exists()]:
            raise InvalidInput(f"{taken[0]} is another plugin. Nothing was changed. Move it away and retry.")
        listed = self._lists_dialog()
        changed = SHIM.install(self._folder)
        for path, module in self._loaders.items():
            changed |= _write_loader(path, module)
        if not listed:
            tui = next(filter(Path.exists, self._tui_files), self._tui_files[-1])
            changed |= edit_file(tui, lambda text: append_item(text, ["plugin"], _DIALOG))
        done = f"Installed in {self._folder}. Restart OpenCode." if changed else f"Already installed in {self._folder}."
        return [done, *(f"{rival.text} {rival.remedy}" for rival in _rivals())]

    def uninstall(self) -> list[str]:
        changed = False
        for tui in self._tui_files:
            if edit_file(tui, lambda text: _without_dialog(text, "plugin")):
                changed = True
                if not tui.is_symlink() and b"".join(tui.read_bytes().split()) == b"{}":
                    tui.unlink()
        # Version 2 copies that entry into a file of its own, where it does nothing.
        changed |= edit_file(config_folder() / "cli.json", lambda text: _without_dialog(text, "plugins"))
        missing = self._missing_loaders()
        for path in (path for path in reversed(self._loaders) if path not in missing):
            changed = True
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()
        if not (SHIM.uninstall(self._folder) or changed):
            return ["Better Compact is not installed in OpenCode."]
        return ["Removed from OpenCode. Restart it. Your settings and archives stay."]

    def is_installed(self) -> bool:
        return SHIM.is_installed(self._folder) or len(self._missing_loaders()) < len(_LOADERS)

    def check(self) -> list[Finding]:
        findings = [*SHIM.check(self._folder, self.name), *_rivals()]
        for path in self._missing_loaders():
            findings.append(Finding(f"OpenCode does not load all of the plugin: {path} is missing.", _REMEDY))
        try:
            if not self._lists_dialog():
                findings.append(Finding("The settings dialog is not in OpenCode's tui.json.", _REMEDY))
        except InvalidInput as error:
            findings.append(Finding(str(error), "Correct the file."))
        loaded = settings_for(Path.cwd()).load()
        findings += [Finding(f"Settings from {path}.") for path in loaded.files]
        return findings + [Finding(problem, "Correct the file.") for problem in loaded.problems]

    def load_trial(self, version: str, log: Path) -> LoadTrial:
        no_database = {"OPENCODE_DB": ":memory:"}
        if version.startswith(("0.", "1.")):
            return LoadTrial(["debug", "config"], sign='"better-compact-summary"', environment=no_database)
        call = ["api", "--standalone", "post", "/api/rpc/better-compact/dialog", "--data", '{"input": {}}']
        return LoadTrial(call, sign='"rows"', refusal=r"rpc\.unavailable", environment=no_database)

    def session_files(self, project: Path) -> list[Path]:
        return sessions_in(database_path(), project)

    def session_named(self, session: str) -> Path | None:
        """Only for version 1. Version 2 shortens what it sends to be summarized, and so opens any session."""
        path = database_path() / session
        with suppress(InvalidInput):
            if path.name == session and table_of(path) == "session" and not _is_version_2(shutil.which(self.program)):
                return path
        return None

    def compact_closed(self, store: "FolderStore", path: Path, options: "FileOptions") -> None:
        from better_compact.hosts.opencode.v1.importing import compact_stored

        compact_stored(store, path, options)

    def has_deleted(self, path: Path) -> bool:
        with suppress(InvalidInput):
            return path.name.startswith("ses_") and not has_session(path)
        return False

    def last_written(self, session_file: Path) -> float:
        return last_written(session_file)

    @property
    def _folder(self) -> Path:
        return config_folder() / "better-compact"

    @property
    def _loaders(self) -> dict[Path, str]:
        return {config_folder() / "plugins" / name: module for name, module in _LOADERS.items()}

    @property
    def _tui_files(self) -> list[Path]:
        return [config_folder() / "tui.jsonc", config_folder() / "tui.json"]

    def _missing_loaders(self) -> list[Path]:
        loaders = self._loaders.items()
        return [path for path, module in loaders if not (path.is_file() and module.encode() in path.read_bytes())]

    def _lists_dialog(self) -> bool:
        return _DIALOG in [plugin for tui in self._tui_files for plugin in _plugins_in(tui)]


def _write_loader(path: Path, module: str) -> bool:
    return edit_file(
        path, lambda _: f'// Written by `better-compact install`.\nexport {{ default }} from "{module}";\n'
    )


def _plugins_in(path: Path, key: str = "plugin") -> list[Any]:
    """Their names. Version 1 puts one with options in a list, and version 2 in an object under the key `plugins`."""
    plugins = read_file(path).get(key, [])
    if not isinstance(plugins, list):
        raise InvalidInput(f"{path}: {key} must be an array.")
    names = (each[0] if isinstance(each, list) and each else each for each in plugins)
    return [name.get("package") if isinstance(name, dict) else name for name in names]


def _without_dialog(text: str, key: str) -> str:
    left = remove_items(text, [key], lambda plugin: plugin == _DIALOG)
    return remove_key(left, [key]) if left != text and f'"{key}":[]' in "".join(left.split()) else left


def _rivals() -> list[Finding]:
    """The npm package of the same name has the same commands, and would prune each request too."""
    found = []
    for name in ("opencode.jsonc", "opencode.json", "tui.jsonc", "tui.json", "cli.json"):
        path = config_folder() / name
        with suppress(InvalidInput):
            plugins = [*_plugins_in(path), *_plugins_in(path, "plugins")]
            if any(str(plugin).partition("@")[0] == "better-compact" for plugin in plugins):
                found.append(Finding(f"{path} also loads the npm plugin better-compact.", "Remove that entry."))
    return found


# OpenCode's folders, found as it finds them.


def config_folder() -> Path:
    """Version 1 reads `$OPENCODE_CONFIG_DIR` as well as the usual folder, and version 2 in its place."""
    moved = os.environ.get("OPENCODE_CONFIG_DIR")
    return Path(moved).absolute() if moved and _is_version_2(shutil.which(OpenCode.program)) else _usual_config_folder()


def _usual_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "opencode"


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


HOST = OpenCode()
