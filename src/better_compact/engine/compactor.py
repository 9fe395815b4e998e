"""The library's front door."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from better_compact.core.plan import Plan
from better_compact.core.policy import (
    LEAST_MAX_TOKENS,
    SERVICE_WAY_BACK,
    HostState,
    Options,
    Preset,
    Reason,
    preset_named,
)
from better_compact.core.text import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.session import Session, SessionCache
from better_compact.engine.status import Report
from better_compact.engine.summarizing import window_of_side_model
from better_compact.errors import InvalidInput
from better_compact.formats import Format, apply_patches, format_named, read_wire
from better_compact.formats.models import window_of
from better_compact.store import Hits, open_store
from better_compact.store.lineage import conversations_of, erase
from better_compact.summaries import relevance
from better_compact.summaries.exchange import Cancellation, Spending, Transport
from better_compact.summaries.relevance import checked_threshold, groups_of, present_task, text_of
from better_compact.summaries.summarizer import Asker, SpendingTotal, Summarizer, as_summarizer, check_wait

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
        preset: str | Preset = "auto",
        max_tokens: int | None = None,
        cache_ttl: float | None = None,
        home: str | os.PathLike[str] | None = None,
        store: str | None = None,
        summarizer: Summarizer | Transport | None = None,
        relevance_threshold: float | None = None,
        offer_recall: bool = False,
        strict: bool = False,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        """No model is called without a `summarizer`. A `relevance_threshold` turns relevance filtering on.

        `store` is a postgresql:// URL, in place of the folder `home`.
        If `strict`, a request that would go out over the window raises. `on_report` is called for every request.
        """
        if not (on_report is None or callable(on_report)):
            raise InvalidInput(f"on_report must be a function that takes a Report, not {on_report!r}.")
        self._on_report = on_report
        self._options = options_from(window, preset, cache_ttl, relevance_threshold, max_tokens)
        self._options = replace(self._options, strict=strict, offers=offer_recall)
        self._model = model
        self._summarizer = as_summarizer(summarizer)
        self._window = window or (window_of(model) if model else None)
        self._store = open_store(home, store)
        self._project = os.getcwd()  # noqa: PTH109
        self._sessions = SessionCache[Session]()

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
        overflow: bool = False,
        wait: float = 0,
    ) -> Result:
        """Turn the whole raw history into the messages to send.

        `system` and `tools` are the request's, in any JSON shape, and only count towards its size.
        `usage` is the input count, cached tokens too, that the provider reported for this session's last request.
        `force` compacts now, to at most a quarter of the present size.
        `overflow` says that the provider refused the last request as too long.
        A new plan waits up to `wait` seconds for its summaries. Later ones wait for the next plan or a cold cache.
        """
        return self._prepare(
            messages, session, format, now, (system, tools), usage, _reason(force, overflow), wait, None
        )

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
        overflow: bool = False,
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
                self._prepare,
                snapshot,
                session,
                format,
                now,
                (system, tools),
                usage,
                _reason(force, overflow),
                wait,
                cancellation,
            )
        finally:
            cancellation.cancel()

    def wait_for_summaries(self, timeout: float | None = None) -> bool:
        """Block until no summary is being written, as before a short-lived process ends. False after `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return all(each.wait_for_summaries(max(deadline - time.monotonic(), 0)) for each in self._sessions)

    def close(self) -> None:
        """Abort the summaries that are being written, and hang up on the store's server. It can be used again."""
        for session in self._sessions:
            session.cancel_summaries()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of an agent shares its compactor, as threads do."""
        return self

    def recall(self, ref: str, *, start_line: int | None = None, end_line: int | None = None) -> str:
        """The exact text behind a ref, or some of its lines. A picture's ref gives a data URL."""
        return recall.line_range(self._store.archive.text(ref), start_line, end_line)

    def search(
        self,
        text: str,
        *,
        session: str | None = None,
        limit: int = 10,
        file: str | os.PathLike[str] | None = None,
        tool: str | None = None,
    ) -> Hits:
        """Archived content for a question, words or an exact string, best first: one session's, else this project's.

        `file` and `tool` keep to the calls that name that file or folder, and to those of that tool.
        """
        project, session = (self._project, None) if session is None else (None, self._stored_id(session))
        return recall.search_archive(
            self._store, text, project=project, session=session, limit=limit, file=file, tool=tool
        )

    def erase(self, session: str) -> list[str]:
        """Remove all that is stored and held of the session with exactly this id. It is safe to repeat.

        Returns the ids of its forks. Each keeps a copy of what came before the fork, until it is erased too.
        """
        ids = conversations_of(self._store, self._stored_id(session))
        with self._sessions.without(ids):
            return erase(self._store, ids).forks

    def pin(self, ref_or_file: str, *, session: str = "default") -> None:
        """Keep a ref's text, or a file as it stands, in this session's view through every cut."""
        self._pin(ref_or_file, session, keep=True)

    def unpin(self, ref_or_file: str, *, session: str = "default") -> None:
        self._pin(ref_or_file, session, keep=False)

    def _pin(self, name: str, session: str, *, keep: bool) -> None:
        Session(self._store, self._stored_id(session), format_named("anthropic"), project=self._project).pin(
            name, keep=keep
        )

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

    def run_recall_tool(self, arguments: Mapping[str, Any], *, session: str | None = None) -> str:
        """Answer the model's call of the recall tool. It reaches only what this session has seen.

        With no `session` that is the default one or, for a ref, the only one that has been prepared here.
        """
        ids = {each.id for each in self._sessions} if session is None and recall.refs_asked_for(arguments) else set()
        id = ids.pop() if len(ids) == 1 else self._stored_id("default" if session is None else session)
        return recall.answer_tool_call(self._store, arguments, session=id)[0]

    def _prepare(
        self,
        messages: Sequence[Any],
        session: str,
        format: str,
        now: float | None,
        overhead: tuple[object, object],
        usage: int | None,
        reason: Reason | None,
        wait: float,
        cancellation: Cancellation | None,
    ) -> Result:
        if not isinstance(messages, list | tuple):
            raise InvalidInput(f"messages must be a list of {format} messages, not {type(messages).__name__}.")
        check_wait(wait)
        host = HostState(
            window=self._window or window_of(None),
            model=self._model,
            now=time.time() if now is None else now,
            overhead=overhead_tokens(*overhead),
            usage=usage,
            way_back=SERVICE_WAY_BACK,
        )
        held = self._session(self._stored_id(session), format_named(format))
        with held.lock:
            held.update(messages)
            outcome = held.prepare(host, reason, wait=wait, cancellation=cancellation)
            outgoing = apply_patches(messages, outcome.patches)
        for warning in outcome.report.warnings:
            _log.warning(warning)
        return Result(outgoing, outcome.plan, outcome.report)

    def _stored_id(self, session: str) -> str:
        """Programs that name no session must not search each other's archives."""
        return f"default:{self._project}" if session == "default" else str(session)

    def _session(self, id: str, format: Format) -> Session:
        def make() -> Session:
            chosen, summarizer = self._options, self._summarizer
            return Session(
                self._store,
                id,
                format,
                options=chosen,
                project=self._project,
                summarizer=summarizer,
                on_report=self._on_report,
            )

        return self._sessions.get((id, format.name), make)


def _reason(force: bool, overflow: bool) -> Reason | None:
    return Reason.OVERFLOW if overflow else Reason.MANUAL if force else None


def options_from(
    window: int | None,
    preset: str | Preset,
    cache_ttl: float | None,
    relevance_threshold: float | None = None,
    max_tokens: int | None = None,
) -> Options:
    """Checks a program's arguments."""
    if window is not None and (not isinstance(window, int) or window <= 0):
        raise InvalidInput(f"The window must be a positive number of tokens, not {window!r}.")
    if cache_ttl is not None and not (isinstance(cache_ttl, int | float) and cache_ttl >= 0):
        raise InvalidInput(f"cache_ttl must be a number of seconds, or None, not {cache_ttl!r}.")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= LEAST_MAX_TOKENS):
        raise InvalidInput(f"max_tokens must be {LEAST_MAX_TOKENS:,} tokens or more, or None, not {max_tokens!r}.")
    return Options(
        max_tokens=max_tokens,
        preset=preset if isinstance(preset, Preset) else preset_named(preset),
        cache_ttl=cache_ttl,
        relevance_threshold=None if relevance_threshold is None else checked_threshold(relevance_threshold),
    )


# Relevance filtering by itself.


class RelevanceJudge:
    """Grades text against a task: by a side model where one is given, else by shared words. It stores nothing."""

    def __init__(self, summarizer: Summarizer | Transport | None = None, *, threshold: float = 0.5) -> None:
        self._summarizer = as_summarizer(summarizer)
        self._threshold = relevance.checked_threshold(threshold)
        self._spent = SpendingTotal()

    @property
    def spending(self) -> Spending:
        return self._spent.spending

    def score(self, texts: Sequence[str], task: str) -> list[float]:
        """For each text, from 0 (unrelated) to 1. One that the side model fails to grade scores 1."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in (*texts, task)):
            raise InvalidInput("Give a list of strings to score, and the task as a string.")
        return relevance.scores(task, texts, self._asker())

    def filter(self, messages: Sequence[Any], task: str | None = None, *, format: str | None = None) -> list[Any]:
        """The messages without the groups that score below the threshold. `task` defaults to the latest prompts.

        A call stays or goes with its output. Instructions, the person's words and the latest group always stay.
        Nothing is archived, and a model that binds its reasoning to the prefix will refuse what is left of it.
        """
        history = read_wire(messages, format).history
        every = groups_of(history, range(len(history.items)))
        texts = [text_of(history, group) for group in every]
        task = present_task(history) if task is None else task
        stays = relevance.verdicts(history, every, texts, task, self._threshold, self._asker())
        gone = (history.items[index] for group, kept in zip(every, stays, strict=True) if not kept for index in group)
        places = {place.message for item in gone for place in (item.place, item.result_place) if place}
        return [message for at, message in enumerate(messages) if at not in places]

    def _asker(self) -> Asker | None:
        if self._summarizer is None:
            return None
        return Asker(
            summarizer=self._summarizer,
            window=window_of_side_model(self._summarizer),
            concurrency=Preset.summarizer_concurrency,
            memory=dict[str, str](),
            spent=self._spent,
        )
