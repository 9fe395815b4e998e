"""What a tool call did, in terms that hold for every host."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

from msgspec import Struct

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
    DELEGATE = "delegate"
    """Its result is a subagent's report."""
    REPLY = "reply"
    """Some agents end a turn with a call that holds their answer."""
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


class FileEdit(NamedTuple):
    """A change to a file. With neither text, it is not known what the file became."""

    path: str
    old: str | None = None
    """None where the whole file was written."""
    new: str | None = None
    everywhere: bool = False
    lines: range | None = None
    """Where it names lines by number, those that the whole lines of `new` replace."""
    below: tuple[str, ...] | None = None
    """For a hunk of a patch, whose texts are whole lines: the lines that it comes after."""
    appends: bool = False
    is_certain: bool = True
    """If not, the file may hold `new` somewhere, or may be as it was."""


class Passage(NamedTuple):
    """Lines of a file that a call returned."""

    path: str
    first: int | None
    """The number of the first. None where that is not known, and then some may not be lines of the file at all."""
    lines: Sequence[str]
    is_whole: bool = False
    is_exact: bool = True
    """If not, a tool may have trimmed or numbered them without saying so."""


class Process(NamedTuple):
    """A command or a subagent that goes on after its call has been answered."""

    id: str
    is_running: bool
    """False only where the result says that it has ended."""
    is_polled: bool
    """Whether the call asks after it. If not, the call started it."""


class Action(Struct, frozen=True):
    verb: Verb = Verb.OTHER
    subject: str = ""
    """The path, command or pattern. For a todo, the task that it concerns, or nothing for the whole list."""
    reads: tuple[Read, ...] = ()
    changes: tuple[str, ...] = ()
    """Paths of the files written."""
    edits: tuple[FileEdit, ...] = ()
    """What was written, where that is known."""
    passages: Callable[[], Iterable[Passage]] = tuple
    """Gives the text of `reads`. It is a function because few calls are ever asked for that."""
    missed: tuple[str, ...] = ()
    """Paths that it failed to read or to edit."""
    may_write: bool = True
    """False only where it is known to change no file beyond `changes`."""
    closes: bool = False
    """Whether it ends the task that `subject` names."""
    failed: bool = False
    """Whether its output says so, whatever the host's flag."""
    quotes_person: bool = False
    """Whether its result is known to be the person's words: an answer to a question, or why they refused the call."""
    injected: tuple[str, ...] = ()
    """Pieces of the result that are, or only read like, a message typed during the turn or a folder's rules."""
    in_shell: bool = False
    """Whether its relative paths start from the folder in which earlier commands left the shell."""
    moves_to: str | None = None
    """Where it leaves that shell, if elsewhere."""
    command: str = ""
    """The script, for a call that runs one."""
    folder: str = ""
    """Where the call asks for that script to be run."""
    scope: Mapping[str, Any] = {}
    """The other arguments that bear on what the call means."""
    purpose: str = ""
    """What the agent said that the script is for."""
    is_act: bool = False
    """Whether it may have changed something outside the files."""
    process: Process | None = None
    printed: str | None = None
    """The result without the host's frame, where it has one."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The files changed, then the files read."""
        return (*self.changes, *(read.path for read in self.reads))
