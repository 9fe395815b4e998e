"""Finds Codex's sessions, and waits for one that was just closed."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from better_compact.errors import InvalidInput, SessionInUse
from better_compact.files.codex.lock import writer_lock
from better_compact.files.codex.places import codex_home, id_of, rollout_folders, rollouts_of, rollouts_under
from better_compact.files.source import entry_of
from better_compact.store.zstandard import zstd

_LONGEST_FIRST_LINE = 10_000_000
_SERVER_SOCKET = "app-server-control/app-server-control.sock"
_RELEASE_SECONDS = 90


def session_files(project: Path) -> Iterator[Path]:
    """Newest first, without subagents' sessions. Compressed ones are among them."""
    here, seen = os.path.realpath(project), set()
    for path in sorted(rollouts_under(rollout_folders(codex_home())[0]), key=os.path.getmtime, reverse=True):
        if id_of(path) not in seen and _folder_of(path) == here:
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
        return None if is_subagent else os.path.realpath(str(meta["cwd"]))
    except (OSError, EOFError, zstd.ZstdError, KeyError, AttributeError, ValueError, RecursionError):
        return None
