"""Installs the plugin, and selects it in Hermes's config.yaml."""

import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host
from better_compact.hosts.bridge.installation import Shim
from better_compact.settings import PI, SettingsFile, SettingsSource
from better_compact.settings.jsonc import edit_file

NAME = "better-compact"
RECALL_TOOL = "better_compact_recall"
"""Hermes's memory providers bring tools of their own for recall."""
_OWN_ENGINE = "compressor"
_BOM = "\ufeff"
_LAYOUT = {name: key for name, key in PI.items() if name != "omp_compaction_owner"}


class _PythonShim(Shim):
    def _files(self, folder: Path) -> dict[str, str]:
        """Of the bridge's own files it needs only the one that pins the interpreter."""
        pin = "installed.mjs"
        return {
            pin: super()._files(folder)[pin],
            "__init__.py": (self.source / "plugin.py").read_text("utf-8"),
            "plugin.yaml": f"name: {NAME}\ndescription: Keeps the context small without losing anything\n",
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
        self._edit_config(_select, dry_run=True)
        if not SHIM.install(self._folder) | self._edit_config(_select):
            return [f"Better Compact is already installed for {self.title}, in {self._folder}."]
        return [
            f"Installed Better Compact for {self.title} in {self._folder}, and selected it in {self._config}.",
            "It runs when Hermes next starts.",
        ]

    def uninstall(self) -> list[str]:
        was_selected = self._edit_config(_deselect)
        if self.is_installed():
            shutil.rmtree(self._folder / "__pycache__", ignore_errors=True)
        if not (SHIM.uninstall(self._folder) or was_selected):
            return [f"Better Compact is not installed for {self.title}."]
        return [f"Removed Better Compact from {self.title}. Sessions, settings and archives were left as they are."]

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

    def session_files(self, project: Path) -> list[Path]:
        """Hermes keeps its sessions in a database."""
        return []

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


def _deselect(config: Any) -> None:
    context, plugins = config.get("context"), config.get("plugins")
    if isinstance(context, dict) and context.get("engine") == NAME:
        context["engine"] = _OWN_ENGINE
    if isinstance(plugins, dict) and isinstance(enabled := plugins.get("enabled"), list) and NAME in enabled:
        enabled.remove(NAME)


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
    return _BOM * text.startswith(_BOM) + (opening + after).replace("\n", "\r\n" if "\r\n" in text else "\n")


HOST = Hermes()
