"""Codex's own lock on a session. While we hold it, Codex refuses to resume that session."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from better_compact.errors import SessionInUse

_REMEDY = "Nothing was changed. Quit Codex and retry."


@contextmanager
def writer_lock(home: Path, session: str) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    path = home / "thread-writer-locks" / f"{session}.lock"
    path.parent.mkdir(exist_ok=True)
    # Lock files are deleted on release. The second lock keeps anyone from locking one that is about to go.
    with path.with_name(".coordination.lock").open("ab") as coordination:
        fcntl.flock(coordination, fcntl.LOCK_EX)
        with path.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SessionInUse(
                    f"Session {session} is open in Codex. {_REMEDY} "
                    "Its background server lets a session go about a minute after that."
                ) from None
            fcntl.flock(coordination, fcntl.LOCK_UN)
            try:
                yield
            finally:
                fcntl.flock(coordination, fcntl.LOCK_EX)
                path.unlink(missing_ok=True)


def ensure_not_open(rollout: Path) -> None:
    """Older releases take no lock, but they keep the file open."""
    import psutil

    for process in psutil.process_iter(["name"]):
        if process.pid != os.getpid() and (process.info["name"] or "").lower().startswith("codex"):
            with suppress(psutil.Error):
                if any(Path(opened.path) == rollout for opened in process.open_files()):
                    raise SessionInUse(f"{rollout} is open in Codex (pid {process.pid}). {_REMEDY}")
