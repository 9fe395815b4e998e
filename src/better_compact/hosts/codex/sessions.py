"""Where Codex keeps its sessions, and whether one is open."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from better_compact.errors import InvalidInput, SessionInUse
from better_compact.files.source import entry_of
from better_compact.store.disk import zstd
from better_compact.store.projects import is_same_folder

_FOLDERS = ("sessions", "archived_sessions")
_ID_IN_NAME = re.compile(r"rollout-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-([^_.]+)")
ID = re.compile(r"[0-9A-Za-z-]{1,100}")

_LONGEST_FIRST_LINE = 10_000_000
_SERVER_SOCKET = "app-server-control/app-server-control.sock"
_RELEASE_SECONDS = 90

_REMEDY = "Nothing was changed. Quit Codex and retry."


# Where Codex keeps its rollouts.


def codex_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser().absolute()


def rollout_folders(home: Path) -> list[Path]:
    return [home / name for name in _FOLDERS]


def home_of(rollout: Path) -> Path | None:
    """None for a copy that lies outside any Codex home."""
    if any(rollout.is_relative_to(os.path.realpath(folder)) for folder in rollout_folders(codex_home())):
        return codex_home()
    in_dated_folder = len(rollout.parents) > 4 and rollout.parents[3].name == _FOLDERS[0]
    if in_dated_folder or rollout.parent.name == _FOLDERS[1]:
        return rollout.parents[4 if in_dated_folder else 1]
    return None


def rollouts_under(folder: Path, name: str = "*") -> Iterator[Path]:
    """Plain or compressed. `name` is a pattern for what follows "rollout-"."""
    found = folder.glob(f"**/rollout-{name}.jsonl*")
    return (path for path in found if path.name.endswith((".jsonl", ".jsonl.zst")) and path.is_file())


def id_of(rollout: Path) -> str:
    return found[1] if (found := _ID_IN_NAME.match(rollout.name)) else rollout.name


def rollouts_of(home: Path, opening: str) -> list[Path]:
    """Of the sessions whose id starts so, oldest first. A session that was wound back carries on in a later file."""
    folders = rollout_folders(home) if ID.fullmatch(opening) else []
    found = (path for folder in folders for path in rollouts_under(folder, f"*-{opening}*"))
    # The id that follows an underscore rises with the time. The time in the name is local, and can go back.
    return sorted(
        (path for path in found if id_of(path).startswith(opening)),
        key=lambda path: (path.name.partition(".")[0].partition("_")[2], path.suffix == ".jsonl"),
    )


# Finds Codex's sessions, and waits for one that was just closed.


def session_files(project: Path) -> Iterator[Path]:
    """Newest first, without subagents' sessions. Compressed ones are among them."""
    seen = set()
    for path in sorted(rollouts_under(rollout_folders(codex_home())[0]), key=os.path.getmtime, reverse=True):
        if id_of(path) not in seen and (folder := _folder_of(path)) and is_same_folder(folder, project):
            seen.add(id_of(path))
            yield path


def find_session(session: str | None, project: Path) -> Path:
    """By its id or the start of one, in any project. With no id, the project's newest."""
    path = next(session_files(project), None) if session is None else session_named(session)
    if path is None:
        wanted = f"for {project}" if session is None else repr(session)
        raise InvalidInput(
            f"Codex has no session {wanted} in {codex_home()}. "
            "Run this in the project's folder, give a session's id, or set CODEX_HOME."
        )
    if path.suffix == ".zst":
        raise InvalidInput(f"{path} is compressed. `codex resume {id_of(path)}` unpacks it: quit that, and retry.")
    return path


def session_named(session: str) -> Path | None:
    files = rollouts_of(codex_home(), session)
    if len(ids := sorted(set(map(id_of, files)))) > 1:
        raise InvalidInput(f"The ids {', '.join(ids[:5])} all start with {session!r}. Give more of the one you mean.")
    return files[-1] if files else None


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


def _folder_of(path: Path) -> str | None:
    try:
        with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
            meta = entry_of(file.readline(_LONGEST_FIRST_LINE))["payload"]
        is_subagent = isinstance(meta.get("source"), dict) and "subagent" in meta["source"]
        return None if is_subagent else str(meta["cwd"])
    except (OSError, EOFError, zstd.ZstdError, KeyError, AttributeError, ValueError, RecursionError):
        return None


# Codex's own lock on a session. While we hold it, Codex refuses to resume that session.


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
