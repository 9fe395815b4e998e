"""Installs the plugin, and selects it in Hermes's config.yaml."""

import io
import json
import os
import shutil
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from better_compact import __version__
from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, LoadTrial
from better_compact.hosts.bridge.installation import Shim
from better_compact.settings import SettingsSource
from better_compact.settings.files import PI, SettingsFile
from better_compact.settings.jsonc import edit_file, read_file

NAME = "better-compact"
RECALL_TOOL = "better_compact_recall"
"""Hermes's memory providers bring tools of their own for recall."""
DATABASE = "state.db"
_OWN_ENGINE = "compressor"
_BOM = "\ufeff"
_LAYOUT = {name: key for name, key in PI.items() if name != "omp_compaction_owner"}

_DESCRIPTION = "Keeps the context small without losing anything"


class _PythonShim(Shim):
    def _files(self, folder: Path) -> dict[str, str]:
        """Of the bridge's own files it needs only the one that pins the interpreter."""
        pin = "installed.mjs"
        return {
            pin: super()._files(folder)[pin],
            "__init__.py": (self.source / "plugin.py").read_text("utf-8"),
            "plugin.yaml": f"name: {NAME}\nversion: {__version__}\ndescription: {_DESCRIPTION}\n",
        }


SHIM = _PythonShim(f"{__package__}.child", Path(__file__).with_name("shim"), {"recallName": RECALL_TOOL})


def settings_in(home: Path) -> SettingsSource:
    return SettingsSource([SettingsFile((home / f"{NAME}.json",), _LAYOUT)])


class Hermes(Host):
    name = program = "hermes"
    title = "Hermes Agent"
    tested_version = "0.19.0"

    def install(self) -> list[str]:
        # A config that we refuse must leave no plugin behind, and a plugin that we cannot write no changed config.
        found: dict[str, Any] = {}
        self._edit_config(lambda config: found.update(_keys_that_we_set(config)), dry_run=True)
        self._edit_config(_select, dry_run=True)
        is_new = not self.is_installed()
        changed = SHIM.install(self._folder)
        if is_new:
            edit_file(self._keys_before, lambda _: json.dumps(found))
        if not changed | self._edit_config(_select):
            return [f"Better Compact is already installed for {self.title}, in {self._folder}."]
        return [
            f"Installed Better Compact for {self.title} in {self._folder}, and selected it in {self._config}.",
            "It runs when Hermes next starts.",
        ]

    def uninstall(self) -> list[str]:
        before = read_file(self._keys_before)
        was_selected = self._edit_config(lambda config: _deselect(config, before))
        if was_selected and not self._config.is_symlink() and not self._config.read_bytes():
            self._config.unlink()
        if self.is_installed():
            self._keys_before.unlink(missing_ok=True)
            shutil.rmtree(self._folder / "__pycache__", ignore_errors=True)
        if not (SHIM.uninstall(self._folder) or was_selected):
            return [f"Better Compact is not installed for {self.title}."]
        return [f"Removed Better Compact from {self.title}. Archives and settings stay."]

    def is_installed(self) -> bool:
        return SHIM.is_installed(self._folder)

    def check(self) -> list[Finding]:
        loaded, findings = settings_in(self._home).load(), SHIM.check(self._folder, self.name)
        if self._edit_config(_select, dry_run=True):
            findings.append(
                Finding(f"The plugin is turned off in {self._config}.", "Run `better-compact install hermes`.")
            )
        findings += [Finding(f"Settings come from {path}.") for path in loaded.files]
        return findings + [Finding(problem, "Correct that file.") for problem in loaded.problems]

    def load_trial(self, version: str, log: Path) -> LoadTrial:
        """The command is the last thing that the plugin registers."""
        return LoadTrial(["tools", "list"], f"registered command: /{NAME}", environment={"HERMES_PLUGINS_DEBUG": "1"})

    def session_files(self, project: Path) -> list[Path]:
        """Hermes keeps its sessions in a database."""
        return []

    def has_deleted(self, path: Path) -> bool:
        if path.parent.name != DATABASE:
            return False
        try:
            with closing(sqlite3.connect(f"{path.parent.as_uri()}?mode=ro", uri=True)) as database:
                return database.execute("SELECT 1 FROM sessions WHERE id = ?", [path.name]).fetchone() is None
        except sqlite3.Error:
            return False

    @property
    def _home(self) -> Path:
        if moved := os.environ.get("HERMES_HOME", "").strip():
            return Path(moved).expanduser().absolute()
        root = Path.home() / ("AppData/Local/hermes" if sys.platform == "win32" else ".hermes")
        chosen = root / "active_profile"
        profile = chosen.read_text("utf-8-sig", "replace").strip() if chosen.is_file() else ""
        return root if profile in ("", "default") else root / "profiles" / profile

    @property
    def _folder(self) -> Path:
        return self._home / "plugins" / NAME

    @property
    def _config(self) -> Path:
        return self._home / "config.yaml"

    @property
    def _keys_before(self) -> Path:
        """What the config had of the keys that `install` sets, so that `uninstall` can put it back."""
        return self._folder / "config-before.json"

    def _edit_config(self, change: Callable[[Any], None], *, dry_run: bool = False) -> bool:
        """True if it changes, or would."""
        differs = False

        def edit(text: str) -> str:
            nonlocal differs
            differs = (new := _edited(text, change)) != text
            return text if dry_run else new

        edit_file(self._config, edit)
        return differs


