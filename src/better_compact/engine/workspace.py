"""Compares what a session has seen of its files with the disk. The ladder gets only line numbers back."""

import os
import stat
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from better_compact.core.paths import under
from better_compact.core.workspace import Comparison, Run, length_of

_LARGEST_FILE = 2_000_000
"""Bytes. A larger file is not opened, and its view stays unconfirmed."""
_NEAREST = 4
"""A common line is looked for at this many places on each side of where it is expected."""
_TELLING = 20
"""Lines with fewer characters than this between them could be in any file."""


class OnDisk(NamedTuple):
    lines: list[str] | None
    """None for a file that is gone."""
    saved_at: float = 0


@dataclass(frozen=True)
class Folder:
    """A folder on this machine that a session works in."""

    path: Path
    is_confined: bool = False
    """Whether files outside it are never opened. A host's agent can read whatever we can, and a service's may not."""

    @property
    def root(self) -> str:
        return self.path.as_posix()

    def compare(self, path: str, runs: Sequence[Run]) -> Comparison | None:
        if (on_disk := self.read(path)) is None:
            return None
        if on_disk.lines is None:
            return Comparison((), None)
        return Comparison(places_in(on_disk.lines, runs), length_of(on_disk.lines))

    def holds(self, name: str) -> bool:
        """Whether there is such a file, of any kind."""
        try:
            file = Path(under(self.root, name)).expanduser().resolve()
            return file.is_file() and (file.is_relative_to(self.path.resolve()) or not self.is_confined)
        except (OSError, ValueError, RuntimeError):
            return False

    def read(self, path: str) -> OnDisk | None:
        """None for a file that may not be opened, or is no text file of a usual size."""
        try:
            return self._read(Path(path).expanduser())
        except (OSError, ValueError, RuntimeError):
            # The name is not one that this system takes, or the file is not ours to read.
            return None

    def _read(self, file: Path) -> OnDisk | None:
        if not file.is_absolute():
            return None
        file = file.resolve()
        is_inside = file.is_relative_to(self.path.resolve())
        if self.is_confined and not is_inside:
            return None
        try:
            found = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            # A path outside the folder may be that of a container or another machine.
            return OnDisk(None) if is_inside and self.path.is_dir() else None
        # To open a pipe or a device can block. Files under /proc can too, and they claim to be empty.
        if not stat.S_ISREG(found.st_mode) or found.st_size > _LARGEST_FILE:
            return None
        text = file.read_bytes().decode("utf-8-sig", "replace") if found.st_size else ""
        if "\0" in text:
            return None
        lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
        return OnDisk(lines, found.st_mtime)


def folder_at(path: str | os.PathLike[str] | None, *, is_confined: bool = False) -> Folder | None:
    """None for a folder that is not there, such as that of a session from another machine."""
    if not path or not os.path.isdir(path):  # noqa: PTH112
        return None
    return Folder(Path(os.path.abspath(path)), is_confined)  # noqa: PTH100


def places_in(lines: list[str], runs: Sequence[Run]) -> list[Sequence[int | None]]:
    """For each line of each run, its index in `lines`."""
    return list(map(_Finder(lines).places_of, runs))


class _Finder:
    """Finds runs of lines in one file. A diff would take quadratic time on a file of lines that repeat."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._places: dict[str, list[int]] = {}

    def places_of(self, run: Run) -> Sequence[int | None]:
        seen, shift = run.lines, run.start
        if shift is not None and self._lines[shift : shift + len(seen)] == list(seen):
            return range(shift, shift + len(seen))
        places: list[int | None] = [None] * len(seen)
        at = 0
        while at < len(seen):
            found, length = self._longest_match(seen, at, shift)
            if not length:
                at += 1
                continue
            shift = found - at
            places[at : at + length] = range(found, found + length)
            # Short lines just before a match belong to it.
            for before in reversed(range(max(-shift, 0), at)):
                if places[before] is not None or seen[before] != self._lines[before + shift]:
                    break
                places[before] = before + shift
            at += length
        return places

    def _longest_match(self, seen: Sequence[str], at: int, shift: int | None) -> tuple[int, int]:
        """Where the lines from `at` on stand, and how many do. Of equal matches, the nearest to `at + shift` wins."""
        if not self._places:
            for index, line in enumerate(self._lines):
                self._places.setdefault(line, []).append(index)
        places = self._places.get(seen[at], [])
        if not places or not seen[at].strip():
            return 0, 0
        expected = at + (shift or 0)
        middle = bisect_left(places, expected)
        near = sorted(places[max(middle - _NEAREST, 0) : middle + _NEAREST], key=lambda place: abs(place - expected))
        found, length = max(((place, self._match(seen, at, place)) for place in near), key=lambda match: match[1])
        is_telling = sum(len(line.strip()) for line in seen[at : at + length]) >= _TELLING
        is_only_one = len(places) == 1 and any(map(str.isalnum, seen[at]))
        is_in_place = shift is not None and found == expected
        return (found, length) if is_telling or is_only_one or is_in_place else (0, 0)

    def _match(self, seen: Sequence[str], at: int, place: int) -> int:
        most = min(len(seen) - at, len(self._lines) - place)
        return next((count for count in range(most) if seen[at + count] != self._lines[place + count]), most)
