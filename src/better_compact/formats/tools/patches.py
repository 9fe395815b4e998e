"""The edits in a patch, in the form of OpenAI's `apply_patch`."""

import re
from collections.abc import Iterator

from better_compact.core.actions import FileEdit
from better_compact.core.paths import normal
from better_compact.core.patterns import regex

_PATCHED_FILE = regex(r"^\*\*\* (Update|Add|Delete) File: (.+)$", re.MULTILINE)
_MOVED = regex(r"^\*\*\* Move to: (.+)$", re.MULTILINE)
_AT_THE_END = "*** End of File"


def edits_in_patch(patch: str) -> Iterator[FileEdit]:
    _, *pieces = _PATCHED_FILE.split(patch.replace("\r\n", "\n").partition("\n*** End Patch")[0])
    for kind, named, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        path, lines = normal(named.strip()), body.strip("\n").split("\n")
        if kind == "Add":
            yield FileEdit(path, None, "".join(f"{line[1:]}\n" for line in lines if line.startswith("+")))
        elif kind == "Delete":
            yield FileEdit(path, None, "")
        elif moved := _MOVED.search(body):
            yield from (FileEdit(path, None, ""), FileEdit(normal(moved[1].strip())))
        else:
            yield from list(_hunks(path, lines)) or [FileEdit(path)]


def _hunks(path: str, lines: list[str]) -> Iterator[FileEdit]:
    below, old, new = list[str](), list[str](), list[str]()
    for line in [*lines, "@@"]:
        if not line.startswith(("@@", "*** ")):
            old += [] if line.startswith("+") else [line[1:]]
            new += [] if line.startswith("-") else [line[1:]]
            continue
        if not any(old) or new == [""]:
            # Hosts differ in where they put lines that have no context.
            yield from [FileEdit(path, None, "\n".join(new), is_certain=False)] if old or new else []
        else:
            yield FileEdit(path, "\n".join(old), "\n".join(new), below=None if line == _AT_THE_END else tuple(below))
        if old or new:
            below, old, new = [], [], []
        if line.startswith("@@") and line[2:].strip():
            below.append(line[2:].strip())
