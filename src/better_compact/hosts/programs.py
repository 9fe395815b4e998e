"""How hosts start us, and how we ask a program a question."""

import subprocess
import sys
from typing import NamedTuple


class Answer(NamedTuple):
    output: str
    last_words: str
    """The end of what it complained of, or why it did not run."""
    failed: bool


def own_command(*arguments: str, module: str = "better_compact") -> list[str]:
    # Without -E and -P, a file in the person's project could stand in for one of our modules.
    return [sys.executable, "-E", "-P", "-m", module, *arguments]


def ask(command: list[str], question: str = "", seconds: float = 60) -> Answer:
    try:
        done = subprocess.run(
            command, input=question, capture_output=True, encoding="utf-8", errors="replace", timeout=seconds
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Answer("", str(error), failed=True)
    return Answer(done.stdout.strip(), done.stderr.strip().rpartition("\n")[2], failed=done.returncode != 0)
