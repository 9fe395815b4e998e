"""Hands the terminal to a host."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from better_compact.errors import InvalidInput


def reopen(command: list[str], project: str | None, home_variable: str) -> None:
    """Run `command` in the session's folder. `home_variable` names the host's home, which may be a relative path."""
    found = shutil.which(command[0])
    if not found:
        raise InvalidInput(f"`{command[0]}` is not on the PATH. To carry on: {shlex.join(command)}")
    program = str(Path(found).absolute())
    if home := os.environ.get(home_variable):
        os.environ[home_variable] = str(Path(home).expanduser().absolute())
    if project and os.path.isdir(project):  # noqa: PTH112
        os.chdir(project)
    sys.stdout.flush()
    if os.name == "posix":
        os.execv(program, [program, *command[1:]])
    sys.exit(subprocess.call([program, *command[1:]]))
