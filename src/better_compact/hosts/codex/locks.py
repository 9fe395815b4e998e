"""Whether Codex has a session open. While we hold its own lock on one, it refuses to resume that session."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from better_compact.errors import SessionInUse
from better_compact.hosts.codex.sessions import codex_home, id_of

_SERVER_SOCKET = "app-server-control/app-server-control.sock"
_RELEASE_SECONDS = 90

_REMEDY = "Nothing was changed. Quit Codex and retry."


def wait_for_release(rollout: Path, tell: Callable[[str], None]) -> None:
    """Codex's background server holds a session for a minute after its terminal closes. Gives up in silence."""
    home, session, deadline = codex_home(), id_of(rollout), time.monotonic() + _RELEASE_SECONDS
    if os.path.lexists(home / _SERVER_SOCKET) and _is_held(home, session):
        tell("Codex holds this session until about a minute after you quit it. Waiting; Ctrl-C gives up.")
        while time.monotonic() < deadline and _is_held(home, session):
            time.sleep(0.5)


def _is_held(home: Path, session: str) -> bool:
    try:
        with writer_lock(home, session):
            return False
    except SessionInUse:
        return True
    except OSError:
        # Taking the lock in earnest will name the cause.
        return False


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
