"""What the integrations with agent frameworks share. Each has a public name, such as `better_compact.langchain`."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from better_compact.core.history import Attachment
from better_compact.core.policy import TOOL_WAY_BACK, HostState, Reason
from better_compact.core.text import ref_of, to_bytes
from better_compact.core.tokens import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.compactor import Compactor
from better_compact.errors import Warnings
from better_compact.formats.base import Format, Message, Patches
from better_compact.formats.models import window_of
from better_compact.store import BRANCH_MARK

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

    A failure to compact never fails the agent: it is logged once, and the last valid plan is used, or none.
    """

    def _patches(self, call: ModelCall, reason: Reason | None = None) -> Patches:
        """It blocks."""
        patches: Patches = {}
        with self._logged.surviving():
            session = self._session(call.session, call.format)
            with session.lock:
                session.update(call.messages)
                with self._logged.surviving():
                    for warning in session.prepare(self._state_of(call), reason).report.warnings:
                        self._logged.add(warning)
                patches = session.patches()
        for warning in self._logged.take():
            _log.warning(warning)
        return patches

    def _deeper_patches(self, call: ModelCall, refused: Patches) -> Patches | None:
        """For a request that was too long. None where a retry would send the same."""
        patches = self._patches(call, Reason.OVERFLOW)
        return None if patches == refused else patches

    def _observe(self, session: str, format: Format, input_tokens: int | None) -> None:
        with self._logged.surviving():
            self._session(session, format).observe(input_tokens)

    def _answer(self, session: str, arguments: Mapping[str, Any]) -> tuple[str, list[Attachment]]:
        """To a call of the recall tool."""
        return recall.answer_tool_call(self._store, dict(arguments), session=session)

    def _state_of(self, call: ModelCall) -> HostState:
        model = self._model or call.model
        return HostState(
            window=self._window or call.window or window_of(model),
            model=model,
            now=time.time(),
            overhead=overhead_tokens(*call.overhead),
            cache_ttl=call.cache_ttl if self._options.cache_ttl is None else None,
            way_back=TOOL_WAY_BACK,
        )

    @cached_property
    def _logged(self) -> Warnings:
        return Warnings()


def branch_of(session: str, opening: str) -> str:
    """Subagents share their parent's session. How its conversation opens tells each apart."""
    return f"{session}{BRANCH_MARK}{ref_of(to_bytes(opening)).removeprefix('bc:')}"
