"""One settings model for every host. A host's files lie over our global file, field by field.

    source = SettingsSource(pi_files(agent_dir, project))  # or opencode_files, claude_code_files; none for a command
    loaded = source.load()                  # cheap enough for each request: it reads again only after a change
    loaded.settings.options                 # what the engine needs of them; `Session.configure` takes all of `loaded`
    loaded.problems                         # each names a file and a key; that value is skipped, so tell the person
    loaded.files                            # the files that were read, lowest first
    source.save("preset", "max")            # a field of `Settings`; keeps comments and other keys; returns the file

Installers edit a host's own configuration with the functions of `jsonc`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings.files import CLAUDE_CODE, SIDE_MODEL, VERSION, Layout, SettingsFile, global_file
from better_compact.settings.jsonc import edit_file, read_file, remove_key, set_value
from better_compact.settings.model import ABOUT as ABOUT
from better_compact.settings.model import RULES, Settings
from better_compact.store import default_home as default_home

_LONGEST_QUOTE = 60
_NOT_OURS_TO_JUDGE = ("$schema", "version", "claudeCode")
"""The last is checked as a file of its own."""


def checked_values(document: dict[str, Any], layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """The settings that the document gives, and a sentence for each key that had to be skipped."""
    if document.get("version", VERSION) != VERSION:
        found = _quote(document["version"])
        return {}, [f"version is {found}, and this Better Compact reads version {VERSION}. Upgrade it to use the file."]
    names = {key: name for name, key in layout.items()}
    sections = {key[:at] for key in names for at, letter in enumerate(key) if letter == "."}
    values, problems = {}, []
    for key, value in _leaves(document, "", sections):
        if layout is CLAUDE_CODE and not key.startswith("claudeCode"):
            continue
        if key in sections:
            problems.append(f"{key} must be an object, not {_quote(value)}.")
        elif key not in names:
            problems += _about_unknown(key, [*names, *sections])
        elif (rule := RULES[names[key]]).accepts(value):
            values[names[key]] = _as_field(value)
        else:
            # People paste the key itself where its variable's name belongs.
            shown = "" if names[key] in SIDE_MODEL else f", not {_quote(value)}"
            problems.append(f"{key} must be {rule.wanted}{shown}.")
    return values, problems


def _as_field(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    # JSON does not tell 4e4 from 40000.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _leaves(section: dict[str, Any], prefix: str, sections: set[str]) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + (json.dumps(name) if "." in name else name)
        if key in sections and isinstance(value, dict):
            yield from _leaves(value, f"{key}.", sections)
        else:
            yield key, value


def _about_unknown(key: str, known: list[str]) -> list[str]:
    from difflib import get_close_matches

    section, _, name = key.rpartition(".")
    if key in _NOT_OURS_TO_JUDGE:
        return []
    if name == "sideModel":
        return [f"{key} is read only at the top of the global settings file."]
    if key.replace('"', "") in known:
        return [f"{key} is not a setting. Write nested objects in place of the dots."]
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
    caps = [each for each in known if each.endswith("maxTokens") and "token" in name.lower()]
    meant = get_close_matches(name, siblings, 1, 0.8) or caps
    return [f"{key[:_LONGEST_QUOTE]} is not a setting. {f'Did you mean {meant[0]}?' if meant else 'It is ignored.'}"]


def _quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


_PERCENTS = ("trigger_percent", "target_percent")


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

    @property
    def own_file(self) -> SettingsFile:
        """The person's own file for this host."""
        return self._files[min(1, len(self._files) - 1)]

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
