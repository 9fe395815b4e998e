"""Work on daemon threads. The standard pool would hold up the process's exit for a call that hangs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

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
