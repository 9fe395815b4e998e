"""What a type of session file must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import ClassVar, NamedTuple, Self

from better_compact.engine.calibration import Calibration
from better_compact.engine.models import known_window, usual_cache_ttl
from better_compact.engine.one_shot import Outcome
from better_compact.engine.policy import Policy
from better_compact.files.source import Source
from better_compact.formats.base import Format, Message
from better_compact.formats.conversation import Conversation


class Earlier(NamedTuple):
    """How a file stood before its first compaction, and what has been added to it since its last."""

    original: list[bytes]
    added: list[int]
    """Indexes into the file's present `units`."""
    is_intact: bool
    """Whether the rest is just as we wrote it. If not, `added` also holds the units that were changed."""


class SessionFile(ABC):
    """One state of one file. It never writes, and changes nothing that it has read."""

    appends: ClassVar[bool] = False
    """Whether `compacted` and `restored` only add lines. They are then appended to the file, with no backup."""
    way_back: ClassVar[str] = Policy.way_back
    """How the model recalls a ref in this file's host."""
    format: Format

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path

    @classmethod
    @abstractmethod
    def recognises(cls, source: Source) -> bool:
        """Look at `source.entries` for JSON Lines, unless `source.is_document`, and else at `source.document`."""

    @property
    @abstractmethod
    def messages(self) -> list[Message]:
        """What the host would send on resuming, in order, as `format` reads it. Make it a cached property."""

    def recorded(self) -> list[Message]:
        """All that the live branch ever held, once each and in order, across the host's own compactions."""
        return self.messages

    def time_of(self, message: Message) -> float | None:
        """When one of `messages` or of `recorded()` was written, in seconds since the epoch."""
        return seconds_of(message.get("timestamp"))

    @property
    def session(self) -> str:
        """The host's id for the session. The path, for a file that has none."""
        return str(self.path)

    @property
    def project(self) -> str | None:
        return None

    @property
    def model(self) -> str | None:
        return None

    @property
    def window(self) -> int | None:
        return known_window(self.model)

    @property
    def cache_ttl(self) -> float | None:
        """Seconds that the session's prompt cache lasts, where that is known."""
        return usual_cache_ttl(self.model)

    @property
    def overhead(self) -> int:
        """Estimated tokens of a system prompt and tool definitions that are not among the messages."""
        return 0

    def calibration(self, conversation: Conversation) -> Calibration:
        """From the usage that the file records for `conversation`, which holds `messages`."""
        return Calibration()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the host out while we write, where the host has a lock."""
        yield

    def ensure_closed(self) -> None:  # noqa: B027
        """Raises SessionInUse for a live session. Asked before any work, and again just before the write."""

    @abstractmethod
    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        """All lines of the new file. Read again, it must show what `messages` show under `outcome.patches`."""

    @property
    def units(self) -> list[bytes]:
        """The pieces by which the file grows."""
        return self.source.lines

    @abstractmethod
    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        """The original lines with the later turns after them. None if the two can no longer be joined."""

    def restored(self) -> list[bytes] | None:
        """Undo the compactions that the file itself records, which need no backup. None if there are none."""
        return None

    def with_lines(self, lines: list[bytes]) -> Self:
        return type(self)(self.source.with_lines(lines))


def seconds_of(stamp: object) -> float | None:
    """From an ISO date, or from seconds or milliseconds since the epoch."""
    if isinstance(stamp, str):
        try:
            moment = datetime.fromisoformat(stamp)
        except ValueError:
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(stamp, int | float) and 0 < stamp < 1e14:
        return stamp / 1000 if stamp > 1e11 else stamp
    return None
