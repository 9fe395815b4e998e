"""The library's front door."""

import json
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
    ) -> None:
        if window is not None and (not isinstance(window, int) or window <= 0):
            raise InvalidInput(f"The window must be a positive number of tokens, not {window!r}.")
        if cache_ttl is not None and not (isinstance(cache_ttl, int | float) and cache_ttl >= 0):
            raise InvalidInput(f"cache_ttl must be a number of seconds, or None, not {cache_ttl!r}.")
        self._model = model
        self._window = window or (window_of(model) if model else None)
        self._preset = preset if isinstance(preset, Preset) else preset_named(preset)
        self._cache_ttl = cache_ttl
        self._store = Store(home)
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
    ) -> Result:
        """Turn the whole raw history into the messages to send.

        `system` and `tools` are the request's, in any JSON shape, and only count towards its size.
        `usage` is the input count, cached tokens too, that the provider reported for this session's last request.
        `force` compacts now, to at most a quarter of the present size.
        """
        if not isinstance(messages, list | tuple):
            raise InvalidInput(f"messages must be a list of {format} messages, not {type(messages).__name__}.")
        policy = Policy(
            window=self._window or window_of(None),
            preset=self._preset,
            model=self._model,
            cache_ttl=self._cache_ttl,
            overhead=overhead_tokens(system, tools),
        )
        live, lock = self._session(str(session), format)
        with lock:
            live.conversation.update(messages)
            now = time.time() if now is None else now
            outcome = live.prepare(policy, now=now, usage=usage, reason=Reason.MANUAL if force else None)
        for warning in outcome.report.warnings:
            _log.warning(warning)
        return Result(apply_patches(messages, outcome.patches), outcome.plan, outcome.report)

    def recall(self, ref: str, *, start_line: int | None = None, end_line: int | None = None) -> str:
        """The exact text behind a ref, or some of its lines. A picture's ref gives a data URL."""
        return recall.line_range(self._store.archive.text(ref), start_line, end_line)

    def search(self, text: str, *, session: str | None = None, limit: int = 10) -> list[Hit]:
        """Archived content with these words or this exact string, best first: one session's, else this project's."""
        project = None if session else os.getcwd()  # noqa: PTH109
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
        return recall.answer_tool_call(self._store, dict(arguments), session=session)[0]

    def _session(self, session: str, format: str) -> tuple[LiveSession, threading.Lock]:
        key = session, format
        with self._sessions_lock:
            entry = self._sessions.pop(key, None) or (
                LiveSession(self._store, session, format_named(format)),
                threading.Lock(),
            )
            self._sessions[key] = entry
            if len(self._sessions) > _SESSIONS_IN_MEMORY:
                self._sessions.popitem(last=False)
            return entry
