"""How the ladder is told whether a file still holds what a session saw of it. It is never told what the file holds."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Run(NamedTuple):
    """Lines that stood together when they were seen."""

    lines: Sequence[str]
    start: int | None
    """The index that the first had, if that is known."""


class Comparison(NamedTuple):
    places: Sequence[Sequence[int | None]]
    """For each line of each run, its index in the file now. None for a line that does not stand."""
    length: int | None
    """The `length_of` the file. None if it is gone."""


class Workspace(Protocol):
    @property
    def root(self) -> str:
        """The folder from which relative paths start."""

    def compare(self, path: str, runs: Sequence[Run]) -> Comparison | None:
        """None where the file cannot be checked."""


def length_of(lines: Sequence[str]) -> int:
    """Blank lines at the end do not count, since many tools trim them."""
    return next((count for count in range(len(lines), 0, -1) if lines[count - 1].strip()), 0)
