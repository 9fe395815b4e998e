"""Registers the MCP recall server with Codex."""

import json
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.files.codex.places import codex_home, rollout_folders
from better_compact.hosts.base import Finding, Host
from better_compact.hosts.codex import config
from better_compact.hosts.codex.sessions import session_files
from better_compact.hosts.programs import ask, own_command
from better_compact.settings.documents import edit_file

_HOME_VARIABLE = "BETTER_COMPACT_HOME"
_REMEDY = "Run `better-compact install codex`."
_GREETING = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "doctor", "version": "1"}},
}


class Codex(Host):
    name = "codex"
    title = "Codex"
    program = "codex"
    tested_version = "0.177.3"

    def install(self) -> list[str]:
        if not edit_file(self._config, _registered):
            return [f"Already installed in {self._config}."]
        return [
            f"Added the recall server to {self._config}. Restart Codex.",
            "`better-compact codex` compacts a closed session, and `better-compact proxy` a live one.",
        ]

    def uninstall(self) -> list[str]:
        if not edit_file(self._config, config.without_entry):
            return ["Better Compact is not installed in Codex."]
        return [f"Removed the recall server from {self._config}. Your archives stay."]

    def is_installed(self) -> bool:
        return self._entry() is not None

    def check(self) -> list[Finding]:
        """Codex has no settings file of ours: only the global one applies."""
        return [_server_finding(self._entry() or {}, self._config)]

    def session_files(self, project: Path) -> list[Path]:
        return [path for path in session_files(project) if path.suffix == ".jsonl"]

    def session_folders(self) -> list[Path]:
        return rollout_folders(codex_home())

    @property
    def _config(self) -> Path:
        return codex_home() / "config.toml"

    def _entry(self) -> dict[str, Any] | None:
        try:
            return config.entry_in(self._config.read_text("utf-8")) if self._config.is_file() else None
        except ValueError as error:
            raise InvalidInput(f"{self._config}: {error}.") from None


def _registered(text: str) -> str:
    forwarded = (config.entry_in(text) or {}).get("env_vars")
    forwarded = forwarded if isinstance(forwarded, list) else []
    program, *arguments = own_command("mcp")
    fields = {
        "command": program,
        "args": arguments,
        # Codex starts its servers with a bare environment.
        "env_vars": forwarded if _HOME_VARIABLE in forwarded else [*forwarded, _HOME_VARIABLE],
    }
    return config.with_entry(text, fields)


def _server_finding(entry: dict[str, Any], path: Path) -> Finding:
    if entry.get("enabled") is False:
        return Finding(f"The recall server is turned off in {path}.", "Remove `enabled = false` from its entry.")
    if not _answers(entry):
        return Finding(f"The recall server in {path} does not answer.", _REMEDY)
    return Finding(f"The recall server in {path} reaches Python at {entry['command']}.")


def _answers(entry: dict[str, Any]) -> bool:
    try:
        answer = ask([entry["command"], *entry.get("args", [])], f"{json.dumps(_GREETING)}\n")
        return bool(json.loads(answer.output)["result"]["serverInfo"]["name"] == config.NAME)
    except (KeyError, TypeError, ValueError):
        return False


HOST = Codex()
