"""A side model, the care with which it is called, and the writing of a summary."""

import math
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from better_compact.core.text import estimate_tokens, one_line
from better_compact.errors import InvalidInput, StoreError, Warnings
from better_compact.summaries import prompts
from better_compact.summaries.exchange import (
    EFFORTS,
    Cancellation,
    Cancelled,
    Effort,
    Relay,
    Spending,
    SummaryError,
    SummaryReply,
    SummaryRequest,
    Transport,
    Unanswered,
    spending_on,
)
from better_compact.summaries.prompts import Rejected, Summary, ends_of, grounded, limits_for, packed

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


# A side model, and the terms on which it is used.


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


# Calls a transport with care: a few at once, with timeouts and retries, and not at all while it keeps failing.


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


# Puts questions to a side model: each is paid for once, and each reply is counted and judged.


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
                accepted = accept(_words_of(reply))
            except Rejected as rejection:
                caller.rejected[request.id] = str(rejection)
                caller.note(success=False)
                raise
            caller.note(success=True)
            self.memory[request.id] = accepted
            return accepted


def _words_of(reply: SummaryReply) -> str:
    if not reply.finished:
        raise Rejected(f"was cut off ({reply.stop_reason})")
    if len(reply.text) > _LONGEST_REPLY:
        raise Rejected("was far too long")
    # Local servers leave a reasoning model's thoughts in its text.
    thoughts = _OPEN_REASONING.match(reply.text)
    if not (words := reply.text[thoughts.end() if thoughts else 0 :].strip()):
        raise Rejected("was empty")
    return words


# Writes one summary: in one call where the steps fit the side model, else in parts that are then merged.


@dataclass(frozen=True, kw_only=True)
class Brief:
    steps: Sequence[str]
    """Raw and whole."""
    earlier: Summary
    """What is already written of the steps before them."""
    task: str
    """What the person had asked for at the time."""
    keep: str
    """What the person wants a summary to cover."""
    tokens: int


