"""Oh My Pi's way with files: a read is headed `[path#TAG]`, and an edit names lines by their numbers in that read."""

import re
from collections.abc import Iterator

from better_compact.core.history import WHOLE_FILE, FileEdit, Read

_HEADER = re.compile(r"^\[([^\n]{1,1000})#[0-9A-Fa-f]{4}\][ \r]*$", re.MULTILINE)
_NUMBER = re.compile(r"^(\d{1,6}):", re.MULTILINE)
_BY_NUMBER = re.compile(r"(?:PUT|CUT) (\d{1,6})\.=(\d{1,6}):?|PUT ([<>])(\d{1,6}):")
_MENDED = re.compile(r"^warnings?:", re.MULTILINE | re.IGNORECASE)
"""The host has moved or repaired the edit, so it did not land as written."""


def read_in(output: str, *, is_ranged: bool) -> Read | None:
    """None for output of another shape. Oh My Pi leaves out the bodies of functions, unless the file is short."""
    if not (header := _HEADER.match(output)):
        return None
    numbers = [int(number) for number in _NUMBER.findall(output)]
    if not numbers or numbers[-1] - numbers[0] != len(numbers) - 1:
        return Read(header[1], None)
    is_all = not is_ranged and numbers[0] == 1 and _NUMBER.match(output.rstrip("\n").rpartition("\n")[2])
    return Read(header[1], WHOLE_FILE if is_all else range(numbers[0], numbers[-1] + 1))


def edits_in(patch: str, output: str) -> Iterator[FileEdit]:
    """Each file's from the bottom up, so that one does not move the lines of the next."""
    _, *sections = _HEADER.split(patch)
    for path, section in zip(sections[::2], sections[1::2], strict=True):
        hunks = None if _MENDED.search(output) or sections[::2].count(path) > 1 else _hunks(section)
        if hunks is None:
            yield FileEdit(path)
        for lines, rows in sorted(hunks or (), key=lambda hunk: (hunk[0].start, hunk[0].stop))[::-1]:
            yield FileEdit(path, new="".join(f"{row}\n" for row in rows), lines=lines)


def _hunks(section: str) -> list[tuple[range, list[str]]] | None:
    """None where one needs the host's parser or its registers, or moves the file."""
    hunks: list[tuple[range, list[str]]] = []
    for line in section.replace("\r\n", "\n").split("\n"):
        if line.startswith("+") and hunks:
            hunks[-1][1].append(line[1:])
        elif found := _BY_NUMBER.fullmatch(line.strip()):
            start = max(int(found[1] or found[4]) + (found[3] == ">"), 1)
            hunks.append((range(start, max(int(found[2] or 0) + 1, start)), []))
        elif line.strip() not in ("", "*** End Patch"):
            return None
    return hunks
