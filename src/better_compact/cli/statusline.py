"""`statusline`. A redraw does not come through here, but straight from `__main__`."""

import shlex
import sys
from typing import Any

import click

from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput
from better_compact.hosts import own_command
from better_compact.hosts.claude_code.sessions import config_folder
from better_compact.hosts.claude_code.statusline import draw
from better_compact.settings.jsonc import edit_file, read_file, remove_key, set_value

_KEY, _REFRESH = "statusLine", "refreshInterval"
_REFRESH_SECONDS = 29
"""So that the cache's minutes count down. It is an odd figure, by which `uninstall` knows that it is ours."""


@click.command("statusline")
@click.option("--follow", metavar="COMMAND", help="Run this status line first, on the same input.")
@click.option("--install", "action", flag_value="install", help="Add it to Claude Code, after any that you have.")
@click.option("--uninstall", "action", flag_value="uninstall", help="Remove it, and put yours back.")
def statusline(follow: str | None, action: str | None) -> None:
    """Claude Code's status line: context size, the cache's time left, the next message's cost, and the saving."""
    if action:
        click.echo(printable(install(follow) if action == "install" else uninstall() or "It was not installed."))
    elif sys.stdin.isatty():
        raise InvalidInput("Claude Code runs this command. To add it there: better-compact statusline --install")
    else:
        draw(follow)


def install(follow: str | None = None) -> str:
    path, present = config_folder() / "settings.json", _present()
    follow = follow or _followed(present.get("command", ""))
    command = own_command("statusline", *(["--follow", follow] if follow else []))
    fields: dict[str, object] = {"type": "command", "command": shlex.join(command)}
    fields |= {} if _REFRESH in present else {_REFRESH: _REFRESH_SECONDS}

    def edit(text: str) -> str:
        for key, value in fields.items():
            text = set_value(text, [_KEY, key], value)
        return text

    if not edit_file(path, edit):
        return f"The status line is already in {path}."
    return f"Added the status line to {path}{', after your own' if follow else ''}."


def uninstall() -> str | None:
    """None where it was not there."""
    path, present = config_folder() / "settings.json", _present()
    command = present.get("command", "")
    if (theirs := _followed(command)) == command:
        return None

    def edit(text: str) -> str:
        if not theirs:
            return remove_key(text, [_KEY])
        text = set_value(text, [_KEY, "command"], theirs)
        return remove_key(text, [_KEY, _REFRESH]) if present.get(_REFRESH) == _REFRESH_SECONDS else text

    edit_file(path, edit)
    return f"Removed the status line from {path}{', and put yours back' if theirs else ''}."


def _present() -> dict[str, Any]:
    path = config_folder() / "settings.json"
    present = read_file(path).get(_KEY, {})
    if not (isinstance(present, dict) and isinstance(present.get("command", ""), str)):
        raise InvalidInput(f"`{_KEY}` in {path} is not an object with a command. Nothing was changed. Correct it.")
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
