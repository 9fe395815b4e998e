"""Installs the plugin: a folder of its files, a loader among OpenCode's plugins, and an entry in `tui.json`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.opencode.files import last_written, sessions_in
from better_compact.settings import SettingsSource, opencode_files, schema_path
from better_compact.settings.jsonc import append_item, edit_file, read_file, remove_items, remove_key

_LOADER = '// Written by `better-compact install`.\nexport { default } from "../better-compact/server.mjs";\n'
_DIALOG = "./better-compact/tui.mjs"
_REMEDY = "Run `better-compact install opencode`."

RECALL_TOOL = "better_compact_recall"
"""Of two plugins' tools with one name, OpenCode keeps the last."""

SHIM = Shim(
    "better_compact.hosts.opencode.child",
    Path(__file__).with_name("shim"),
    constants={"recallName": RECALL_TOOL},
    generated={"schema.json": schema_path("opencode").read_text("utf-8")},
)


class OpenCode(Host):
    name = "opencode"
    title = "OpenCode"
    program = "opencode"
    tested_version = "1.19.5"

    def install(self) -> list[str]:
        if self._loader.exists() and not self._has_loader():
            raise InvalidInput(f"{self._loader} is another plugin. Nothing was changed. Move it away and retry.")
        listed = self._lists_dialog()
        changed = SHIM.install(self._folder)
        changed |= edit_file(self._loader, lambda _: _LOADER)
        if not listed:
            tui = next(filter(Path.exists, self._tui_files), self._tui_files[-1])
            changed |= edit_file(tui, lambda text: append_item(text, ["plugin"], _DIALOG))
        done = f"Installed in {self._folder}. Restart OpenCode." if changed else f"Already installed in {self._folder}."
        return [done, *(f"{rival.text} {rival.remedy}" for rival in _rivals())]

    def uninstall(self) -> list[str]:
        changed = False
        for tui in self._tui_files:
            if edit_file(tui, _without_dialog):
                changed = True
                if not tui.is_symlink() and b"".join(tui.read_bytes().split()) == b"{}":
                    tui.unlink()
        if self._has_loader():
            changed = True
            self._loader.unlink()
            with suppress(OSError):
                self._loader.parent.rmdir()
        if not (SHIM.uninstall(self._folder) or changed):
            return ["Better Compact is not installed in OpenCode."]
        return ["Removed from OpenCode. Restart it. Your settings and archives stay."]

    def is_installed(self) -> bool:
        return SHIM.is_installed(self._folder) or self._has_loader()

    def check(self) -> list[Finding]:
        findings = [*SHIM.check(self._folder, self.name), *_rivals()]
        if not self._has_loader():
            findings.append(Finding(f"OpenCode does not load the plugin: {self._loader} is missing.", _REMEDY))
        try:
            if not self._lists_dialog():
                findings.append(Finding("The settings dialog is not in OpenCode's tui.json.", _REMEDY))
        except InvalidInput as error:
            findings.append(Finding(str(error), "Correct the file."))
        loaded = settings_for(Path.cwd()).load()
        findings += [Finding(f"Settings from {path}.") for path in loaded.files]
        return findings + [Finding(problem, "Correct the file.") for problem in loaded.problems]

    def session_files(self, project: Path) -> list[Path]:
        return sessions_in(database_path(), project)

    def last_written(self, session_file: Path) -> float:
        return last_written(session_file)

    @property
    def _folder(self) -> Path:
        return config_folder() / "better-compact"

    @property
    def _loader(self) -> Path:
        return config_folder() / "plugins" / "better-compact.js"

    @property
    def _tui_files(self) -> list[Path]:
        return [config_folder() / "tui.jsonc", config_folder() / "tui.json"]

    def _has_loader(self) -> bool:
        return self._loader.is_file() and b"../better-compact/server.mjs" in self._loader.read_bytes()

    def _lists_dialog(self) -> bool:
        return _DIALOG in [plugin for tui in self._tui_files for plugin in _plugins_in(tui)]


def _plugins_in(path: Path) -> list[Any]:
    plugins = read_file(path).get("plugin", [])
    if not isinstance(plugins, list):
        raise InvalidInput(f"{path}: plugin must be an array.")
    return [each[0] if isinstance(each, list) and each else each for each in plugins]


def _without_dialog(text: str) -> str:
    left = remove_items(text, ["plugin"], lambda plugin: plugin == _DIALOG)
    return remove_key(left, ["plugin"]) if left != text and '"plugin":[]' in "".join(left.split()) else left


def _rivals() -> list[Finding]:
    """The npm package of the same name has the same commands, and would prune each request too."""
    found = []
    for path in (config_folder() / name for name in ("opencode.jsonc", "opencode.json", "tui.jsonc", "tui.json")):
        with suppress(InvalidInput):
            if any(str(plugin).partition("@")[0] == "better-compact" for plugin in _plugins_in(path)):
                found.append(Finding(f"{path} also loads the npm plugin better-compact.", "Remove that entry."))
    return found


# OpenCode's folders, found as it finds them.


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


HOST = OpenCode()
