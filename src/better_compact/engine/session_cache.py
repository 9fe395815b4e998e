"""The sessions that a process holds in memory."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

from better_compact.engine.session import Session

S = TypeVar("S", bound=Session)


class SessionCache(Generic[S]):
    """One that is dropped is found again in the store. Thread-safe."""

    def __init__(
        self, most: int = 64, most_memory: float = math.inf, memory_of: Callable[[S], int] = lambda _: 0
    ) -> None:
        self._most, self._most_memory, self._memory_of = most, most_memory, memory_of
        self._held: dict[Hashable, S] = {}
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[S]:
        with self._lock:
            return iter(list(self._held.values()))

    def get(self, key: Hashable, make: Callable[[], S]) -> S:
        with self._lock:
            self._held[key] = session = self._held.pop(key, None) or make()
            while len(self._held) > 1 and self._is_full():
                self.close(next(iter(self._held)))
            return session

    @contextmanager
    def without(self, ids: Collection[str]) -> Iterator[None]:
        """Drop these sessions, and keep any request that is under way in one from running beside the block."""
        with self._lock:
            dropped = [self._held.pop(key) for key, each in list(self._held.items()) if each.id in ids]
        with ExitStack() as locks:
            for session in dropped:
                session.side_work.cancel()
                locks.enter_context(session.lock)
                session.side_work.cancel()
            yield

    def take(self, key: Hashable) -> S | None:
        with self._lock:
            return self._held.pop(key, None)

    def close(self, key: Hashable) -> None:
        if session := self.take(key):
            session.side_work.cancel()

    def _is_full(self) -> bool:
        return len(self._held) > self._most or sum(map(self._memory_of, self._held.values())) > self._most_memory
