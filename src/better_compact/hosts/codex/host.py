"""Registers the MCP recall server with Codex."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, LoadTrial, ProxyClient
from better_compact.hosts.codex.config import NAME, entry_in, with_entry, without_entry
from better_compact.hosts.codex.format import RECALL_HINT
from better_compact.hosts.codex.sessions import ID, codex_home, id_of, rollout_folders, rollouts_of, session_files
from better_compact.hosts.programs import ask, own_command
from better_compact.settings.jsonc import edit_file
from better_compact.store.leases import Lease, Process

_IDLE_SECONDS = 3_600
"""By then the prompt cache has expired, so a session that does go on loses nothing by being planned anew."""
_TURN_METADATA = "x-codex-turn-metadata"
WINDOW, SUMMARIZES_AT = 272_000, 0.9
_HOME_VARIABLE = "BETTER_COMPACT_HOME"
_REMEDY = "Run `better-compact install codex`."
# Runs the command that follows it, or what is on the PATH once that Python has moved.
_WITH_FALLBACK: tuple[str, ...] = (
    "/bin/sh",
    "-c",
    '"$0" -E -P -c "import better_compact" 2>/dev/null && exec "$0" "$@"; exec better-compact mcp',
)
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
            "`better-compact codex` compacts a closed session, and `better-compact codex --run` a live one.",
        ]

    def uninstall(self) -> list[str]:
        if not edit_file(self._config, without_entry):
            return ["Better Compact is not installed in Codex."]
        return [f"Removed the recall server from {self._config}. Your archives stay."]

    def is_installed(self) -> bool:
        return self._entry() is not None

    def check(self) -> list[Finding]:
        """Codex has no settings file of ours: only the global one applies."""
        return [_server_finding(self._entry() or {}, self._config)]

    def load_trial(self, version: str, log: Path) -> LoadTrial:
        calls = [
            {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "doctor", "version": "1"}}},
            {"method": "initialized"},
            {"id": 2, "method": "mcpServerStatus/list", "params": {}},
        ]
        question = "".join(f"{json.dumps(call)}\n" for call in calls)
        # Only our server has a tool with these words, and Codex lists it once it has started that server.
        return LoadTrial(["app-server"], "Search what was archived", refusal=r'"id": ?2,.*\n', question=question)

    def session_files(self, project: Path) -> list[Path]:
        return [path for path in session_files(project) if path.suffix == ".jsonl"]

    def session_named(self, session: str) -> Path | None:
        return next((path for path in reversed(rollouts_of(codex_home(), session)) if id_of(path) == session), None)

    def session_folders(self) -> list[Path]:
        return rollout_folders(codex_home())

    def proxy_client(self, format: str, headers: Mapping[str, str]) -> ProxyClient | None:
        if format != "openai-responses" or _TURN_METADATA not in headers:
            return None
        return ProxyClient(self.name, "", RECALL_HINT, _own_threshold, partial(_lease, headers[_TURN_METADATA]))

    def mcp_session(self, meta: Mapping[str, Any]) -> str | None:
        session = turn.get("thread_id") if isinstance(turn := meta.get(_TURN_METADATA), dict) else None
        return session if isinstance(session, str) else None

    @property
    def _config(self) -> Path:
        return codex_home() / "config.toml"

    def _entry(self) -> dict[str, Any] | None:
        try:
            return entry_in(self._config.read_text("utf-8")) if self._config.is_file() else None
        except ValueError as error:
            raise InvalidInput(f"{self._config}: {error}.") from None


def _own_threshold(model: str | None, window: int) -> int:
    """A window that the proxy was given is Codex's too."""
    return int((window or WINDOW) * SUMMARIZES_AT)


def _lease(metadata: str, conversation: str) -> Lease | None:
    """A request does not say whether Codex saves its session, as under --ephemeral it does not. Its folder does."""
    try:
        turn, home = json.loads(metadata), codex_home()
        is_this_home = turn["installation_id"] == (home / "installation_id").read_text("utf-8").strip()
        if not (is_this_home and ID.fullmatch(turn["thread_id"])):
            return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    rollout = str(home), f"*sessions/**/rollout-*-{turn['thread_id']}*.jsonl*"
    return Lease(conversation, Process.of(os.getpid()), rollout, _IDLE_SECONDS)


def _registered(text: str) -> str:
    forwarded = (entry_in(text) or {}).get("env_vars")
    forwarded = forwarded if isinstance(forwarded, list) else []
    program, *arguments = (*_WITH_FALLBACK, *own_command("mcp")) if os.name == "posix" else own_command("mcp")
    fields = {
        "command": program,
        "args": arguments,
        # Codex starts its servers with a bare environment.
        "env_vars": forwarded if _HOME_VARIABLE in forwarded else [*forwarded, _HOME_VARIABLE],
    }
    return with_entry(text, fields)


def _server_finding(entry: dict[str, Any], path: Path) -> Finding:
    if entry.get("enabled") is False:
        return Finding(f"The recall server is turned off in {path}.", "Remove `enabled = false` from its entry.")
    if not _answers(entry):
        return Finding(f"The recall server in {path} does not answer.", _REMEDY)
    return Finding(f"The recall server in {path} reaches Python.")


def _answers(entry: dict[str, Any]) -> bool:
    try:
        answer = ask([entry["command"], *entry.get("args", [])], f"{json.dumps(_GREETING)}\n")
        return bool(json.loads(answer.output)["result"]["serverInfo"]["name"] == NAME)
    except (KeyError, TypeError, ValueError):
        return False


HOST = Codex()
