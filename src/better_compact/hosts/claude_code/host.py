"""Installs the plugin in Claude Code's `skills` folder, from which it loads with no change to any setting."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, ProxyClient, ask, own_command
from better_compact.hosts.claude_code import sessions
from better_compact.hosts.claude_code.sessions import config_folder
from better_compact.settings import SettingsSource, claude_code_files
from better_compact.settings.jsonc import edit_file, read_file, remove_key, set_value

PLUGIN = Path(__file__).with_name("plugin")
NAME = "better-compact"
_FROM_MARKETPLACE, _FROM_INSTALL = f"{NAME}@{NAME}", f"{NAME}@skills-dir"
_MANIFEST, _SERVERS, _LAUNCHER = ".claude-plugin/plugin.json", ".mcp.json", f"bin/{NAME}"
_SHIPPED = (_MANIFEST, "hooks/*", "commands/*")
_REMEDY = "Run `better-compact install claude-code`."
_LONG_WINDOW, _RESERVE = 400_000, 33_000
_HAS_LONG_WINDOW = re.compile(r"claude-(?!haiku)[a-z]+-(?:[5-9]|4[-.][7-9](?!\d))")
_TRUE = ("1", "true", "yes", "on")
_LAUNCHING = """\
#!/bin/sh
[ -x {python} ] && exec {command} "$@"
# That Python has moved. This file is on the PATH too, and a relative folder there would be the project's.
set -f
IFS=:
for folder in $PATH; do
  program=$folder/better-compact
  case $folder in /*) [ -x "$program" ] && [ ! "$program" -ef "$0" ] && exec "$program" "$@" ;; esac
done
echo {python} "is gone, and no better-compact is on the PATH" >&2
exit 127
"""
_LIMITS = (
    "As after Claude Code's own compaction, /rewind does not reach past a cut once Claude Code has been restarted. "
    "`better-compact restore ID` undoes a closed session's cuts, and brings its prompts back."
)


class ClaudeCode(Host):
    name = "claude-code"
    title = "Claude Code"
    program = "claude"
    tested_version = "2.1.358"

    def install(self) -> list[str]:
        folder = _folder()
        if folder.is_dir() and any(folder.iterdir()) and not _is_ours(folder):
            raise InvalidInput(f"{folder} holds something else. Nothing was changed. Move it away and retry.")
        changed = [name for name, text in _files().items() if _write(folder / name, text)]
        (folder / _LAUNCHER).chmod(0o700)
        done = f"Installed the plugin in {folder}. Restart Claude Code to load it."
        notes = [f"{finding.text} {finding.remedy}" for finding in _hindrances()]
        return [done if changed else f"The plugin is already installed in {folder}.", *notes, _LIMITS]

    def uninstall(self) -> list[str]:
        folder = _folder()
        lines = ["The plugin was not installed by this command."]
        if _is_ours(folder):
            # Claude Code writes these two into a plugin's folder when it loads it.
            shutil.rmtree(folder / ".claude-plugin/types", ignore_errors=True)
            for name in ("tsconfig.json", *reversed(_files())):
                (folder / name).unlink(missing_ok=True)
                with suppress(OSError):
                    (folder / name).parent.rmdir()
            with suppress(OSError):
                folder.rmdir()
            lines = [f"Removed the plugin from {folder}. Archives and settings stay."]
        if _switch(_FROM_MARKETPLACE) is not None:
            lines.append(f"To remove the marketplace's copy: claude plugin uninstall {_FROM_MARKETPLACE}")
        return lines

    def is_installed(self) -> bool:
        return _is_ours(_folder()) or bool(_switch(_FROM_MARKETPLACE))

    def check(self) -> list[Finding]:
        folder = _folder()
        if _is_ours(folder):
            findings = [_copy_in(folder), *_validation(folder)]
        else:
            findings = [_reach([NAME], f"Put `{NAME}` on PATH, or run `better-compact install claude-code`.")]
        loaded = SettingsSource(claude_code_files()).load()
        findings += [Finding(f"Settings: {path}") for path in loaded.files]
        findings += [Finding(problem, "Correct that setting.") for problem in loaded.problems]
        return findings + _hindrances()

    def session_files(self, project: Path) -> list[Path]:
        return sessions.session_files(project)

    def session_folders(self) -> list[Path]:
        return [sessions.projects_folder()]

    def proxy_client(self, format: str, headers: Mapping[str, str]) -> ProxyClient | None:
        session = headers.get("x-claude-code-session-id")
        return None if session is None else ProxyClient(format, session, threshold=_own_threshold)

    def mcp_session(self, meta: Mapping[str, Any]) -> str | None:
        # A server outlives /clear and /resume, and its environment names the session that it was started in.
        started_in = os.environ.get("CLAUDE_CODE_SESSION_ID")
        return started_in and (sessions.open_by(os.getppid()) or started_in)


def _own_threshold(model: str | None, window: int) -> int:
    usual = _LONG_WINDOW if _HAS_LONG_WINDOW.search(model or "") else sessions.USUAL_WINDOW
    return max(window, usual) - _RESERVE


def _folder() -> Path:
    return config_folder() / "skills" / NAME


def _is_ours(folder: Path) -> bool:
    try:
        return read_file(folder / _MANIFEST).get("name") == NAME
    except InvalidInput:
        return (folder / _LAUNCHER).is_file()


def _files() -> dict[str, str]:
    """The shipped plugin, pinned to this interpreter. The host puts `bin` on its shell's PATH."""
    command = own_command()
    shipped = [path for pattern in _SHIPPED for path in sorted(PLUGIN.glob(pattern))]
    servers = read_file(PLUGIN / _SERVERS)
    program = [str(_folder() / _LAUNCHER)] if os.name == "posix" else command
    servers["mcpServers"]["archive"] = {"command": program[0], "args": [*program[1:], "mcp"]}
    return {
        **{path.relative_to(PLUGIN).as_posix(): path.read_text("utf-8") for path in shipped},
        _SERVERS: json.dumps(servers, indent=2) + "\n",
        _LAUNCHER: _LAUNCHING.format(python=shlex.quote(command[0]), command=shlex.join(command)),
    }


def _write(path: Path, text: str) -> bool:
    return edit_file(path, lambda _: text)


def _copy_in(folder: Path) -> Finding:
    try:
        server = read_file(folder / _SERVERS)["mcpServers"]["archive"]
        command = [server["command"], *server["args"][:-1]]
        shipped = {name: text for name, text in _files().items() if name not in (_SERVERS, _LAUNCHER)}
        is_current = all((folder / name).read_text("utf-8") == text for name, text in shipped.items())
    except (OSError, ValueError, LookupError, TypeError, InvalidInput):
        return Finding(f"The plugin in {folder} is damaged.", _REMEDY)
    return _reach(command, _REMEDY) if is_current else Finding(f"The plugin in {folder} is out of date.", _REMEDY)


def _reach(command: list[str], remedy: str) -> Finding:
    """Calls Python as the plugin does."""
    from better_compact.hosts.claude_code.hook import PROTOCOL

    output, fault = _run([*command, "claude", "--hook"], json.dumps({"v": PROTOCOL, "method": "hello"}))
    if fault or '"protocol"' not in output:
        return Finding(f"The plugin cannot reach Python through {command[0]}: {fault or output}", remedy)
    return Finding(f"The plugin reaches Python through {command[0]}.")


def _validation(folder: Path) -> list[Finding]:
    program = shutil.which(ClaudeCode.program)
    if not program:
        return []
    _, fault = _run([program, "plugin", "validate", str(folder)])
    if fault:
        return [Finding(f"Claude Code refuses the plugin in {folder}: {fault}", f"Upgrade Claude Code. {_REMEDY}")]
    return [Finding(f"Claude Code accepts the plugin in {folder}.")]


def _run(command: list[str], stdin: str = "") -> tuple[str, str]:
    """The output, and the last words of a run that failed."""
    output, last_words, failed = ask(command, stdin)
    return output, (last_words or output.rpartition("\n")[2] or "it failed") if failed else ""


def _hindrances() -> list[Finding]:
    findings = []
    is_disabled, file = _host_setting("disableAllHooks")
    if is_disabled:
        remedy = "Remove it, or start Claude Code with `better-compact claude --run` to compact on exit."
        findings.append(Finding(f"disableAllHooks in {file} turns live compaction off.", remedy))
    value, file = _host_setting("env", "DISABLE_COMPACT")
    if str(value if file else os.environ.get("DISABLE_COMPACT")).lower() in _TRUE:
        remedy = "Unset it, or compact closed sessions with `better-compact claude`."
        findings.append(Finding(f"DISABLE_COMPACT in {file or 'the environment'} turns live compaction off.", remedy))
    if _is_ours(_folder()) and _switch(_FROM_INSTALL) is False:
        findings.append(Finding("The plugin is disabled.", f"Run `claude plugin enable {_FROM_INSTALL}`."))
    if _is_ours(_folder()) and _switch(_FROM_MARKETPLACE):
        remedy = f"Run `claude plugin uninstall {_FROM_MARKETPLACE}`."
        findings.append(Finding("The marketplace's copy is installed too, and is loaded in this one's place.", remedy))
    return findings


def _switch(plugin: str) -> object:
    return _host_setting("enabledPlugins", plugin)[0]


def _host_setting(*keys: str) -> tuple[object, Path | None]:
    """Its value in this folder, and the file that decides it. The host too passes over a file that cannot be read."""
    project = Path.cwd() / ".claude"
    for file in (project / "settings.local.json", project / "settings.json", config_folder() / "settings.json"):
        with suppress(InvalidInput, LookupError, TypeError):
            value: Any = read_file(file)
            for key in keys:
                value = value[key]
            return value, file
    return None, None


HOST = ClaudeCode()


# The status line is added apart from the plugin, since it is a setting of the person's own.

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
