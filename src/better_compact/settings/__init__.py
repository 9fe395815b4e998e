"""One settings model for every host. A host's files lie over our global file, field by field.

    source = SettingsSource(pi_files(agent_dir, project))  # or opencode_files, claude_code_files; none for a command
    loaded = source.load()                  # cheap enough for each request: it reads again only after a change
    loaded.settings.options                 # what the engine needs of them; `Session.configure` takes all of `loaded`
    loaded.problems                         # each names a file and a key; that value is skipped, so tell the person
    loaded.files                            # the files that were read, lowest first
    source.save("preset", "max")            # a field of `Settings`; keeps comments and other keys; returns the file

Installers edit a host's own configuration with the functions of `jsonc`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings.jsonc import edit_file, read_file, remove_key, set_value
from better_compact.settings.layouts import (
    SettingsFile,
    checked_values,
    global_file,
)
from better_compact.settings.model import RULES, Settings

_PERCENTS = ("trigger_percent", "target_percent")


# Settings in force: the defaults, then the global file, then each of a host's files.


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    problems: tuple[str, ...]
    files: tuple[Path, ...]
    origins: Mapping[str, SettingsFile]
    """The file that decided each setting which is not a default."""


class SettingsSource:
    def __init__(self, files: Sequence[SettingsFile] = (), *, home: Path | None = None) -> None:
        """`files` run from the person's own to the project's."""
        self._files = (global_file(home), *files)
        self._seen: tuple[object, Loaded] | None = None

    def load(self) -> Loaded:
        """Never raises. Gives the same object for as long as no file changes."""
        stamp = [_stamp(name) for file in self._files for name in file.names]
        if self._seen is None or self._seen[0] != stamp:
            self._seen = stamp, _load(self._files)
        return self._seen[1]

    def save(self, name: str, value: Any) -> Path:
        """Write to the host's file that decides the setting now, else to the person's own file for this host.

        None takes the setting out of the file that decides it.
        """
        loaded = self.load()
        if value is None and (deciding := loaded.origins.get(name)):
            edit_file(deciding.path, lambda text: remove_key(text, deciding.layout[name].split(".")))
            return deciding.path
        able = [file for file in self._files if name in file.layout]
        hosts = [file for file in able if file is not self._files[0]]
        file = origin if (origin := loaded.origins.get(name)) and origin in hosts else (hosts or able)[0]
        key = file.layout[name]
        if value is None:
            raise InvalidInput(f"{key} is not set. Nothing was changed.")
        if not RULES[name].accepts(value):
            raise InvalidInput(f"{key} must be {RULES[name].wanted}. Nothing was changed.")
        if clash := _clash(replace(loaded.settings, **{name: value})):
            raise InvalidInput(f"{key} {clash} Nothing was changed.")
        edit_file(file.path, lambda text: set_value(text, key.split("."), value))
        return file.path


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _load(files: Sequence[SettingsFile]) -> Loaded:
    values: dict[str, Any] = {}
    origins: dict[str, SettingsFile] = {}
    problems: list[str] = []
    for file in files:
        shadowed = [name for name in file.names if name != file.path and _stamp(name)]
        problems += [f"{name} is not read, since {file.path.name} is there too. Keep one." for name in shadowed]
        try:
            found, faults = checked_values(read_file(file.path), file.layout)
        except InvalidInput as error:
            problems.append(f"{error} The file was skipped.")
            continue
        values |= found
        origins |= dict.fromkeys(found, file)
        problems += [f"{file.path}: {fault}" for fault in faults]
    if clash := _clash(Settings(**values)):
        name = max((each for each in _PERCENTS if each in origins), key=lambda each: files.index(origins[each]))
        problems.append(f"{origins[name].path}: {origins[name].layout[name]} {clash}")
        values = {each: value for each, value in values.items() if each not in _PERCENTS}
    read = dict.fromkeys(file.path for file in files if _stamp(file.path))
    return Loaded(Settings(**values), tuple(dict.fromkeys(problems)), tuple(read), origins)


def _clash(settings: Settings) -> str:
    if settings.target_percent < settings.trigger_percent:
        return ""
    return f"must leave the target ({settings.target_percent}%) below the trigger ({settings.trigger_percent}%)."
