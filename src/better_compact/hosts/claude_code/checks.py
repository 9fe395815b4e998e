"""What `install` and `doctor` can tell of whether the plugin will work here."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.hosts import Finding
from better_compact.hosts.claude_code import plugin_copy
from better_compact.hosts.claude_code.plugin_copy import NAME
from better_compact.hosts.claude_code.sessions import config_folder
from better_compact.hosts.programs import ask
from better_compact.settings.jsonc import read_file

FROM_MARKETPLACE, _FROM_INSTALL = f"{NAME}@{NAME}", f"{NAME}@skills-dir"
GUARDED = (
    "Your organization's guard keeps personal plugins out of compaction, so Better Compact starts no cut here, and "
    "Claude Code compacts in its own way."
)
ASK_AN_ADMINISTRATOR = (
    f"An administrator can allow it in managed settings, by listing {FROM_MARKETPLACE} in enabledPlugins and its "
    "repository in extraKnownMarketplaces."
)
_REMEDY = "Run `better-compact install claude-code`."
_TRUE = ("1", "true", "yes", "on")
_PROBE = Path(__file__).with_name("probe")
_PROBE_SECONDS = 30


def installed_copy() -> Finding:
    command, folder = plugin_copy.pinned_command(), plugin_copy.folder()
    if command is None:
        return Finding(f"The plugin in {folder} is damaged.", _REMEDY)
    if not plugin_copy.is_current():
        return Finding(f"The plugin in {folder} is out of date.", _REMEDY)
    return reach(command, _REMEDY)


def reach(command: list[str], remedy: str) -> Finding:
    """Calls Python as the plugin does."""
    output, fault = _run([*command, "claude", "--hook"], json.dumps({"method": "hello"}))
    if fault or '"protocol"' not in output:
        return Finding(f"The plugin cannot reach Python through {command[0]}: {fault or output}", remedy)
    return Finding(f"The plugin reaches Python through {command[0]}.")


def validation(program: str) -> Finding:
    """The host refuses a whole module, in silence, if it does not know one of its events."""
    folder = plugin_copy.folder()
    _, fault = _run([program, "plugin", "validate", str(folder)])
    if fault:
        return Finding(f"Claude Code refuses the plugin in {folder}: {fault}", f"Upgrade Claude Code. {_REMEDY}")
    return Finding(f"Claude Code accepts the plugin in {folder}.")


def guard(program: str) -> list[Finding]:
    """Starts the host with a plugin that only notes whether its hooks are skipped.

    The session is empty and is not kept, so /compact calls no model. None of the person's hooks or servers start.
    """
    with tempfile.TemporaryDirectory(prefix="better-compact-") as scratch:
        probe, verdict = shutil.copytree(_PROBE, Path(scratch, "probe")), Path(scratch, "verdict")
        command = [program, "-p", "/compact", "--plugin-dir", str(probe), "--setting-sources", ""]
        command += ["--no-session-persistence", "--strict-mcp-config", "--settings", '{"autoMemoryEnabled":false}']
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_COMPACT": ""}
        environment = {**os.environ, **quiet, "BETTER_COMPACT_VERDICT": str(verdict)}
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_PROBE_SECONDS)
        if not verdict.exists():
            text = "Claude Code ran no hook of a personal plugin, so Better Compact will start no cut."
            return [Finding(text, f"Upgrade it, or ask whether your organization blocks them. {ASK_AN_ADMINISTRATOR}")]
        return [Finding(GUARDED, ASK_AN_ADMINISTRATOR)] if verdict.read_text("utf-8") == "guarded" else []


def _run(command: list[str], stdin: str = "") -> tuple[str, str]:
    """The output, and the last words of a run that failed."""
    output, last_words, failed = ask(command, stdin)
    return output, (last_words or output.rpartition("\n")[2] or "it failed") if failed else ""


def hindrances() -> list[Finding]:
    findings = []
    is_disabled, file = _host_setting("disableAllHooks")
    if is_disabled:
        remedy = "Remove it, or start Claude Code with `better-compact claude --run` to compact on exit."
        findings.append(Finding(f"disableAllHooks in {file} turns live compaction off.", remedy))
    value, file = _host_setting("env", "DISABLE_COMPACT")
    if str(value if file else os.environ.get("DISABLE_COMPACT")).lower() in _TRUE:
        remedy = "Unset it, or compact closed sessions with `better-compact claude`."
        findings.append(Finding(f"DISABLE_COMPACT in {file or 'the environment'} turns live compaction off.", remedy))
    if plugin_copy.exists() and switch(_FROM_INSTALL) is False:
        findings.append(Finding("The plugin is disabled.", f"Run `claude plugin enable {_FROM_INSTALL}`."))
    if plugin_copy.exists() and switch(FROM_MARKETPLACE):
        remedy = f"Run `claude plugin uninstall {FROM_MARKETPLACE}`."
        findings.append(Finding("The marketplace's copy is installed too, and is loaded in this one's place.", remedy))
    return findings


def switch(plugin: str) -> object:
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
