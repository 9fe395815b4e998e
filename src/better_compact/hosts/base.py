"""What the command line needs to know of a host."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple


class Finding(NamedTuple):
    """One thing that `doctor` looked at."""

    text: str
    remedy: str = ""
    """What to do about it. Empty where nothing is wrong."""


class Host(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    program: ClassVar[str]
    """Its command, which answers `--version`."""
    tested_version: ClassVar[str]

    @abstractmethod
    def install(self) -> list[str]:
        """Idempotent, and leaves other settings alone. Returns lines for the person."""

    @abstractmethod
    def uninstall(self) -> list[str]:
        """Idempotent, and leaves archives and other settings alone. Returns lines for the person."""

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether `install` has been run."""

    @abstractmethod
    def check(self) -> list[Finding]:
        """Whether the installed plugin loads and reaches Python, and which settings files apply here."""

    @abstractmethod
    def session_files(self, project: Path) -> list[Path]:
        """The files of this project's sessions, newest first. Empty for a host that keeps none."""

    def last_written(self, session_file: Path) -> float:
        return session_file.stat().st_mtime

    def session_folders(self) -> list[Path]:
        """Where every project's session files lie, at any depth. `gc` looks there for refs that are still in use."""
        return []
