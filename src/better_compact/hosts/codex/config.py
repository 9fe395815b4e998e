"""Our entry in Codex's config.toml. Edits keep every comment, and are checked by reading the result back."""

import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from better_compact.errors import InvalidInput

SERVERS, NAME = "mcp_servers", "better-compact"
_BOM = "\ufeff"
_OUR_HEADER = re.compile(rf"""(?:(?<=\n)\n|^)\[{SERVERS}\.["']?{NAME}["']?(?:\.[^\]\n]*)?\] *\n?""", re.MULTILINE)


def entry_in(text: str) -> dict[str, Any] | None:
    entry: dict[str, Any] | None = _parsed(text)[SERVERS].get(NAME)
    return entry


def with_entry(text: str, fields: Mapping[str, Any]) -> str:
    """Further keys that the person gave the entry stay."""
    wanted = _parsed(text)
    old = wanted[SERVERS].get(NAME)
    wanted[SERVERS][NAME] = {**(old or {}), **fields}

    def appended(plain: str) -> str:
        gap = "" if not plain else "\n" if plain.endswith("\n") else "\n\n"
        return f"{plain}{gap}[{SERVERS}.{NAME}]\n{tomlkit.dumps(fields)}"

    def edited(plain: str) -> str:
        document: Any = tomlkit.parse(plain)
        if old is None:
            document[SERVERS][NAME] = tomlkit.inline_table()
        document[SERVERS][NAME].update(fields)
        return tomlkit.dumps(document)

    return _first_that_gives(wanted, text, appended, edited)


def without_entry(text: str) -> str:
    wanted = _parsed(text)
    wanted[SERVERS].pop(NAME, None)

    def emptied(plain: str) -> str:
        """A table owns the comments up to the next one, and they would go with it."""
        document: Any = tomlkit.parse(plain)
        _clear(document[SERVERS][NAME])
        return _OUR_HEADER.sub("", tomlkit.dumps(document))

    def deleted(plain: str) -> str:
        document: Any = tomlkit.parse(plain)
        del document[SERVERS][NAME]
        return tomlkit.dumps(document)

    return _first_that_gives(wanted, text, emptied, deleted)


def _clear(table: Any) -> None:
    for key in list(table):
        if isinstance(table[key], tomlkit.items.Table):
            _clear(table[key])
        else:
            del table[key]


def _first_that_gives(wanted: dict[str, Any], text: str, *edits: Callable[[str], str]) -> str:
    if _parsed(text) == wanted:
        return text
    for edit in edits:
        try:
            new = edit(text.removeprefix(_BOM).replace("\r\n", "\n"))
            if _parsed(new) == wanted:
                return _BOM * text.startswith(_BOM) + (new.replace("\n", "\r\n") if "\r\n" in text else new)
        except (InvalidInput, TOMLKitError, RecursionError):
            continue
    raise InvalidInput(f"{SERVERS} is written in a way that cannot be edited. Give each server a [table] of its own")


def _parsed(text: str) -> dict[str, Any]:
    try:
        config: dict[str, Any] = {SERVERS: {}} | tomllib.loads(text.removeprefix(_BOM), parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"It is not valid TOML: {error}") from None
    if not (isinstance(config[SERVERS], dict) and isinstance(config[SERVERS].get(NAME, {}), dict)):
        raise InvalidInput(f"{SERVERS}, and each entry in it, must be a table")
    return config
