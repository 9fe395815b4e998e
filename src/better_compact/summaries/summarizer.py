"""A side model, and the care with which it is called."""

import math
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from better_compact.errors import InvalidInput
from better_compact.summaries.exchange import (
    EFFORTS,
    Cancellation,
    Cancelled,
    Effort,
    Rejected,
    SummaryError,
    SummaryReply,
    SummaryRequest,
    Transport,
)
from better_compact.summaries.relay import Relay, Unanswered
from better_compact.summaries.spending import Spending, spending_on

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


LEAST_WINDOW = 2_000

_FIRST_DELAY = 0.5
_LONGEST_DELAY = 60
"""A `Retry-After` beyond this is not waited for. It pauses all calls instead."""
_LONGEST_PAUSE = 86_400
_FAILURES_BEFORE_PAUSE = 3


_LONGEST_REPLY = 200_000
_OPEN_REASONING = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


class Summarizer:
    """Make one and keep it: it remembers failures and refused levels of effort. Sessions and threads may share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        effort: Effort = "inherit",
        window: int | None = None,
        timeout: float = 180,
        attempts: int = 3,
        pause: float = 300,
    ) -> None:
        """`window` is the side model's, in tokens. `timeout` is for each of the `attempts` at a call, in seconds.

        After three failed calls in a row, none is made for `pause` seconds.
        """
        if not callable(transport):
            raise InvalidInput(f"A side model must be a callable that takes a SummaryRequest, not {transport!r}.")
        if effort not in EFFORTS:
            raise InvalidInput(f"Unknown summary effort {effort!r}. Use one of: {', '.join(EFFORTS)}.")
        if window is not None and not (isinstance(window, int) and window >= LEAST_WINDOW):
            raise InvalidInput(f"A side model's window must be at least {LEAST_WINDOW:,} tokens, not {window!r}.")
        numbers = all(isinstance(number, int | float) for number in (timeout, attempts, pause))
        if not (numbers and 0 < timeout <= 86_400 and attempts >= 1 and 0 <= pause < math.inf):
            raise InvalidInput("timeout must be above 0 and at most 86400, attempts 1 or more, and pause 0 or more.")
        self.transport = transport
        self.effort = effort
        self.window = window
        # A relay's answers are given already, and asking again or waiting would not change them.
        patience = Patience(timeout, 1, 0) if isinstance(transport, Relay) else Patience(timeout, attempts, pause)
        self.caller = Caller(transport, effort, patience)


def as_summarizer(side_model: Summarizer | Transport | None) -> Summarizer | None:
    return side_model if side_model is None or isinstance(side_model, Summarizer) else Summarizer(side_model)


class Patience(NamedTuple):
    timeout: float
    attempts: int
    pause: float


class Paused(SummaryError):
    """No call was made."""


class Caller:
    """Safe to share between threads."""

    def __init__(self, transport: Transport, effort: Effort, patience: Patience) -> None:
        self.loop: AbstractEventLoop | None = None
        """Where an async transport runs, since its client may be bound to the loop of whoever made it."""
        self.rejected: dict[str, str] = {}
        """Why the reply to a request was of no use, by the request's id. It is not paid for again."""
        self._transport = transport
        self._effort = effort
        self._patience = patience
        self._changed = threading.Condition()
        self._running: set[str] = set()
        self._failures = 0
        self._paused_until = self._held_until = 0.0

    @contextmanager
    def turn(self, request: SummaryRequest, concurrency: int) -> Iterator[None]:
        """Wait until fewer than `concurrency` are being asked, and nobody is asking the same."""
        running, cancellation = self._running, request.cancellation
        with cancellation.calling(self._wake), self._changed:
            self._changed.wait_for(
                lambda: cancellation.cancelled or (len(running) < concurrency and request.id not in running)
            )
            if cancellation.cancelled:
                raise Cancelled
            running.add(request.id)
        try:
            yield
        finally:
            with self._changed:
                running.remove(request.id)
                self._changed.notify_all()

    def call(self, request: SummaryRequest) -> SummaryReply:
        """Raises SummaryError or Cancelled. Follow a reply with `note`, once it has been judged."""
        attempts, delay = 0, 0.0
        while True:
            if request.cancellation.wait(max(delay, self._held_until - time.monotonic(), 0)):
                raise Cancelled
            if time.monotonic() < self._paused_until:
                raise Paused("calls are paused after repeated failures or a rate limit")
            effort = self._effort
            try:
                return self._attempt(replace(request, effort=effort, cancellation=Cancellation()), request.cancellation)
            except SummaryError as error:
                if effort != "inherit" and error.refuses_effort:
                    self._effort = min(self._effort, EFFORTS[EFFORTS.index(effort) - 1], key=EFFORTS.index)
                    continue
                attempts += 1
                if not self._may_retry(error) or attempts >= self._patience.attempts:
                    if not error.too_long:
                        self.note(success=False)
                    raise
                delay = min(_FIRST_DELAY * 2 ** (attempts - 1), _LONGEST_DELAY) * random.uniform(1, 1.25)

    def note(self, *, success: bool) -> None:
        with self._changed:
            self._failures = 0 if success else self._failures + 1
            if self._failures >= _FAILURES_BEFORE_PAUSE:
                self._pause(self._patience.pause)

    def _may_retry(self, error: SummaryError) -> bool:
        asked = error.retry_after or 0
        if asked > _LONGEST_DELAY:
            self._pause(min(asked, _LONGEST_PAUSE))
            return False
        # A rate limit is the account's, so the other calls wait too.
        self._held_until = max(self._held_until, time.monotonic() + asked)
        return error.retryable

    def _attempt(self, request: SummaryRequest, outer: Cancellation) -> SummaryReply:
        """On a thread of its own, so that a transport that ignores its cancellation can be left behind."""
        settled = threading.Event()
        future = start_thread(lambda: self._ask(request))
        future.add_done_callback(lambda _: settled.set())
        with outer.calling(settled.set):
            settled.wait(self._patience.timeout)
        if not future.done():
            request.cancellation.cancel()
            raise Cancelled if outer.cancelled else SummaryError(f"no reply in {self._patience.timeout:g} s")
        error = future.exception()
        if error is None or isinstance(error, SummaryError | Unanswered | Cancelled):
            return future.result()
        # The official SDKs' errors carry `status_code`.
        status = getattr(error, "status_code", None)
        raise SummaryError(repr(error), status=status if isinstance(status, int) else None) from error

    def _ask(self, request: SummaryRequest) -> SummaryReply:
        answer = self._transport(request)
        if isinstance(answer, Awaitable):
            answer = awaited(answer, request.cancellation, self.loop)
        if isinstance(answer, str):
            return SummaryReply(answer)
        if not (isinstance(answer, SummaryReply) and isinstance(answer.text, str)):
            raise SummaryError(f"the transport gave {type(answer).__name__}, and no text", status=400)
        return answer

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class Memory(Protocol):
    def get(self, key: str, /) -> str | None: ...

    def __setitem__(self, key: str, text: str, /) -> None: ...


