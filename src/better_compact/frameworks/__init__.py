"""What the integrations with agent frameworks share. Each has a public name, such as `better_compact.langchain`."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from better_compact.core.history import Attachment
from better_compact.core.policy import TOOL_WAY_BACK, HostState, Reason
from better_compact.core.text import overhead_tokens, ref_of, to_bytes
from better_compact.engine import recall
from better_compact.engine.compactor import Compactor
from better_compact.engine.session import Session
from better_compact.engine.status import Report
from better_compact.errors import DoesNotFit, Warnings
from better_compact.formats import Format, Message, Patches
from better_compact.formats.http import TooLong, refusal_in
from better_compact.formats.models import window_of
from better_compact.store import BRANCH_MARK

T = TypeVar("T")
_log = logging.getLogger("better_compact")


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """What a framework is about to send."""

    session: str
    format: Format
    messages: Sequence[Message]
    """The whole history."""
    model: str | None
    window: int | None = None
    cache_ttl: float | None = None
    overhead: Sequence[object] = ()
    """The instructions and tools, in any JSON shape."""


class Integration(Compactor):
    """A `Compactor` that a framework drives. Without a `model` or a `window`, those of each request are used.

    Unless it is `strict`, a failure to compact is only logged, and the last valid plan is used, or none.
    """

    def _patches(self, call: ModelCall, reason: Reason | None = None) -> Patches:
        patches: Patches = {}
        with self._surviving():
            session = self._session(call.session, call.format)
            with session.lock:
                session.update(call.messages)
                with self._surviving():
                    self._follow_pins(session)
                with self._surviving():
                    self._tell(session.prepare(self._state_of(call), reason).report)
                patches = session.patches()
        return patches

    def _deeper_patches(self, call: ModelCall, refused: Patches, error: Exception) -> Patches | None:
        """For a request that was too long. None where a retry would send the same."""
        if (refusal := too_long(error)) and refusal.window:
            self._stated_windows[call.model] = refusal.window
        patches = self._patches(call, Reason.OVERFLOW)
        return None if patches == refused else patches

    async def _off_the_loop(self, work: Callable[..., T], *arguments: object) -> T:
        if self._summarizer:
            self._summarizer.caller.loop = asyncio.get_running_loop()
        return await asyncio.to_thread(work, *arguments)

    def _observe(self, session: str, format: Format, input_tokens: int | None) -> None:
        self._session(session, format).observe(input_tokens)

    def _answer(self, session: str, arguments: Mapping[str, Any]) -> tuple[str, list[Attachment]]:
        """To a call of the recall tool."""
        return recall.answer_tool_call(self._store, dict(arguments), session=session)

    def _state_of(self, call: ModelCall) -> HostState:
        model, stated = self._model or call.model, self._stated_windows.get(call.model)
        window = self._window or call.window or stated or window_of(model)
        return HostState(
            window=min(window, stated or window),
            model=model,
            now=time.time(),
            overhead=overhead_tokens(*call.overhead),
            cache_ttl=call.cache_ttl if self._options.cache_ttl is None else None,
            way_back=TOOL_WAY_BACK,
        )

    def _follow_pins(self, session: Session) -> None:
        """The program pins by its own name for the session, which is not the branch's."""
        if named := self._store.sessions.get(session.id.rpartition(BRANCH_MARK)[0]):
            for name in sorted(set(named.pins) ^ set(session.record.pins)):
                session.pin(name, keep=name in named.pins)

    def _tell(self, report: Report) -> None:
        """Sessions share a store, so each fault is told once. That a request is too large is told each time."""
        once = len(report.warnings) - (report.tokens_after > report.window)
        for warning in report.warnings[:once]:
            self._warnings.add(warning)
        for warning in (*self._warnings.take(), *report.warnings[once:]):
            _log.warning(warning)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._options.strict:
                raise
            if isinstance(error, DoesNotFit):
                _log.warning("%s This request goes out too large.", error)
            else:
                self._warnings.add_failure(error)
        for warning in self._warnings.take():
            _log.warning(warning)

    @cached_property
    def _stated_windows(self) -> dict[str | None, int]:
        """By model, from the provider's refusals."""
        return {}

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings(self._store.log)


def too_long(error: Exception) -> TooLong | None:
    refusal = refusal_in(400, str(error).encode(errors="replace"))
    return refusal if isinstance(refusal, TooLong) else None


def branch_of(session: str, opening: str) -> str:
    """Subagents share their parent's session. How its conversation opens tells each apart."""
    return f"{session}{BRANCH_MARK}{ref_of(to_bytes(opening)).removeprefix('bc:')}"
