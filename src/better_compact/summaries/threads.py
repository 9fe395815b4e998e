"""Work on daemon threads. The standard pool would hold up the process's exit for a call that hangs."""

import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
U = TypeVar("U")


# Tells work on other threads that its result is no longer wanted.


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


def start(work: Callable[[], T]) -> Future[T]:
    return start_each(lambda _: work(), [None], 1)[0]


def start_each(work: Callable[[U], T], inputs: Sequence[U], threads: int) -> list[Future[T]]:
    futures = [Future[T]() for _ in inputs]
    waiting = SimpleQueue[int]()
    for at in range(len(inputs)):
        waiting.put(at)

    def drain() -> None:
        while True:
            try:
                at = waiting.get_nowait()
            except Empty:
                return
            try:
                futures[at].set_result(work(inputs[at]))
            except BaseException as error:
                futures[at].set_exception(error)

    for _ in range(min(threads, len(inputs))):
        threading.Thread(target=drain, name="better-compact-summary", daemon=True).start()
    return futures


def run_each(work: Callable[[U], T], inputs: Sequence[U], threads: int) -> list[T]:
    """A failure is raised only once all the work has ended, so that none goes on unseen."""
    futures = start_each(work, inputs, threads)
    wait(futures)
    return [future.result() for future in futures]


def awaited(answer: Awaitable[T], cancellation: Cancellation, loop: "AbstractEventLoop | None") -> T:
    """Await on `loop` if it is running, else on a new one. Call it from another thread than the loop's."""
    import asyncio

    async def until_cancelled() -> T:
        task, running = asyncio.ensure_future(answer), asyncio.get_running_loop()
        with cancellation.calling(lambda: running.call_soon_threadsafe(task.cancel)):
            return await task

    if loop and loop.is_running():
        return asyncio.run_coroutine_threadsafe(until_cancelled(), loop).result()
    return asyncio.run(until_cancelled())
