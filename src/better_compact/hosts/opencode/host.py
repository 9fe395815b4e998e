"""Installs the plugin: a folder of its files, loaders among OpenCode's plugins, and an entry in `tui.json`.

Both versions are served at once, so that an upgrade of OpenCode needs no new installation.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, LoadTrial
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.opencode.database import has_session, last_written, sessions_in, table_of
from better_compact.hosts.opencode.folders import config_folder, database_path, is_version_2, settings_for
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
            if path.name == session and table_of(path) == "session" and not is_version_2():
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


HOST = OpenCode()
