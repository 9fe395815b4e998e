"""A session file as the series of requests that it amounts to."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

from better_compact.engine.calibration import Calibration
from better_compact.engine.policy import Policy
from better_compact.errors import BetterCompactError
from better_compact.files.base import SessionFile
from better_compact.files.compaction import USUAL_WINDOW
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.restoring import uncompacted
from better_compact.formats.conversation import Conversation
from better_compact.history.items import History
from better_compact.insight.rereads import Anchors
from better_compact.store import Store

_ASSUMED_CACHE_TTL = 300


class Request(NamedTuple):
    items: int
    """It held the items before this index."""
    tokens: int
    """Their estimated size."""
    idle: float | None
    """Seconds since the request before it. None for the first, and where the file has no times."""


@dataclass(frozen=True)
class Recording:
    file: SessionFile
    conversation: Conversation
    calibration: Calibration

    @classmethod
    def read(cls, store: Store, path: Path) -> Self:
        """The session as it stood before our own compactions, where those can be undone."""
        file = read_session(path)
        with reading_errors(path):
            try:
                lines = uncompacted(store, file)
            except BetterCompactError:
                lines = None
            file = file if lines is None else file.with_lines(lines)
            calibration = file.calibration(Conversation(file.format, file.messages))
            return cls(file, Conversation(file.format, file.recorded()), calibration)

    def policy(self, *, window: int | None = None, cache_ttl: float | None = None) -> Policy:
        """The terms under which the session ran, unless others are given."""
        return Policy(
            window=window or self.file.window or USUAL_WINDOW,
            model=self.file.model,
            cache_ttl=cache_ttl or self.file.cache_ttl or _ASSUMED_CACHE_TTL,
            overhead=self.file.overhead,
        )

    @property
    def history(self) -> History:
        return self.conversation.history

    @cached_property
    def requests(self) -> list[Request]:
        """One before each reply."""
        items = self.history.items
        sizes = [0, *accumulate(item.tokens for item in items)]
        requests: list[Request] = []
        last: float | None = None
        for step in self.history.steps:
            time = self.file.time_of(self.conversation.messages[items[step].place.message])
            idle = None if time is None or last is None else max(time - last, 0)
            requests.append(Request(step, sizes[step], idle))
            last = last if time is None else time
        return requests

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.history.items)
