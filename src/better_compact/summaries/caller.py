"""Calls a transport with care: a few at once, with timeouts and retries, and not at all while it keeps failing."""

import inspect
import random
import re
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from better_compact.summaries import threads
from better_compact.summaries.cancellation import Cancellation, Cancelled
from better_compact.summaries.exchange import EFFORTS, Effort, SummaryError, SummaryReply, SummaryRequest, Transport

_ABOUT_EFFORT = re.compile(r"effort|output_config|reasoning|thinking", re.IGNORECASE)
_LONGEST_PAUSE = 3_600


@dataclass(frozen=True, kw_only=True)
class Patience:
    """Times are in seconds."""

    timeout: float = 120
    """For one attempt."""
    attempts: int = 3
    first_delay: float = 1
    longest_delay: float = 60
    """A `Retry-After` beyond this is not waited for. It pauses all calls instead."""
    failures_before_pause: int = 3
    pause: float = 300


class Paused(SummaryError):
    """No call was made."""


class Caller:
    """Safe to share between threads."""

    def __init__(self, transport: Transport, effort: Effort, patience: Patience) -> None:
        self._transport = transport
        self._effort = effort
        self._patience = patience
        self._changed = threading.Condition()
        self._running = 0
        self._failures = 0
        self._paused_until = self._held_until = 0.0

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def call(self, request: SummaryRequest, concurrency: int) -> SummaryReply:
        """Raises SummaryError or Cancelled. Follow a reply with `note`, once it has been judged."""
        with self._turn(concurrency, request.cancellation):
            try:
                return self._call_with_retries(request)
            except SummaryError as error:
                if not isinstance(error, Paused) and not is_too_long(error):
                    self.note(success=False)
                raise

    def note(self, *, success: bool) -> None:
        with self._changed:
            self._failures = 0 if success else self._failures + 1
            if self._failures >= self._patience.failures_before_pause:
                self._pause(self._patience.pause)

    def _call_with_retries(self, request: SummaryRequest) -> SummaryReply:
        patience, attempts, delay = self._patience, 0, 0.0
        while True:
            if request.cancellation.wait(max(delay, self._held_until - time.monotonic(), 0)):
                raise Cancelled
            if self.paused:
                raise Paused("calls are paused after repeated failures")
            effort = self._effort
            try:
                return self._attempt(replace(request, effort=effort, cancellation=Cancellation()), request.cancellation)
            except SummaryError as error:
                if effort != "inherit" and error.status in (None, 400, 422) and _ABOUT_EFFORT.search(str(error)):
                    self._effort = min(self._effort, EFFORTS[EFFORTS.index(effort) - 1], key=EFFORTS.index)
                    continue
                attempts += 1
                asked = error.retry_after or 0
                if asked > patience.longest_delay:
                    self._pause(min(asked, _LONGEST_PAUSE))
                    raise
                # A rate limit is the account's, so the other calls wait too.
                self._held_until = max(self._held_until, time.monotonic() + asked)
                if attempts >= patience.attempts or not error.retryable or is_too_long(error):
                    raise
                delay = asked or patience.first_delay * 2 ** (attempts - 1) * random.uniform(0.75, 1)

    def _attempt(self, request: SummaryRequest, outer: Cancellation) -> SummaryReply:
        """On a thread of its own, so that a transport that ignores its cancellation can be left behind."""
        settled = threading.Event()
        future = threads.start(lambda: _ask(self._transport, request))
        future.add_done_callback(lambda _: settled.set())
        with outer.calling(settled.set):
            settled.wait(self._patience.timeout)
        if not future.done():
            request.cancellation.cancel()
            raise Cancelled if outer.cancelled else SummaryError(f"no reply in {self._patience.timeout:g} s")
        error = future.exception()
        if error is None or isinstance(error, SummaryError):
            return future.result()
        # The official SDKs' errors carry `status_code`.
        status = getattr(error, "status_code", None)
        raise SummaryError(repr(error), status=status if isinstance(status, int) else None) from error

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    @contextmanager
    def _turn(self, concurrency: int, cancellation: Cancellation) -> Iterator[None]:
        with cancellation.calling(self._wake), self._changed:
            self._changed.wait_for(lambda: self._running < concurrency or cancellation.cancelled)
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


_TOO_LONG = re.compile(r"too long|too large|context.{0,20}(length|size|window|limit)", re.IGNORECASE)


def is_too_long(error: SummaryError) -> bool:
    return error.status == 413 or (error.status in (None, 400, 422) and bool(_TOO_LONG.search(str(error))))


def _ask(transport: Transport, request: SummaryRequest) -> SummaryReply:
    answer = transport(request)
    if inspect.isawaitable(answer):
        answer = _awaited(answer, request.cancellation)
    if isinstance(answer, str):
        return SummaryReply(answer)
    if not isinstance(answer, SummaryReply):
        raise SummaryError(f"the transport returned {type(answer).__name__}, not text or a SummaryReply", status=400)
    return answer


def _awaited(answer: Awaitable[SummaryReply | str], cancellation: Cancellation) -> SummaryReply | str:
    import asyncio

    async def wait() -> SummaryReply | str:
        task, loop = asyncio.ensure_future(answer), asyncio.get_running_loop()
        with cancellation.calling(lambda: loop.call_soon_threadsafe(task.cancel)):
            return await task

    return asyncio.run(wait())