def _select(config: Any) -> None:
    context, plugins = _member(config, "context", {}), _member(config, "plugins", {})
    if (engine := context.get("engine")) not in (None, "", _OWN_ENGINE, NAME):
        raise InvalidInput(f"context.engine is {engine!r}, and Hermes runs only one engine. Remove that line")
    context["engine"] = NAME
    if NAME not in (enabled := _member(plugins, "enabled", [])):
        enabled.append(NAME)
    if isinstance(disabled := plugins.get("disabled"), list) and NAME in disabled:
        disabled.remove(NAME)


def _keys_that_we_set(config: Any) -> dict[str, Any]:
    """By dotted name, each with the value that it should have once nothing of ours is in it."""
    found: dict[str, Any] = {}
    for name, key in (("context", "engine"), ("plugins", "enabled")):
        section = config.get(name)
        if name in config:
            found[name] = None if section is None else {}
        if isinstance(section, dict) and key in section and section[key] != NAME:
            found[f"{name}.{key}"] = [] if isinstance(section[key], list) else section[key]
    return found


def _deselect(config: Any, before: dict[str, Any]) -> None:
    def put_back(name: str, key: str) -> None:
        if f"{name}.{key}" in before:
            config[name][key] = before[f"{name}.{key}"]
        else:
            del config[name][key]
        if not config[name] and name in before:
            config[name] = before[name]
        elif not config[name]:
            del config[name]

    context, plugins = config.get("context"), config.get("plugins")
    if isinstance(context, dict) and context.get("engine") == NAME:
        put_back("context", "engine")
    for key in ("enabled", "disabled"):
        if isinstance(plugins, dict) and isinstance(names := plugins.get(key), list) and NAME in names:
            names.remove(NAME)
            if not names:
                put_back("plugins", key)


def _member(section: Any, key: str, empty: Any) -> Any:
    if section.get(key) is None:
        section[key] = empty
    if not isinstance(section[key], type(empty)):
        raise InvalidInput(f"{key} must be a {'list' if empty == [] else 'mapping'}")
    return section[key]


def _edited(text: str, change: Callable[[Any], None]) -> str:
    """Comments, quotes and the order of keys stay."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.util import load_yaml_guess_indent

    def dumped() -> str:
        yaml.dump(config, out := io.StringIO())
        return out.getvalue()

    plain, yaml = text.removeprefix(_BOM).replace("\r\n", "\n"), YAML()
    yaml.preserve_quotes, yaml.width = True, sys.maxsize
    try:
        config, indent, offset = load_yaml_guess_indent(plain, yaml=yaml)
    except (YAMLError, RecursionError, ValueError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        # Not the error's own words, which quote a line that may hold a key.
        raise InvalidInput("It is not valid YAML" + ("" if line is None else f" at line {line + 1}")) from None
    # A file of comments alone has no document to hold them.
    opening, config = (plain.rstrip("\n") + "\n" * bool(plain), {}) if config is None else ("", config)
    if not isinstance(config, dict):
        raise InvalidInput("It must hold a mapping")
    yaml.indent(mapping=max((indent or 2) - (offset or 0), 2), sequence=indent or 2, offset=offset or 0)
    before = dumped()
    change(config)
    if (after := dumped()) == before:
        return text
    if not config:
        after = after.removesuffix("{}\n")
    return _BOM * text.startswith(_BOM) + (opening + after).replace("\n", "\r\n" if "\r\n" in text else "\n")


HOST = Hermes()
