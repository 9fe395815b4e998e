"""Decides what goes upstream in place of a request. It blocks, and it never raises."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec import Raw

from better_compact.core.policy import PRESETS, HostState, Options, Policy, Reason
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.status import Report
from better_compact.formats import format_named
from better_compact.formats.base import Format
from better_compact.formats.http import Api, Refusal, RequestBody, UsageReader, parse
from better_compact.formats.models import UNKNOWN_WINDOW, binds_reasoning, known_window, usual_cache_ttl
from better_compact.hosts import ProxyClient, all_hosts
from better_compact.proxy.codings import Unpacker
from better_compact.proxy.console import Console
from better_compact.proxy.conversations import Conversations, Reading, Tracked
from better_compact.settings import SettingsSource
from better_compact.store import Store

MAX_BODY = 64 * 2**20

_LONG_WINDOW = 1_000_000
_MOST_MODELS = 1_000
_ONE_STEP = 12_000
"""An agent that summarizes by itself counts the newest results before the proxy sees them."""
_SESSION_HEADERS = ("x-better-compact-session", "thread-id")
_UNFIT_FOR_A_NAME = re.compile(r"[^A-Za-z0-9_.:-]")

_format_named = lru_cache(format_named)


@dataclass(frozen=True, kw_only=True)
class ProxyOptions:
    """Each wins over the settings and over what is known of the model."""

    window: int | None = None
    preset: str | None = None
    cache_ttl: float | None = None
    shadow: bool = False
    project: str


@dataclass(eq=False)
class Turn:
    """One request for a reply, with the whole history in it."""

    body: RequestBody
    size: int
    client: ProxyClient
    format: Format
    has_long_window: bool
    reading: Reading
    tracked: Tracked | None = None
    number: int = 0
    """Its place among its conversation's requests."""
    report: Report | None = None
    rewritten: bytes | None = None
    """What to send, where that is not what came."""


class Rewriter:
    def __init__(self, store: Store, settings: SettingsSource, options: ProxyOptions, console: Console) -> None:
        self._conversations = Conversations(store, options.project, console.warnings)
        self._settings, self._flags, self._console = settings, options, console
        self._hosts = all_hosts()
        self._learned_windows: dict[tuple[str | None, bool], int] = {}

    def begin(self, api: Api, data: bytes, headers: Mapping[str, str]) -> Turn | None:
        """None for a request that is not ours to change."""
        turn = None
        with self._failing_open():
            data = Unpacker(headers.get("content-encoding"), MAX_BODY)(data)
            if (body := RequestBody.split(api, data)) is None:
                return None
            client = self._client(api, headers)
            format = _format_named(client.format)
            reading = self._conversations.read(format, body.history)
            if reading.fault:
                self._console.warn_once(f"{reading.fault} From there on, messages go out unchanged.", api.format)
            turn = Turn(body, len(data), client, format, "context-1m" in headers.get("anthropic-beta", ""), reading)
            options, state = self._options(), self._state(turn)
            # Titles and other single questions leave nothing in the store. No token is shorter than a byte.
            if any(entry.is_reply for entry in reading.entries) or turn.size > Policy(options, state).trigger:
                self._prepare(turn, options, state, None)
        return turn

    def answer_refusal(self, turn: Turn, refusal: Refusal) -> bool:
        """Plan again. True if there is now something else to send."""
        refused = turn.rewritten
        with self._failing_open():
            if self._flags.shadow:
                return False
            if refusal.window:
                self._learn_window(turn, refusal.window)
            if refusal.too_long and not refusal.in_bytes and self._state(turn).window == UNKNOWN_WINDOW and turn.report:
                self._learn_window(turn, turn.report.tokens_after)
            options, state = self._options(), self._state(turn)
            if options.automatic and (refusal.too_long or binds_reasoning(state.model)):
                self._prepare(turn, options, state, Reason.OVERFLOW if refusal.too_long else Reason.HISTORY_CHANGE)
        return turn.rewritten != refused

    def observe(self, turn: Turn, usage: UsageReader) -> None:
        """Does not block. A figure counts only while its request is the conversation's latest."""
        if turn.tracked and turn.report and turn.tracked.requests == turn.number:
            shadow = self._flags.shadow
            # In shadow the provider counted the raw history.
            share = turn.report.tokens_after / max(turn.report.raw_tokens, 1) if shadow else 1
            turn.tracked.observe(round((usage.input_tokens or 0) * share), overflowed=usage.too_long and not shadow)

    def _prepare(self, turn: Turn, options: Options, state: HostState, reason: Reason | None) -> None:
        if not turn.reading.entries:
            return
        session = turn.tracked or self._conversations.find(turn.format, turn.client.session, turn.reading, turn.size)
        with session.lock:
            turn.tracked, turn.report, session.options = session, None, options
            turn.number = session.requests = session.requests + 1
            session.update(turn.reading.messages, owned=True)
            with self._failing_open(session.id):
                turn.report = session.prepare(state, reason).report
            # A repair could answer a call whose result lies among the unread messages.
            if not (self._flags.shadow or (turn.reading.fault and session.plan is None)):
                turn.rewritten = session.splicer.splice(turn.body, session.conversation.messages, session.patches())
        if turn.report:
            self._console.record(session.id, turn.report)

    def _client(self, api: Api, headers: Mapping[str, str]) -> ProxyClient:
        known = (host.proxy_client(api.format, headers) for host in self._hosts)
        client = next(filter(None, known), ProxyClient(api.format))
        session = next(filter(None, map(headers.get, _SESSION_HEADERS)), client.session)
        return client._replace(session=_UNFIT_FOR_A_NAME.sub("_", session[:100]))

    def _options(self) -> Options:
        loaded, flags = self._settings.load(), self._flags
        for problem in loaded.problems:
            self._console.warn_once(problem)
        options = loaded.settings.options
        options = replace(options, preset=PRESETS[flags.preset]) if flags.preset else options
        return options if flags.cache_ttl is None else replace(options, cuts_when_cold=True)

    def _state(self, turn: Turn) -> HostState:
        body, model, flags = turn.body, turn.body.model, self._flags
        stated = flags.window or (_LONG_WINDOW if turn.has_long_window else 0)
        learned = self._learned_windows.get((model, turn.has_long_window), UNKNOWN_WINDOW)
        window = min(stated or known_window(model) or UNKNOWN_WINDOW, learned)
        threshold = turn.client.threshold(model, stated)
        if window == UNKNOWN_WINDOW and threshold is None:
            self._console.warn_once(
                f"The window of model {model!r} is not known, so it is compacted only once the provider refuses a "
                "request. Start the proxy with --window TOKENS."
            )
        return HostState(
            window=window,
            model=model,
            now=time.time(),
            overhead=sum(_tokens_in(bytes(piece)) for piece in body.overhead),
            threshold=threshold and threshold - _ONE_STEP,
            cache_ttl=body.cache_lifetime or usual_cache_ttl(model) if flags.cache_ttl is None else flags.cache_ttl,
            way_back=turn.client.way_back,
        )

    def _learn_window(self, turn: Turn, window: int) -> None:
        if len(self._learned_windows) < _MOST_MODELS:
            self._learned_windows[turn.body.model, turn.has_long_window] = window

    @contextmanager
    def _failing_open(self, session: str = "") -> Iterator[None]:
        with self._console.warnings.surviving(session):
            yield
        self._console.warn()


@lru_cache(maxsize=16)
def _tokens_in(piece: bytes) -> int:
    return overhead_tokens(parse(Raw(piece)))
