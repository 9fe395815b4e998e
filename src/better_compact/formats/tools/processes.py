"""How hosts say that a call left a process running, and how later calls ask after it."""

import re
from collections.abc import Mapping
from typing import Any

from better_compact.core.actions import Process
from better_compact.core.patterns import regex
from better_compact.formats.tools.output import without_command

_OPENING = 600
_LEFT_RUNNING = regex(
    r"\A(?:Chunk ID.*\n)?(?:Wall time.*\n)?Process running with session ID (\d+)"
    r"|\AScript running with cell ID (\w+)"
    r'|\AScript completed\n.*\nOutput:\n+\{\s*"chunk_id":[^{}]{0,100}?"session_id": ?(\d+)'
    r'|\A\{"output": "Background process started", "session_id": "([\w-]+)"'
    r"|\ACommand [^\n]{0,200}?background[^\n]{0,40}?\bID: ([\w-]+)"
    r"|\AAsync agent launched.*\nagentId: ([\w-]+)"
    r"|\AMonitor started \(task ([\w-]+)"
)
_SENT_TO_THE_BACKGROUND = regex(r"\b(?:[Jj]ob|ID|[Ii]d|[Ss]hell|[Ss]ession|[Tt]ask)\b[:= \"]{1,4}((?=\S*\d)[\w-]+)")
"""For a call that asked for the background, in any host."""
_BACKGROUND_KEYS = ("run_in_background", "background", "async", "is_background")
_HAS_ENDED = regex(
    r"^(?:Process exited|Script (?:completed|failed|terminated))|<status>(?:completed|failed|killed)<"
    r'|"status": ?"(?:exited|killed|already_exited)"|Successfully (?:stopped|killed)',
    re.MULTILINE,
)
_PROCESS_TOOLS = {"writestdin", "wait", "process", "bashoutput", "taskoutput", "killshell", "killbash", "taskstop"}
_PROCESS_KEYS = ("session_id", "cell_id", "bash_id", "shell_id", "task_id")


def process_of(tool: str, arguments: Mapping[str, Any], result: str) -> Process | None:
    """The process that the call left running, or that it asks after. `tool` is the name in its plain spelling."""
    opening = without_command(result)[:_OPENING]
    running = _LEFT_RUNNING.match(opening)
    if tool in _PROCESS_TOOLS and (key := next((key for key in _PROCESS_KEYS if key in arguments), None)):
        return Process(str(arguments[key]), is_running=bool(running) or not _HAS_ENDED.search(opening), is_polled=True)
    if not running and any(arguments.get(key) is True for key in _BACKGROUND_KEYS):
        running = _SENT_TO_THE_BACKGROUND.search(opening)
    return Process(running[running.lastindex or 0], is_running=True, is_polled=False) if running else None


def only_polls(tool: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a call that asks after a process neither writes to it nor stops it."""
    if tool == "process":
        return arguments.get("action") in ("poll", "log", "wait")
    return tool in ("wait", "bashoutput", "taskoutput", "writestdin") and not (
        arguments.get("chars") or arguments.get("terminate")
    )