def write(brief: Brief, asker: Asker) -> Summary:
    while True:
        try:
            return _Writing(brief, asker).summary()
        except SummaryError as error:
            if not error.too_long or asker.window <= LEAST_WINDOW:
                raise
            # The window is smaller than we were told. No more than all of the input can have been sent.
            sent = min(asker.window, 2 * sum(map(estimate_tokens, brief.steps)))
            asker = replace(asker, window=max(sent // 2, LEAST_WINDOW))


class _Writing:
    def __init__(self, brief: Brief, asker: Asker) -> None:
        self._brief, self._asker = brief, asker
        self._limits = limits = limits_for(asker.window, brief.tokens, asker.summarizer.effort)
        self._keep = ends_of(brief.keep, limits.task // 2)
        self._task = ends_of(brief.task, limits.task - estimate_tokens(self._keep))

    def summary(self) -> Summary:
        limits, threads_at_once = self._limits, self._asker.concurrency
        earlier = [self._brief.earlier.within(limits.input // 3)] if self._brief.earlier else []
        room = limits.input - sum(estimate_tokens(each.text) for each in earlier)
        parts = ["\n\n".join(batch) for batch in _evenly_packed(self._brief.steps, room)]
        if len(parts) == 1:
            return self._ask(earlier, parts[0])
        summaries = earlier + run_each(lambda part: self._ask([], part), parts, threads_at_once)
        at_once = max(limits.input // (limits.summary + 20) - 1, 2)
        while len(summaries) > 1:
            batches = [summaries[at : at + at_once] for at in range(0, len(summaries), at_once)]
            summaries = run_each(self._merged, batches, threads_at_once)
        return summaries[0]

    def _merged(self, summaries: list[Summary]) -> Summary:
        joined = Summary.joined(summaries)
        if len(summaries) == 1 or estimate_tokens(joined.text) <= self._limits.summary:
            return joined
        try:
            return self._ask(summaries, "")
        except (Rejected, SummaryError):
            # The parts are checked and paid for.
            return joined.within(self._limits.summary)

    def _ask(self, earlier: list[Summary], steps: str) -> Summary:
        tokens, texts = self._limits.summary, [each.text for each in earlier]
        source = "\n".join([*texts, steps])

        def accept(reply: str) -> str:
            summary = Summary.from_reply(reply)
            if estimate_tokens(reply) >= estimate_tokens(source):
                raise Rejected("was no smaller than what it summarizes")
            if not (kept := grounded(summary, f"{self._task}\n{self._keep}\n{source}").within(tokens)):
                raise Rejected("had no point short enough to keep")
            return kept.text

        prompt = prompts.summary_prompt(task=self._task, keep=self._keep, earlier=texts, steps=steps, tokens=tokens)
        return Summary.from_text(self._asker.ask(prompts.SUMMARY_SYSTEM, prompt, self._limits.reply, accept))


def _evenly_packed(steps: Sequence[str], room: int) -> list[list[str]]:
    """No summary would be smaller than a last part of a few lines, so the one before it shares its load."""
    batches = packed(steps, room)
    if len(batches) > 1 and sum(map(estimate_tokens, batches[-1])) < room // 4:
        lines = "\n\n".join(batches[-2] + batches[-1])
        middle = lines.rfind("\n", len(lines) // 3, len(lines) // 2) + 1 or len(lines) // 2
        batches[-2:] = packed([lines[:middle]], room) + packed([lines[middle:]], room)
    return batches


# One session's summaries in the making. Each ends in the store, and none ever touches a plan.

Job = Callable[[Cancellation], None]


def check_wait(seconds: float) -> None:
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidInput(f"wait must be a number of seconds, not {seconds!r}.")


class SummaryJobs:
    """Safe to share between threads."""

    def __init__(self, warnings: Warnings) -> None:
        self.spent = SpendingTotal()
        self._changed = threading.Condition()
        self._running: dict[str, Cancellation] = {}
        self._warnings = warnings

    @property
    def pending(self) -> int:
        return len(self._running)

    def run_only(self, jobs: Mapping[str, Job]) -> None:
        """Start those of `jobs` that are not running, and cancel all others."""
        with self._changed:
            unwanted = [self._running.pop(key) for key in list(self._running) if key not in jobs]
            for key, job in jobs.items():
                if key not in self._running:
                    self._running[key] = cancellation = Cancellation()
                    start_thread(partial(self._run, key, job, cancellation))
            self._changed.notify_all()
        for cancellation in unwanted:
            cancellation.cancel()

    def cancel(self) -> None:
        self.run_only({})

    def wait(self, seconds: float | None, cancellation: Cancellation | None = None) -> bool:
        """True if nothing is left running. A cancellation, or an interrupt, cancels all that is."""
        try:
            with (cancellation or Cancellation()).calling(self.cancel), self._changed:
                limit = None if seconds is None else min(seconds, threading.TIMEOUT_MAX)
                return self._changed.wait_for(lambda: not self._running, limit)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _run(self, key: str, job: Job, cancellation: Cancellation) -> None:
        try:
            job(cancellation)
        except (Cancelled, Unanswered):
            pass
        except Exception as error:
            self._warn_once(error)
        finally:
            with self._changed:
                if self._running.get(key) is cancellation:
                    del self._running[key]
                self._changed.notify_all()

    def _warn_once(self, error: Exception) -> None:
        if isinstance(error, Rejected):
            cause = f"the side model's reply {error}"
        else:
            cause = str(error) if isinstance(error, SummaryError | StoreError) else repr(error)
            if not isinstance(error, SummaryError):
                self._warnings.explain(error)
        text = f"No summary: {one_line(cause, 300).rstrip('.')}. A digest stands in for it."
        self._warnings.add(text, f"summary {type(error).__name__}")


# Work on daemon threads. The standard pool would hold up the process's exit for a call that hangs.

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
