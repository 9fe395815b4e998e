"""What a host's files say of the requests that were paid for. Each host reads its own, in its `usage` module.

The status line imports this on every redraw, so it imports next to nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from better_compact.core.prices import LONG_TTL, SHORT_TTL, Weights

if TYPE_CHECKING:
    from pathlib import Path

    from better_compact.analysis.fixed_part import Told
    from better_compact.files.reading import SessionFile


class Reply(NamedTuple):
    """One request and its answer, in the provider's tokens."""

    id: str
    """The same in every copy, such as a fork's."""
    at: float
    model: str
    fresh: int
    """Input that was neither read from the cache nor written to it."""
    read: int
    written: int
    output: int
    written_long: int = 0
    """The part of `written` that went to a one-hour cache."""
    thread: str = ""
    """The subagent that asked. Empty for the main conversation."""
    is_summary: bool = False
    cost: float = 0.0
    """US dollars, where the host worked that out."""
    speed: str = ""
    """The service tier, such as "fast" or "priority"."""
    other_rounds: tuple[Reply, ...] = ()
    """A reply can take several rounds, such as an advisor's. The fields above are of the one that left the context."""

    @property
    def rounds(self) -> tuple[Reply, ...]:
        """All that was paid for."""
        return (*self.other_rounds, self)

    @property
    def tokens(self) -> int:
        return self.fresh + self.read + self.written

    @property
    def ttl(self) -> int | None:
        """Where its writes tell."""
        return (LONG_TTL if self.written_long else SHORT_TTL) if self.written else None


class Summary(NamedTuple):
    """A compaction by the host itself."""

    at: float
    tokens: int = 0
    """The size of the summary, where the file holds no usage for the request that wrote it."""
    was_asked: bool = False
    replaces_all: bool = False
    """Whether the host goes on from the summary alone, and keeps no messages beside it."""


class MeterReading(NamedTuple):
    """What a subscription's meter showed for one of its periods."""

    at: float
    minutes: int
    """The length of the period."""
    resets_at: int
    percent: float


class Usage(NamedTuple):
    replies: Sequence[Reply] = ()
    """In the order they were made, on every branch."""
    summaries: Sequence[Summary] = ()
    """Of the main conversation."""
    title: str = ""
    reply_of: Callable[[dict[str, Any]], Reply | None] = lambda message: None
    """The reply that one of the file's `recorded()` messages belongs to."""
    inherited: frozenset[str] = frozenset()
    """Ids of the replies that another file holds, and this one only points to."""
    meter: Sequence[MeterReading] = ()
    """In the order they were taken, where the host records them."""
    plan: str = ""
    """The kind of subscription, where the host records it."""


class Listed(NamedTuple):
    """A file that holds usage."""

    path: Path
    id: str
    written: float
    parent: str = ""
    """For a subagent, the id of the session that started it."""
    is_fork: bool = False


class UsageReader(ABC):
    replays_plans: ClassVar[bool] = True
    """Whether a plan that is stored under a session's own id is applied to its requests."""
    live_command: ClassVar[str] = ""
    """Our command that runs the host with live cuts, where `install` alone does not bring them."""

    @abstractmethod
    def folders(self) -> Iterable[Path]:
        """Together they hold the sessions of every project."""

    def folder_of(self, path: Path) -> Path | None:
        """The one that would hold this session's subagents."""
        return path.parent

    @abstractmethod
    def scan(self, folder: Path) -> Iterable[Listed]:
        """It reads no more than the opening of a file. Of several with one id, the last carries the session on."""

    def open(self, path: Path) -> SessionFile:
        from better_compact.files.reading import read_session

        return read_session(path)

    def replayed(self, file: SessionFile) -> list[dict[str, Any]]:
        """The messages that a replay takes through the presets."""
        return file.recorded()

    @abstractmethod
    def usage(self, file: SessionFile) -> Usage: ...

    def fixed_part(self, file: SessionFile, home: Path) -> Told | None:
        """Its sources, as far as the file tells them. `home` is our own folder."""
        return None

    def uses_beside(self, path: Path, home: Path) -> dict[str, float]:
        """When other sessions than this one last used each of those sources."""
        return {}

    def weights(self, usage: Usage) -> Weights | None:
        """Those of the subscription that paid for the session, if the host shows that one did."""
        return None


def count(fields: object, *keys: str) -> int:
    """The number under these nested keys. 0 for anything that is no count."""
    for key in keys:
        fields = fields.get(key) if type(fields) is dict else None
    return int(fields) if isinstance(fields, int | float) and 0 < fields < 1e15 else 0


def amount(value: object) -> float:
    """Dollars, or a percentage. 0 for anything else."""
    return float(value) if isinstance(value, int | float) and 0 < value < 1e6 else 0.0


def text(value: object) -> str:
    return value if isinstance(value, str) else ""
