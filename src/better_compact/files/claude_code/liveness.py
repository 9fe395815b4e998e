"""Claude Code notes each running session in a registry. A kill leaves the note behind, and its pid gets reused."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from better_compact.files.source import entry_of

_START_SLACK_SECONDS = 5
_START_FIELD = 19


def config_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()


def open_in(session: str, configs: Iterable[Path]) -> int | None:
    """The pid of a process that has the session open."""
    for path in (path for config in configs for path in config.glob("sessions/*.json")):
        try:
            note, written = entry_of(path.read_bytes()), path.stat().st_mtime
        except OSError:
            continue
        pid = note.get("pid")
        if note.get("sessionId") == session and type(pid) is int and _still_runs(pid, note.get("procStart"), written):
            return pid
    return None


def _still_runs(pid: int, start: Any, written: float) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if psutil.LINUX and str(start).isdigit():
            # Clock ticks since boot, which no change of the clock disturbs.
            return (
                Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_START_FIELD] == str(start).encode()
            )
        return process.create_time() <= written + _START_SLACK_SECONDS
    except (psutil.NoSuchProcess, FileNotFoundError, ValueError, OverflowError):
        return False
    except (psutil.AccessDenied, PermissionError):
        return True
