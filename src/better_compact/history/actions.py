"""What a tool call did, in terms that hold for every host."""

import sys
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

WHOLE_FILE = range(1, sys.maxsize)


class Verb(StrEnum):
    READ = "read"
    EDIT = "edit"
    SEARCH = "search"
    RUN = "run"
    TEST = "test"
    TODO = "todo"
    PLAN = "plan"
    SKILL = "skill"
    OTHER = "other"


class Read(NamedTuple):
    path: str
    lines: range | None
    """Lines the tool returned, which may be fewer than were asked for. None where that is not known."""

    def covers(self, older: Self) -> bool:
        if self.path != older.path or self.lines is None:
            return False
        wanted = older.lines or WHOLE_FILE
        return self.lines.start <= wanted.start and wanted.stop <= self.lines.stop


@dataclass(frozen=True, slots=True)
class Action:
    verb: Verb = Verb.OTHER
    subject: str = ""
    """The path, command or pattern. For a todo, the task that it concerns, or nothing for the whole list."""
    reads: tuple[Read, ...] = ()
    changes: tuple[str, ...] = ()
    """Paths of the files written."""
    spent: tuple[str, ...] = ()
    """Arguments that say nothing once the call has succeeded, such as the text that an edit replaced."""
    closes: bool = False
    """Whether it ends the task that `subject` names."""
    quotes_person: bool = False
    """Whether its result holds the person's words: an answer to a question, or why they refused the call."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The files changed, then the files read."""
        return (*self.changes, *(read.path for read in self.reads))
