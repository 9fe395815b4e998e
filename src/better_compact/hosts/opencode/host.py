"""Installs the plugin: a folder of its files, a loader among OpenCode's plugins, and an entry in `tui.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.files.opencode_database import last_written, sessions_in
from better_compact.hosts.base import Finding, Host
from better_compact.hosts.opencode.places import config_folder, database_path, settings_for
from better_compact.hosts.opencode.plugin import SHIM
from better_compact.settings.documents import edit_file, read_file
from better_compact.settings.jsonc_edits import append_item, remove_items, remove_key

_LOADER = '// Written by `better-compact install`.\nexport { default } from "../better-compact/server.mjs";\n'
_DIALOG = "./better-compact/tui.mjs"
_REMEDY = "Run `better-compact install opencode`."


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


HOST = OpenCode()
