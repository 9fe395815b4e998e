"""The library's front door."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from better_compact.core.host_state import SERVICE_RECALL_HINT, HostState
from better_compact.core.options import (
    LEAST_MAX_TOKENS,
    MOST_KEPT_PATTERNS,
    Options,
    Preset,
    are_patterns,
    preset_named,
)
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.core.tokens import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.cutting import ModelUse
from better_compact.engine.own_model import OwnModel, as_transport, off_the_loop
from better_compact.engine.report import Report
from better_compact.engine.session import Session
from better_compact.engine.session_cache import SessionCache
from better_compact.engine.workspace import folder_at
from better_compact.errors import InvalidInput, StoreError
from better_compact.formats import Format, apply_patches, caching
from better_compact.formats.detection import format_named
from better_compact.formats.model_table import window_of
from better_compact.store import EVERYWHERE, Hits, open_store
from better_compact.store.erasing import conversations_of, erase
from better_compact.store.ids import could_be_a_folders, folder_id, given_id, stored_id
from better_compact.store.lineage import take_over_old_default
from better_compact.summaries.exchange import Cancellation, Transport
from better_compact.summaries.jobs import check_wait
from better_compact.summaries.relevance import checked_threshold, is_threshold
from better_compact.summaries.summarizer import Summarizer, as_summarizer

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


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
        workspace: str | os.PathLike[str] | None = None,
        summarizer: Summarizer | Transport | None = None,
        relevance_threshold: float | None = None,
        offer_recall: bool = False,
        strict: bool = False,
        on_report: Callable[[Report], object] | None = None,
        handover: bool | OwnModel = True,
        cache_read_weight: float | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        """No summary is written without a `summarizer`. A `relevance_threshold` turns relevance filtering on.

        `handover` sends messages as the loop's own requests are sent, and gives the answer's text. It is asked
        for a note before a warm cut. A framework needs none, and False turns the note off.
        `cache_read_weight` is what a cached token counts for beside a new one, in place of its price.
        `keep` has patterns for the tools and the paths whose results stay through a cut.
        `store` is a postgresql:// URL, in place of the folder `home`.
        `workspace` is the folder that the agent works in. At a cut, what it has seen of files there is checked.
        If `strict`, a request that would go out over the window raises. `on_report` is called for every request.
        """
        if not (on_report is None or callable(on_report)):
            raise InvalidInput(f"on_report must be a function that takes a Report, not {on_report!r}.")
        if not (isinstance(handover, bool) or callable(handover)):
            raise InvalidInput(f"handover must be True, False or a function that takes messages, not {handover!r}.")
        if not (cache_read_weight is None or is_threshold(cache_read_weight)):
            raise InvalidInput(f"cache_read_weight must be a number from 0 to 1, or None, not {cache_read_weight!r}.")
        if not are_patterns(keep):
            raise InvalidInput(f"keep must be a list of up to {MOST_KEPT_PATTERNS} tools or paths, not {keep!r}.")
        self._on_report = on_report
        self._own_model = None if isinstance(handover, bool) else handover
        self._options = options_from(window, preset, cache_ttl, relevance_threshold, max_tokens)
        self._options = replace(
            self._options,
            strict=strict,
            handover=bool(handover),
            cache_read_weight=cache_read_weight,
            offers=offer_recall,
            keep=tuple(keep),
        )
        self._model = model
        self._workspace = folder_at(workspace, is_confined=True) if isinstance(workspace, str | os.PathLike) else None
        if workspace is not None and self._workspace is None:
            raise InvalidInput(f"workspace must be a folder that exists, or None, not {workspace!r}.")
        self._summarizer = as_summarizer(summarizer)
        self._window = window or (window_of(model) if model else None)
        self._store = open_store(home, store)
        self._project = os.getcwd()  # noqa: PTH109
        self._sessions = SessionCache[Session]()
        self._may_have_an_old_default = True

    def prepare(
        self,
        messages: Sequence[Any],
        session: str | None = None,
        format: str = "anthropic",
        now: float | None = None,
        *,
        system: object = None,
        tools: object = None,
        usage: object = None,
        force: bool = False,
        overflow: bool = False,
        wait: float = 0,
        handover: OwnModel | None = None,
    ) -> Result:
        """Turn the whole raw history into the messages to send.

        `system` and `tools` are the request's, in any JSON shape, and only count towards its size.
        `usage` is that of the provider's answer to this session's last request, or only its whole input count.
        `force` compacts now, to at most a quarter of the present size.
        `overflow` says that the provider refused the last request as too long.
        `handover` stands in for the constructor's, for a loop whose system prompt or tools differ by session.
        A new plan waits up to `wait` seconds for its summaries. Later ones wait for the next plan or a cold cache.
        """
        return self._prepare(
            messages,
            session,
            format,
            now,
            (system, tools),
            usage,
            _reason(force, overflow),
            ModelUse(_repeating(handover or self._own_model, messages), wait),
        )

    async def aprepare(
        self,
        messages: Sequence[Any],
        session: str | None = None,
        format: str = "anthropic",
        now: float | None = None,
        *,
        system: object = None,
        tools: object = None,
        usage: object = None,
        force: bool = False,
        overflow: bool = False,
        wait: float = 0,
        handover: OwnModel | None = None,
    ) -> Result:
        """`prepare`, without blocking the event loop. Cancelling it aborts the calls that it waits for."""
        import asyncio

        loop = asyncio.get_running_loop()
        if self._summarizer:
            self._summarizer.caller.loop = loop
        # Other tasks may append to the list meanwhile.
        snapshot = list(messages) if isinstance(messages, list) else messages
        cancellation = Cancellation()
        models = ModelUse(_repeating(handover or self._own_model, snapshot, loop), wait, cancellation)
        arguments = snapshot, session, format, now, (system, tools), usage, _reason(force, overflow), models
        return await off_the_loop(partial(self._prepare, *arguments), cancellation)

    def wait_for_summaries(self, timeout: float | None = None) -> bool:
        """Block until no summary is being written, as before a short-lived process ends. False after `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return all(each.side_work.wait(max(deadline - time.monotonic(), 0)) for each in self._sessions)

    def close(self) -> None:
        """Abort the summaries that are being written, and hang up on the store's server. It can be used again."""
        for session in self._sessions:
            session.side_work.cancel()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of an agent shares its compactor, as threads do."""
        return self

    def recall(
        self, ref: str, *, session: str | None = None, start_line: int | None = None, end_line: int | None = None
    ) -> str:
        """The exact text behind a ref, or some of its lines. A picture's ref gives a data URL.

        With no `session` this is the owner's view, of the whole store. Give one for a ref that a user has sent.
        """
        scope = EVERYWHERE if session is None else self._store.scope(self._stored_id(session))
        return recall.line_range(self._store.archive.text(ref, scope), start_line, end_line)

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

    def erase(self, session: str | None) -> list[str]:
        """Remove all that is stored and held of the session with exactly this id. It is safe to repeat.

        None stands for this folder's conversation with no name.
        Returns the ids of its forks. Each keeps a copy of what came before the fork, until it is erased too.
        """
        id = self._stored_id(session)
        # A fork that has no name is returned under the id that we gave it. A session that took that name comes first.
        if could_be_a_folders(str(session)) and not self._store.scope(id):
            id = str(session)
        ids = conversations_of(self._store, id)
        with self._sessions.without(ids):
            forks = filter(None, map(self._store.sessions.get, erase(self._store, ids).forks))
        return list(dict.fromkeys(given_id(fork.id if fork.trunk is None else fork.trunk) for fork in forks))

    def pin(self, ref_or_file: str, *, session: str | None = None) -> None:
        """Keep a ref's text, or a file as it stands, in this session's view through every cut."""
        self._pin(ref_or_file, session, keep=True)

    def unpin(self, ref_or_file: str, *, session: str | None = None) -> None:
        self._pin(ref_or_file, session, keep=False)

    def _pin(self, name: str, session: str | None, *, keep: bool) -> None:
        id = self._stored_id(session)
        held = next((each for each in self._sessions if each.id == id), None)
        held = held or Session(self._store, id, format_named("anthropic"), project=self._project)
        with held.lock:
            held.controls.pin(name, keep=keep)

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

        With no `session` that is the one with no name. A program that has none, and has prepared just one session
        here, may leave it out for a ref.
        """
        id, prepared = self._stored_id(session), {each.id for each in self._sessions}
        is_implied = session is None and len(prepared) == 1 and recall.refs_asked_for(arguments)
        with suppress(StoreError):
            if is_implied and not self._store.sessions.last_request(id):
                id = prepared.pop()
        return recall.answer_tool_call(self._store, arguments, session=id)[0]

    def _prepare(
        self,
        messages: Sequence[Any],
        session: str | None,
        format: str,
        now: float | None,
        overhead: tuple[object, object],
        usage: object,
        reason: Reason | None,
        models: ModelUse,
    ) -> Result:
        if not isinstance(messages, list | tuple):
            raise InvalidInput(f"messages must be a list of {format} messages, not {type(messages).__name__}.")
        check_wait(models.wait)
        counted = _counted_in(usage)
        host = HostState(
            window=self._window or window_of(None),
            model=self._model,
            now=time.time() if now is None else now,
            overhead=overhead_tokens(*overhead),
            usage=usage if isinstance(usage, int) else counted and counted.input_tokens,
            cache_ttl=counted.lifetime if counted and self._options.cache_ttl is None else None,
            why_no_note="" if models.own else "the program gave no `handover` function",
            recall_hint=SERVICE_RECALL_HINT,
        )
        held = self._session(self._stored_id(session), format_named(format))
        with held.lock:
            held.conversation.update(messages)
            held.counts.add(counted)
            host = replace(host, has_cache=caching.has_cache(self._model, held.counts.newest_first))
            outcome = held.prepare(
                host, reason, own_model=models.own, wait=models.wait, cancellation=models.cancellation
            ).checked()
            outgoing = apply_patches(messages, outcome.patches)
        for warning in outcome.report.warnings:
            _log.warning(warning)
        return Result(outgoing, outcome.plan, outcome.report)

    def _stored_id(self, session: str | None) -> str:
        """Programs in different folders that name no session must not search each other's archives."""
        id = folder_id(self._project) if session is None else stored_id(session)
        if session in (None, "default") and self._may_have_an_old_default:
            with suppress(StoreError):
                take_over_old_default(self._store, id, self._project)
                self._may_have_an_old_default = False
        return id

    def _session(self, id: str, format: Format, trunk: str | None = None) -> Session:
        def make() -> Session:
            chosen, summarizer = self._options, self._summarizer
            return Session(
                self._store,
                id,
                format,
                trunk=trunk,
                options=chosen,
                project=self._project,
                workspace=self._workspace,
                summarizer=summarizer,
                on_report=self._on_report,
            )

        return self._sessions.get((id, format.name), make)


def _repeating(
    own_model: OwnModel | None, messages: Sequence[Any], loop: "AbstractEventLoop | None" = None
) -> Transport | None:
    if own_model is None:
        return None
    return as_transport(lambda patches: own_model(apply_patches(messages, patches)), loop)


def _counted_in(usage: Any) -> caching.Counted | None:
    """A bare count does not tell what was cached."""
    if usage is None or isinstance(usage, int):
        return None
    try:
        return caching.Counted.of(usage.model_dump() if hasattr(usage, "model_dump") else usage)
    except (AttributeError, TypeError):
        raise InvalidInput(f"usage must be an answer's `usage`, a number of tokens or None, not {usage!r}.") from None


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
