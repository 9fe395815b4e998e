"""Work on daemon threads. The standard pool would hold up the process's exit for a call that hangs."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from better_compact.summaries.cancellation import Cancellation

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
U = TypeVar("U")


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
