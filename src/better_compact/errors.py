"""Failures that a person can act on, and warnings. Each message says what happened and what to do."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_REMEMBERED = 1_000


class BetterCompactError(Exception):
    """Base of every expected failure."""


class InvalidInput(BetterCompactError, ValueError):
    """An argument, history, file or setting cannot be used as given."""


class DoesNotFit(BetterCompactError):
    """What may never be removed is larger than the room for it."""


class UnknownRef(BetterCompactError, LookupError):
    """The archive holds nothing under this ref."""


class StoreError(BetterCompactError):
    """The store cannot be read or written."""


class SessionInUse(BetterCompactError):
    """Its host has the session open, or wrote to it while we worked."""


class Warnings:
    """What a person is yet to be told. Each topic is told once. Safe to share between sessions and threads."""

    def __init__(self) -> None:
        self._topics: set[str] = set()
        self._waiting: list[str] = []
        self._lock = threading.Lock()

    def add(self, text: str, topic: str = "") -> None:
        with self._lock:
            if (topic or text) not in self._topics and len(self._topics) < _MOST_REMEMBERED:
                self._topics.add(topic or text)
                self._waiting.append(text)

    def add_failure(self, error: Exception, session: str = "") -> None:
        """One that a request survives. `session` tells apart the sessions that share these warnings."""
        outcome = "Requests go out with the last valid plan, or unchanged."
        if isinstance(error, DoesNotFit):
            self.add(f"{f'{session}: ' if session else ''}{error} {outcome}", f"DoesNotFit {session}")
        elif isinstance(error, BetterCompactError):
            self.add(f"{error} {outcome}", "StoreError" if isinstance(error, StoreError) else "")
        else:
            # Not the error's own words, which could quote the request.
            self.add(f"Compaction failed ({type(error).__name__}). Please report this. {outcome}")

    @contextmanager
    def surviving(self, session: str = "") -> Iterator[None]:
        """Any failure in the block becomes a warning."""
        try:
            yield
        except Exception as error:
            self.add_failure(error, session)

    def take(self) -> list[str]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return taken
