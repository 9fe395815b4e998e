"""Claude Code notes each running session in a registry. A kill leaves the note behind, and its pid gets reused."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from better_compact.files.source import entry_of
from better_compact.hosts.claude_code.sessions import config_folder

_START_SLACK_SECONDS = 5
_START_FIELD = 19


def open_in(session: str, configs: Iterable[Path]) -> int | None:
    """The pid of a process that has the session open."""
    return next(pids_of(session, configs), None)


def pids_of(session: str, configs: Iterable[Path]) -> Iterator[int]:
    for path in (path for config in configs for path in config.glob("sessions/*.json")):
        note, written = _note_in(path)
        pid = note.get("pid")
        if note.get("sessionId") == session and type(pid) is int and _still_runs(pid, note.get("procStart"), written):
            yield pid


def open_by(pid: int) -> str | None:
    """The session that this process has open now."""
    note, written = _note_in(_note_path(pid))
    session = note.get("sessionId")
    return session if isinstance(session, str) and _still_runs(pid, note.get("procStart"), written) else None


def is_registered(pid: int) -> bool:
    return _note_path(pid).exists()


def _note_path(pid: int) -> Path:
    return config_folder() / "sessions" / f"{pid}.json"


def _note_in(path: Path) -> tuple[dict[str, Any], float]:
    """With the time at which it was written."""
    try:
        return entry_of(path.read_bytes()), path.stat().st_mtime
    except OSError:
        return {}, 0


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
