"""Calls the model of a Python agent for its hand-over note, from a plain loop or an async one."""

import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from better_compact.formats import Patches
from better_compact.summaries.exchange import Cancellation, SummaryReply, SummaryRequest, Transport
from better_compact.summaries.summarizer import awaited

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
OwnAnswer = SummaryReply | str | Awaitable[SummaryReply | str]
OwnModel = Callable[[list[Any]], OwnAnswer]

_log = logging.getLogger("better_compact")


async def off_the_loop(work: Callable[[], T], cancellation: Cancellation) -> T:
    """On a thread of its own. A cut can wait a minute for a model, whose client may need the loop's few threads."""
    import asyncio

    thread = ThreadPoolExecutor(1, "better-compact")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work))
    finally:
        cancellation.cancel()
        thread.shutdown(wait=False)


def as_transport(repeat: Callable[[Patches], OwnAnswer], loop: "AbstractEventLoop | None") -> Transport:
    """It runs in the caller's context. An async function runs on the caller's `loop`, to which its client is bound."""
    context = copy_context()

    def ask(request: SummaryRequest) -> SummaryReply | str:
        _log.info("The model is writing its hand-over note.")
        answer = repeat(dict(request.patches or {}))
        return awaited(answer, request.cancellation, loop) if isinstance(answer, Awaitable) else answer

    return lambda request: context.run(ask, request)
