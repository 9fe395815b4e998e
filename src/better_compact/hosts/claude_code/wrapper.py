"""`claude --run`: runs Claude Code, and compacts and reopens a session that was queued in it."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.compaction import Compaction
from better_compact.hosts.claude_code.arguments import flags_in, lasting
from better_compact.hosts.claude_code.exit_queue import wrapper_queue
from better_compact.hosts.claude_code.sessions import resume_arguments

_SIGNALLED = 128


def run(arguments: Sequence[str], compact: Callable[[str], Compaction | None]) -> int:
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
