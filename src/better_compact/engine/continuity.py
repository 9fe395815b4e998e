"""Follows conversations that have no id of their own from one request to the next, by what was said in them.

A stem is a hash of the opening of a history. A conversation's bookmark stands at the stem of its last request, and
only a request that holds all of that can move it on. So of two conversations that open alike, one keeps the session,
which holds only what they have in common, and the other gets a new one that finds their plans by content.
"""

import threading
import time
from collections.abc import Callable, Iterable
from hashlib import blake2b
from itertools import chain

from better_compact.core.text import to_bytes
from better_compact.store import Bookmarks

_MOST_REMEMBERED = 10_000
_SWEEP_SECONDS = 3_600


def stems_of(marks: Iterable[str], scope: str) -> list[str]:
    """One for each opening of the list of marks, the longest first. With no marks, there is one for the scope alone."""
    stems, so_far = [], blake2b(digest_size=16)
    for mark in chain([scope], marks):
        data = to_bytes(mark)
        so_far.update(b"%d:%b" % (len(data), data))
        stems.append(so_far.hexdigest())
    return stems[:0:-1] or stems


class Continuity:
    """Safe to share between threads, and between workers that share the store."""

    def __init__(self, bookmarks: Bookmarks) -> None:
        self._bookmarks = bookmarks
        self._remembered: dict[str, str] = {}
        """The sessions by their stems, for when the store is away."""
        self._lock = threading.Lock()
        self._next_sweep = 0.0

    def session_for(self, stems: Iterable[str], new_id: Callable[[], str]) -> str:
        """The session that a request continues, else a new one. `stems` are the request's, the longest first."""
        stems = iter(stems)
        newest = next(stems)
        with self._lock:
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + _SWEEP_SECONDS
                self._bookmarks.sweep()
            # While we look, another worker with the same request may move the bookmark to where we have looked.
            session = self._take_over(chain([newest], stems, [newest]), newest)
            if session is None:
                session = new_id()
                self._bookmarks.move(session, "", newest)
            self._remembered[newest] = session
            if len(self._remembered) > _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            return session

    def _take_over(self, stems: Iterable[str], newest: str) -> str | None:
        for stem in stems:
            # Another worker may have moved the bookmark since we did.
            remembered = self._remembered.pop(stem, None)
            if remembered and self._bookmarks.move(remembered, stem, newest):
                return remembered
            stored = self._bookmarks.session_at(stem)
            if stored and self._bookmarks.move(stored, stem, newest):
                return stored
        return None
