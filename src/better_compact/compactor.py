"""The library's front door."""

import json
import logging
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from better_compact.engine import recall
from better_compact.engine.live import LiveSession
from better_compact.engine.models import window_of
from better_compact.engine.policy import Policy, Reason
from better_compact.engine.report import Report
from better_compact.errors import InvalidInput
from better_compact.formats import format_named
from better_compact.formats.conversation import apply_patches
from better_compact.history.tokens import overhead_tokens
from better_compact.ladder.presets import Preset, preset_named
from better_compact.plan.model import Plan
from better_compact.store import Store
from better_compact.store.search import Hit
from better_compact.summaries.cancellation import Cancellation
from better_compact.summaries.exchange import Transport
from better_compact.summaries.relevance import checked_threshold
from better_compact.summaries.summarizer import Summarizer, as_summarizer
from better_compact.summaries.workshop import check_wait

_SESSIONS_IN_MEMORY = 64
_log = logging.getLogger("better_compact")


@dataclass(frozen=True)
class Result:
    messages: list[Any]
    """What to send. Messages that needed no change are the caller's own objects."""
    plan: Plan | None
    """The plan in force, if any. Its fields are not part of the public interface."""
    report: Report


class Compactor:
    """Keeps conversations inside a model's window. Safe to share between threads."""

    def __init__(
        self,
        model: str | None = None,
        *,
        window: int | None = None,
        preset: str | Preset = "light",
        cache_ttl: float | None = None,
        home: str | os.PathLike[str] | None = None,
        summarizer: Summarizer | Transport | None = None,
        relevance_threshold: float | None = None,
    ) -> None:
        """No model is called without a `summarizer`. A `relevance_threshold` turns relevance filtering on."""
        if window is not None and (not isinstance(window, int) or window <= 0):
            raise InvalidInput(f"The window must be a positive number of tokens, not {window!r}.")
        if cache_ttl is not None and not (isinstance(cache_ttl, int | float) and cache_ttl >= 0):
            raise InvalidInput(f"cache_ttl must be a number of seconds, or None, not {cache_ttl!r}.")
        self._model = model
        self._summarizer = as_summarizer(summarizer)
        self._relevance_threshold = None if relevance_threshold is None else checked_threshold(relevance_threshold)
        self._window = window or (window_of(model) if model else None)
        self._preset = preset if isinstance(preset, Preset) else preset_named(preset)
        self._cache_ttl = cache_ttl
        self._store = Store(home)
        self._project = os.getcwd()  # noqa: PTH109
        self._sessions: OrderedDict[tuple[str, str], tuple[LiveSession, threading.Lock]] = OrderedDict()
        self._sessions_lock = threading.Lock()

    def prepare(
        self,
        messages: Sequence[Any],
        session: str = "default",
        format: str = "anthropic",
        now: float | None = None,
        *,
        system: object = None,
        tools: object = None,
        usage: int | None = None,
        force: bool = False,
        wait: float = 0,
    ) -> Result:
        """Turn the whole raw history into the messages to send.

        `system` and `tools` are the request's, in any JSON shape, and only count towards its size.
        `usage` is the input count, cached tokens too, that the provider reported for this session's last request.
        `force` compacts now, to at most a quarter of the present size.
        A new plan waits up to `wait` seconds for its summaries. Later ones wait for the next plan or a cold cache.
        """
        return self._prepare(messages, session, format, now, (system, tools), usage, force, wait, None)

    async def aprepare(
        self,
        messages: Sequence[Any],
        session: str = "default",
        format: str = "anthropic",
        now: float | None = None,
        *,
        system: object = None,
        tools: object = None,
        usage: int | None = None,
        force: bool = False,
        wait: float = 0,
    ) -> Result:
        """`prepare`, without blocking the event loop. Cancelling it aborts the summaries that it waits for."""
        import asyncio

        if self._summarizer:
            self._summarizer.caller.loop = asyncio.get_running_loop()
        # Other tasks may append to the list meanwhile.
        snapshot = list(messages) if isinstance(messages, list) else messages
        cancellation = Cancellation()
        try:
            return await asyncio.to_thread(
                self._prepare, snapshot, session, format, now, (system, tools), usage, force, wait, cancellation
            )
        finally:
            cancellation.cancel()

    def wait_for_summaries(self, timeout: float | None = None) -> bool:
        """Block until no summary is being written, as before a short-lived process ends. False after `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return all(live.wait_for_summaries(max(deadline - time.monotonic(), 0)) for live in self._live_sessions())

    def close(self) -> None:
        """Abort the summaries that are being written. Nothing else needs closing."""
        for live in self._live_sessions():
            live.cancel_summaries()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def recall(self, ref: str, *, start_line: int | None = None, end_line: int | None = None) -> str:
        """The exact text behind a ref, or some of its lines. A picture's ref gives a data URL."""
        return recall.line_range(self._store.archive.text(ref), start_line, end_line)

    def search(self, text: str, *, session: str | None = None, limit: int = 10) -> list[Hit]:
        """Archived content with these words or this exact string, best first: one session's, else this project's."""
        project, session = (None, self._stored_id(session)) if session else (self._project, None)
        return recall.search_archive(self._store, text, project=project, session=session, limit=limit)

    def recall_tool(self, format: str = "anthropic") -> dict[str, Any]:
        """The definition of the recall tool, to add to a request's tools."""
        named = {"name": recall.TOOL_NAME, "description": recall.TOOL_DESCRIPTION}
        parameters = json.loads(json.dumps(recall.TOOL_PARAMETERS))
        shapes: dict[str, dict[str, Any]] = {
            "anthropic": {**named, "input_schema": parameters},
            "openai-chat": {"type": "function", "function": {**named, "parameters": parameters}},
            "openai-responses": {"type": "function", **named, "parameters": parameters, "strict": False},
        }
        if format not in shapes:
            raise InvalidInput(f"There is no tool definition for {format!r}. Use one of: {', '.join(shapes)}.")
        return shapes[format]

    def run_recall_tool(self, arguments: Mapping[str, Any], *, session: str = "default") -> str:
        """Answer the model's call of the recall tool. A query searches this session only."""
        return recall.answer_tool_call(self._store, dict(arguments), session=self._stored_id(session))[0]

    def _prepare(
        self,
        messages: Sequence[Any],
        session: str,
        format: str,
        now: float | None,
        overhead: tuple[object, object],
        usage: int | None,
        force: bool,
        wait: float,
        cancellation: Cancellation | None,
    ) -> Result:
        if not isinstance(messages, list | tuple):
            raise InvalidInput(f"messages must be a list of {format} messages, not {type(messages).__name__}.")
        check_wait(wait)
        policy = Policy(
            window=self._window or window_of(None),
            preset=self._preset,
            model=self._model,
            cache_ttl=self._cache_ttl,
            overhead=overhead_tokens(*overhead),
            relevance_threshold=self._relevance_threshold,
        )
        live, lock = self._session(self._stored_id(session), format)
        with lock:
            live.conversation.update(messages)
            now, reason = time.time() if now is None else now, Reason.MANUAL if force else None
            outcome = live.prepare(policy, now=now, usage=usage, reason=reason, wait=wait, cancellation=cancellation)
        for warning in outcome.report.warnings:
            _log.warning(warning)
        return Result(apply_patches(messages, outcome.patches), outcome.plan, outcome.report)

    def _stored_id(self, session: str) -> str:
        """Programs that name no session must not search each other's archives."""
        return f"default:{self._project}" if session == "default" else str(session)

    def _live_sessions(self) -> list[LiveSession]:
        with self._sessions_lock:
            return [live for live, _ in self._sessions.values()]

    def _session(self, session: str, format: str) -> tuple[LiveSession, threading.Lock]:
        key = session, format
        with self._sessions_lock:
            entry = self._sessions.pop(key, None) or (
                LiveSession(
                    self._store, session, format_named(format), project=self._project, summarizer=self._summarizer
                ),
                threading.Lock(),
            )
            self._sessions[key] = entry
            if len(self._sessions) > _SESSIONS_IN_MEMORY:
                _, (forgotten, _) = self._sessions.popitem(last=False)
                forgotten.cancel_summaries()
            return entry
