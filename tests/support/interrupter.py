"""Runs one command again and again, with a mishap at each of its steps on the disk in turn.

    python interrupter.py MISHAP FOLDER ARGUMENT...

FOLDER/work holds `home` and `session.jsonl`. Each run starts from a copy of it, and leaves FOLDER/<step>-<status>.
"""

import errno
import gc
import itertools
import os
import shutil
import signal
import sys
from functools import partial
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


def fill(session):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def append(session):
    with session.open("ab") as file:
        file.write(LATE_LINE)


def run(arguments, before_step):
    """In a child process. Status 98 stands for a traceback."""

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in STEPS and "click" not in frame.f_code.co_filename:
            before_step()

    try:
        sys.setprofile(watch)
        main(arguments)
    except SystemExit as end:
        return end.code
    except BaseException:
        return 98
    finally:
        sys.setprofile(None)


def in_a_child(work):
    if not (child := os.fork()):
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_every_step(arguments, work):
    """A kill leaves just what is on the disk at that moment, so one run gives them all."""
    steps = itertools.count(1)

    def copy():
        # In a process of its own, because closing a copied file would drop this one's locks on it.
        left = work.with_name(f"{next(steps)}-{-signal.SIGKILL}")
        assert in_a_child(lambda: not shutil.copytree(work, left)) == 0

    assert in_a_child(lambda: run(arguments, copy)) == 0


def run_with(mishap, step, arguments, work):
    """Status 99 if the command ended before that step."""
    steps = itertools.count(1)

    def before_step():
        if next(steps) == step:
            sys.setprofile(None)
            mishap(work / "session.jsonl")

    status = run(arguments, before_step)
    return status if next(steps) > step else 99


if __name__ == "__main__":
    mishap, folder, *arguments = sys.argv[1:]
    work, start = Path(folder, "work"), Path(folder, "start")
    os.environ["BETTER_COMPACT_HOME"] = str(work / "home")
    shutil.copytree(work, start)
    # Once unharmed, so that no child has anything left to import.
    main(arguments, standalone_mode=False)
    gc.freeze()
    shutil.rmtree(work)
    for step in itertools.count(1):
        shutil.copytree(start, work)
        if mishap == "kill":
            kill_at_every_step(arguments, work)
            break
        if (status := in_a_child(partial(run_with, globals()[mishap], step, arguments, work))) == 99:
            break
        work.rename(Path(folder, f"{step}-{status}"))
    shutil.rmtree(work)
