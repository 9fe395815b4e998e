"""Tells work on other threads that its result is no longer wanted."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class Cancelled(Exception):
    """The work stopped because it was told to."""


class Cancellation:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self._event.is_set()

    def cancel(self) -> None:
        with self._lock:
            self._event.set()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            # One that fails, such as a write to a closed pipe, must not keep the rest from running.
            with suppress(Exception):
                callback()

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep until cancelled, or for `seconds`. True if cancelled."""
        return self._event.wait(seconds)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if this is cancelled before the block ends, or has been already."""
        with self._lock:
            if not (already := self.cancelled):
                self._callbacks.append(callback)
        if already:
            callback()
        try:
            yield
        finally:
            with self._lock, suppress(ValueError):
                self._callbacks.remove(callback)
