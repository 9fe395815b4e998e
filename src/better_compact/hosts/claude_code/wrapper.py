"""Where hooks are off, a compaction is queued for the session's exit. `claude --run` then reopens the session."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.reading import read_session
from better_compact.files.rewriting import Compaction
from better_compact.hosts.claude_code.arguments import flags_in, lasting
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.running import is_registered, open_in
from better_compact.hosts.claude_code.sessions import config_folder, resume_arguments
from better_compact.hosts.programs import own_command
from better_compact.store import key_of
from better_compact.store.disk import LockHeld, locked

VARIABLE = "BETTER_COMPACT_WRAPPER"
"""The wrapper's pid, a colon, and its folder."""
_POLL_SECONDS = 0.25
_COMMAND = re.compile(
    r"<command-name>/better-compact:compact</command-name>(?:\s*<command-args>(.*)</command-args>)?", re.S
)
_SIGNALLED = 128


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
    with ExitStack() as held:
        try:
            held.enter_context(locked(home / "waiting" / f"{key_of(session)}.lock", wait=0))
        except LockHeld:
            yield False
            return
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
        if is_registered(parent.pid):
            break
    return None


def run_wrapped(arguments: Sequence[str], compact: Callable[[str], Compaction | None]) -> int:
    """Returns Claude Code's last exit status. `compact` gives None for a failure, and that session reopens as it is."""
    found = shutil.which("claude")
    if not found:
        raise InvalidInput("`claude` is not on the PATH. Install Claude Code, or add its folder to PATH.")
    program, kept, folder = str(Path(found).absolute()), lasting(arguments), None
    flags = flags_in(kept)
    with wrapper_queue() as queue:
        while True:
            status = _run_in_front([program, *arguments], queue.environment, folder)
            queued = {session: compact(session) for session in queue.take()}
            # A run that was stopped, or had only one prompt to answer, is not to be carried on.
            if not queued or status or flags & {"-p", "--print"}:
                return status
            session, done = queued.popitem()
            model = done.file.model if done and "--model" not in flags else None
            arguments = [*resume_arguments(session, model, done.report.tokens_after if done else 0), *kept]
            project = done and done.file.project
            folder = project if project and Path(project).is_dir() else folder


def _run_in_front(command: list[str], environment: Mapping[str, str], folder: str | None) -> int:
    with subprocess.Popen(command, env=environment, cwd=folder) as child:
        # Ctrl-C reaches the child by itself, and is meant for it.
        before = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
        for number in (signal.SIGTERM, *([signal.SIGHUP] if os.name == "posix" else [])):
            before[number] = signal.signal(number, lambda received, _: child.send_signal(received))
        try:
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return _SIGNALLED - status if status < 0 else status
