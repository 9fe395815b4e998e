"""Runs one command again and again, with a mishap at each of its steps on the disk in turn.

    python interrupter.py MISHAP FOLDER ARGUMENT...

FOLDER/work holds `home` and `session.jsonl`. Each run starts from a copy of it, and leaves FOLDER/<step>-<status>.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from better_compact.cli import main

STEPS = {
    "open",
    "write",
    "writelines",
    "flush",
    "fsync",
    "chmod",
    "replace",
    "rename",
    "unlink",
    "mkdir",
    "executemany",
}
LATE_LINE = b'{"type":"mode","mode":"late"}\n'


def kill(session):
    os.kill(os.getpid(), signal.SIGKILL)


def fill(session):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def append(session):
    with session.open("ab") as file:
        file.write(LATE_LINE)


def run(arguments, mishap, step, session):
    """In a child process. Status 99 if the command ended before that step, and 98 for a traceback."""
    steps = itertools.count(1)

    def watch(frame, event, function):
        on_disk = event == "c_call" and function.__name__ in STEPS and "click" not in frame.f_code.co_filename
        if on_disk and next(steps) == step:
            mishap(session)

    status = 98
    try:
        sys.setprofile(watch)
        main(arguments)
    except SystemExit as end:
        status = end.code if next(steps) > step else 99
    finally:
        os._exit(status)


if __name__ == "__main__":
    mishap, folder, *arguments = sys.argv[1:]
    work, start = Path(folder, "work"), Path(folder, "start")
    os.environ["BETTER_COMPACT_HOME"] = str(work / "home")
    shutil.copytree(work, start)
    # Once unharmed, so that no child has anything left to import.
    main(arguments, standalone_mode=False)
    shutil.rmtree(work)
    for step in itertools.count(1):
        shutil.copytree(start, work)
        if not (child := os.fork()):
            run(arguments, globals()[mishap], step, work / "session.jsonl")
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 99:
            break
        work.rename(Path(folder, f"{step}-{status}"))
    shutil.rmtree(work)
