"""Compaction on exit, for a Claude Code that runs no in-process hooks.

A wrapper (`claude --run`) has a temporary folder, named in its child's environment, in which the command leaves the
session's id. Without a wrapper, a detached process waits for the session to close.
"""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.claude_code.liveness import config_folder, open_in
from better_compact.files.reading import read_session
from better_compact.formats.claude_code import FORMAT
from better_compact.hosts.programs import own_command
from better_compact.store.disk import make_private_folder, store_errors
from better_compact.store.sessions import key_of

VARIABLE = "BETTER_COMPACT_WRAPPER"
"""The wrapper's pid, a colon, and its folder."""
_POLL_SECONDS = 0.25
_COMMAND = re.compile(
    r"<command-name>/better-compact:compact</command-name>(?:\s*<command-args>(.*)</command-args>)?", re.S
)


class Queue:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = {**os.environ, VARIABLE: f"{os.getpid()}:{folder}"}

    def take(self) -> list[str]:
        """The sessions that were queued, the latest last."""
        notes = sorted(self._folder.iterdir(), key=os.path.getmtime)
        for note in notes:
            note.unlink()
        return [note.name for note in notes]


@contextmanager
def wrapper_queue() -> Iterator[Queue]:
    with tempfile.TemporaryDirectory(prefix="better-compact-") as folder:
        yield Queue(Path(folder))


def enqueue(session: str) -> str:
    """Returns a line for the person."""
    host = open_in(session, [config_folder()]) if re.fullmatch(r"[\w-]{1,100}", session) else None
    if host is None:
        raise InvalidInput(
            f"Session {session} is not open, so nothing was queued. Run: better-compact claude {session}"
        )
    if folder := _wrapper_of(host):
        (folder / session).touch()
        return "Queued. Type /exit: the session is then compacted and reopened."
    subprocess.Popen(
        own_command("claude", "--when-closed", session),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return (
        f"Queued. Type /exit, give it a few seconds, then run: claude --resume {session}. "
        "`better-compact claude --run` starts a Claude Code that is reopened for you."
    )


@contextmanager
def once_closed(home: Path, session: str) -> Iterator[bool]:
    """Waits for the session to close. Gives False at once where another process is waiting for it already."""
    from filelock import FileLock, Timeout

    with store_errors(home):
        make_private_folder(home / "waiting")
    lock = FileLock(home / "waiting" / f"{key_of(session)}.lock", timeout=0, mode=0o600)
    try:
        held = lock.acquire()
    except Timeout:
        yield False
        return
    with held:
        while open_in(session, [config_folder()]):
            time.sleep(_POLL_SECONDS)
        yield True


def instructions_in(path: Path) -> str:
    """What was typed after the command. It comes from the file, so that it never passes through a shell."""
    texts = (part.text for entry in reversed(read_session(path).messages) for part in FORMAT.parts(entry))
    found = next(filter(None, map(_COMMAND.search, texts)), None)
    return (found and found[1]) or ""


def _wrapper_of(host: int) -> Path | None:
    """A Claude Code that was started from within another inherits the variable, and is not the wrapper's."""
    import psutil

    pid, _, folder = os.environ.get(VARIABLE, "").partition(":")
    for parent in psutil.Process(host).parents() if folder and Path(folder).is_dir() else ():
        if str(parent.pid) == pid:
            return Path(folder)
        if (config_folder() / "sessions" / f"{parent.pid}.json").exists():
            break
    return None
