"""Failures that a person can act on, and warnings. Each message says what happened and what to do."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_REMEMBERED = 1_000

Log = Callable[[str], str]
"""Keeps a traceback, and says where. Empty if it could not."""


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


def how_to_install(extra: str) -> str:
    """It names the extra's own packages, because ours is in no index and a stranger may take the name."""
    import shlex
    from importlib.metadata import requires

    marked = (requirement.partition(";") for requirement in requires("better-compact") or ())
    packages = shlex.join(name.strip() for name, _, marker in marked if f"'{extra}'" in marker.replace('"', "'"))
    return f"Run `pip install {packages}`, or under pipx `pipx inject better-compact {packages}`."


def _traceback_of(error: BaseException) -> str:
    """Without the errors' own words, which could quote a request that is later erased."""
    import traceback

    chain: list[BaseException] = []
    each: BaseException | None = error
    while each is not None and each not in chain:
        chain.append(each)
        each = each.__cause__ or each.__context__
    return "which led to:\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}\n"
        for each in reversed(chain)
    )


class Warnings:
    """What a person is yet to be told. Each topic is told once. Safe to share between sessions and threads."""

    def __init__(self, log: Log | None = None) -> None:
        """Tracebacks go to `log`, or else to the `better_compact` logger."""
        self._logged_in = ""
        self._log = log
        self._topics: dict[str, None] = {}
        self._waiting: list[str] = []
        self._lock = threading.RLock()

    def add(self, text: str, topic: str = "") -> None:
        if self._is_new(topic or text):
            with self._lock:
                self._waiting = [*self._waiting[-_MOST_REMEMBERED:], text]

    def add_failure(self, error: Exception, session: str = "") -> None:
        """One that a request survives. `session` tells apart the sessions that share these warnings."""
        outcome = "Requests go out with the last valid plan, or unchanged."
        if isinstance(error, DoesNotFit):
            self.add(f"{f'{session}: ' if session else ''}{error} {outcome}", f"DoesNotFit {session}")
        else:
            self.add(f"{self.explain(error)} {outcome}", "StoreError" if isinstance(error, StoreError) else "")

    def explain(self, error: Exception) -> str:
        """The words for the person. Logs each distinct traceback, but not of a refusal, which says all there is."""
        is_expected = isinstance(error, BetterCompactError)
        if is_expected and not isinstance(error, StoreError):
            return str(error)
        with self._lock:
            if self._is_new(text := _traceback_of(error)):
                self._keep(text, is_expected=is_expected)
        if is_expected:
            return str(error)
        where = f", with the traceback in {self._logged_in}" if self._logged_in else ""
        return f"Compaction failed ({type(error).__name__}). The fault is Better Compact's. Please report this{where}."

    def _keep(self, traceback: str, *, is_expected: bool) -> None:
        import logging

        self._logged_in = self._log(traceback) if self._log else ""
        if not self._logged_in:
            # Python prints what is logged as an error, and an expected failure needs no traceback on the screen.
            logging.getLogger("better_compact").log(logging.DEBUG if is_expected else logging.ERROR, "%s", traceback)

    def _is_new(self, topic: str) -> bool:
        with self._lock:
            is_new = topic not in self._topics
            self._topics.pop(topic, None)
            self._topics[topic] = None
            if len(self._topics) > _MOST_REMEMBERED:
                del self._topics[next(iter(self._topics))]
        return is_new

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
