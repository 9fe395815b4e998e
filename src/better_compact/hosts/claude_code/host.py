"""Installing, checking and removing the plugin, and what other commands ask of Claude Code."""

import os
import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding, Host, LoadTrial, ProxyClient
from better_compact.hosts.claude_code import checks, plugin_copy, running, sessions
from better_compact.hosts.claude_code.checks import FROM_MARKETPLACE
from better_compact.hosts.claude_code.plugin_copy import NAME
from better_compact.hosts.claude_code.project import settings_for
from better_compact.hosts.claude_code.status_line_setting import remove_status_line

_LONG_WINDOW, _RESERVE = 400_000, 33_000
_HAS_LONG_WINDOW = re.compile(r"claude-(?!haiku)[a-z]+-(?:[5-9]|4[-.][7-9](?!\d))")


class ClaudeCode(Host):
    name = "claude-code"
    title = "Claude Code"
    program = "claude"
    tested_version = "2.1.358"

    def install(self) -> list[str]:
        folder = plugin_copy.folder()
        if folder.is_dir() and any(folder.iterdir()) and not plugin_copy.exists():
            raise InvalidInput(f"{folder} holds something else. Nothing was changed. Move it away and retry.")
        done = f"The plugin is already installed in {folder}."
        if plugin_copy.write():
            done = f"Installed the plugin in {folder}. Restart Claude Code to load it."
        return [done, *(f"{finding.text} {finding.remedy}" for finding in self._obstacles() if finding.remedy)]

    def uninstall(self) -> list[str]:
        lines = ["The plugin was not installed by this command."]
        if plugin_copy.exists():
            plugin_copy.remove()
            lines = [f"Removed the plugin from {plugin_copy.folder()}. Archives and settings stay."]
        try:
            lines += filter(None, [remove_status_line()])
        except InvalidInput as error:
            lines.append(f"The status line was left as it is. {error}")
        if checks.switch(FROM_MARKETPLACE) is not None:
            lines.append(f"To remove the marketplace's copy: claude plugin uninstall {FROM_MARKETPLACE}")
        return lines

    def is_installed(self) -> bool:
        return plugin_copy.exists() or bool(checks.switch(FROM_MARKETPLACE))

    def check(self) -> list[Finding]:
        if plugin_copy.exists():
            findings = [checks.installed_copy()]
        else:
            findings = [checks.reach([NAME], f"Put `{NAME}` on PATH, or run `better-compact install claude-code`.")]
        loaded = settings_for(Path.cwd()).load()
        findings += [Finding(f"Settings: {path}") for path in loaded.files]
        findings += [Finding(problem, "Correct that setting.") for problem in loaded.problems]
        return findings + self._obstacles()

    def _obstacles(self) -> list[Finding]:
        findings = []
        if program := shutil.which(self.program):
            findings = [checks.validation(program)] if plugin_copy.exists() else []
            findings += checks.guard(program)
        return findings + checks.hindrances()

    def load_trial(self, version: str, log: Path) -> LoadTrial:
        streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        return LoadTrial(
            ["--print", *streams, "--no-session-persistence", "--strict-mcp-config", "--debug-file", str(log)],
            sign=rf"hooks module {NAME}@\S+ (?:loaded|session\.start settled)",
            refusal='"control_response"',
            question='{"type": "control_request", "request_id": "1", "request": {"subtype": "initialize"}}\n',
        )

    def session_files(self, project: Path) -> list[Path]:
        return sessions.session_files(project)

    def session_folders(self) -> list[Path]:
        return [sessions.projects_folder()]

    def proxy_client(self, format: str, headers: Mapping[str, str]) -> ProxyClient | None:
        session = headers.get("x-claude-code-session-id")
        if session is None:
            return None
        from better_compact.hosts.claude_code.persistence import lease_behind_proxy

        return ProxyClient(format, session, threshold=_own_threshold, lease=partial(lease_behind_proxy, session))

    def mcp_session(self, meta: Mapping[str, Any]) -> str | None:
        # A server outlives /clear and /resume, and its environment names the session that it was started in.
        started_in = os.environ.get("CLAUDE_CODE_SESSION_ID")
        return started_in and (running.open_by(os.getppid()) or started_in)


def _own_threshold(model: str | None, window: int) -> int:
    usual = _LONG_WINDOW if _HAS_LONG_WINDOW.search(model or "") else sessions.USUAL_WINDOW
    return max(window, usual) - _RESERVE


HOST = ClaudeCode()
