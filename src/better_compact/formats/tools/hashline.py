"""Oh My Pi's way with files: a read is headed `[path#TAG]`, and an edit names lines by their numbers in that read."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from better_compact.core.actions import WHOLE_FILE, Action, FileEdit, Passage, Read, Verb
from better_compact.core.paths import normal
from better_compact.core.patterns import regex

_HEADER = regex(r"^\[([^\n]{1,1000})#[0-9A-Fa-f]{4}\][ \r]*$", re.MULTILINE)
_NUMBER = regex(r"^(\d{1,6}):", re.MULTILINE)
_NUMBERED_LINE = regex(r"^(\d{1,6}):(.*)", re.MULTILINE)
_BY_NUMBER = regex(r"(?:PUT|CUT) (\d{1,6})\.=(\d{1,6}):?|PUT ([<>])(\d{1,6}):")
_MENDED = regex(r"^warnings?:", re.MULTILINE | re.IGNORECASE)
"""The host has moved or repaired the edit, so it did not land as written."""


def hashline_read(output: str, *, is_ranged: bool) -> Read | None:
    """None for output of another shape. Oh My Pi leaves out the bodies of functions, unless the file is short."""
    if not (header := _HEADER.match(output)):
        return None
    numbers = [int(number) for number in _NUMBER.findall(output)]
    if not numbers or numbers[-1] - numbers[0] != len(numbers) - 1:
        return Read(normal(header[1]), None)
    is_all = not is_ranged and numbers[0] == 1 and _NUMBER.match(output.rstrip("\n").rpartition("\n")[2])
    return Read(normal(header[1]), WHOLE_FILE if is_all else range(numbers[0], numbers[-1] + 1))


def hashline_action(subject: str, output: str, *, is_ranged: bool) -> Action | None:
    """None for a read whose output has another shape."""
    if (read := hashline_read(output, is_ranged=is_ranged)) is None:
        return None
    return Action(Verb.READ, subject, reads=(read,), passages=partial(_passages, read, output), may_write=False)


def _passages(read: Read, output: str) -> Iterator[Passage]:
    """A read may skip lines. Within a passage, each number is one more than the last."""
    numbered = [(int(number), line) for number, line in _NUMBERED_LINE.findall(output) if int(number)]
    for _, group in groupby(enumerate(numbered), key=lambda each: each[1][0] - each[0]):
        numbers, lines = zip(*(each for _, each in group), strict=True)
        yield Passage(read.path, numbers[0], lines, is_whole=read.lines == WHOLE_FILE)


def hashline_edits(patch: str, output: str) -> Iterator[FileEdit]:
    """Each file's from the bottom up, so that one does not move the lines of the next."""
    _, *sections = _HEADER.split(patch)
    for path, section in zip(sections[::2], sections[1::2], strict=True):
        hunks = None if _MENDED.search(output) or sections[::2].count(path) > 1 else _hunks(section)
        if hunks is None:
            yield FileEdit(normal(path))
        for lines, rows in sorted(hunks or (), key=lambda hunk: (hunk[0].start, hunk[0].stop))[::-1]:
            yield FileEdit(normal(path), new="".join(f"{row}\n" for row in rows), lines=lines)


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
