"""Adds the status line to Claude Code's settings, and takes it out. `install` leaves that to the person."""

import shlex
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code.sessions import config_folder
from better_compact.hosts.programs import own_command
from better_compact.settings.jsonc import edit_file, read_file, remove_key, set_value

_STATUS_LINE, _REFRESH = "statusLine", "refreshInterval"
_REFRESH_SECONDS = 29
"""So that the cache's minutes count down. It is an odd figure, by which `remove_status_line` knows that it is ours."""


def add_status_line(follow: str | None = None) -> str:
    path, present = config_folder() / "settings.json", _status_line_now()
    follow = follow or _followed(present.get("command", ""))
    command = own_command("statusline", *(["--follow", follow] if follow else []))
    fields: dict[str, object] = {"type": "command", "command": shlex.join(command)}
    fields |= {} if _REFRESH in present else {_REFRESH: _REFRESH_SECONDS}

    def edit(text: str) -> str:
        for key, value in fields.items():
            text = set_value(text, [_STATUS_LINE, key], value)
        return text

    if not edit_file(path, edit):
        return f"The status line is already in {path}."
    return f"Added the status line to {path}{', after your own' if follow else ''}."


def remove_status_line() -> str | None:
    """None where it was not there."""
    path, present = config_folder() / "settings.json", _status_line_now()
    command = present.get("command", "")
    if (theirs := _followed(command)) == command:
        return None

    def edit(text: str) -> str:
        if not theirs:
            return remove_key(text, [_STATUS_LINE])
        text = set_value(text, [_STATUS_LINE, "command"], theirs)
        return remove_key(text, [_STATUS_LINE, _REFRESH]) if present.get(_REFRESH) == _REFRESH_SECONDS else text

    edit_file(path, edit)
    return f"Removed the status line from {path}{', and put yours back' if theirs else ''}."


def _status_line_now() -> dict[str, Any]:
    path = config_folder() / "settings.json"
    present = read_file(path).get(_STATUS_LINE, {})
    if not (isinstance(present, dict) and isinstance(present.get("command", ""), str)):
        raise InvalidInput(
            f"`{_STATUS_LINE}` in {path} is not an object with a command. Nothing was changed. Correct it."
        )
    return present


def _followed(command: str) -> str:
    """The person's own part of a status line's command, which is all of one that is not ours."""
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    follows = words[-2:-1] == ["--follow"]
    *before, program, name = ["", "", *(words[:-2] if follows else words)]
    is_ours = name == "statusline" and program.replace("_", "-").endswith("better-compact")
    if not is_ours or any(word in (";", "&&", "|", "||") or word.endswith(";") for word in before):
        return command
    return words[-1] if follows else ""