class SpendingTotal:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self.spending = Spending()
        self._lock = threading.Lock()

    def add(self, spending: Spending) -> None:
        with self._lock:
            self.spending += spending


@dataclass(frozen=True, kw_only=True)
class Asker:
    summarizer: Summarizer
    window: int
    concurrency: int
    memory: Memory
    spent: SpendingTotal = field(default_factory=SpendingTotal)
    cancellation: Cancellation = field(default_factory=Cancellation)

    def ask(self, system: str, prompt: str, max_tokens: int, accept: Callable[[str], str]) -> str:
        """What `accept` makes of the reply. Raises Rejected, SummaryError or Cancelled."""
        request = SummaryRequest(system=system, prompt=prompt, max_tokens=max_tokens, cancellation=self.cancellation)
        caller = self.summarizer.caller
        with caller.turn(request, self.concurrency):
            if (known := self.memory.get(request.id)) is not None:
                return known
            if request.id in caller.rejected:
                raise Rejected(caller.rejected[request.id])
            reply = caller.call(request)
            self.spent.add(spending_on(reply, request))
            try:
                accepted = accept(words_of(reply))
            except Rejected as rejection:
                caller.rejected[request.id] = str(rejection)
                caller.note(success=False)
                raise
            caller.note(success=True)
            self.memory[request.id] = accepted
            return accepted


def words_of(reply: SummaryReply) -> str:
    if re.search("tool|call", reply.stop_reason, re.IGNORECASE):
        raise Rejected("was a call of a tool")
    if not reply.finished:
        raise Rejected(f"was cut off ({reply.stop_reason})")
    if len(reply.text) > _LONGEST_REPLY:
        raise Rejected("was far too long")
    # Local servers leave a reasoning model's thoughts in its text.
    thoughts = _OPEN_REASONING.match(reply.text)
    if not (words := reply.text[thoughts.end() if thoughts else 0 :].strip()):
        raise Rejected("was empty")
    return words


T = TypeVar("T")
U = TypeVar("U")


def start_thread(work: Callable[[], T]) -> Future[T]:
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
