"""Decides what goes upstream in place of a request. It blocks, and it never raises."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from msgspec import Raw

from better_compact.core.host_state import SERVICE_RECALL_HINT, HostState, Overflow
from better_compact.core.ladder.attachments import attachments_of
from better_compact.core.options import PRESETS, Options
from better_compact.core.plan import Plan, sizes_under
from better_compact.core.policy import Reason
from better_compact.core.prices import SHORT_TTL
from better_compact.core.rules import Payload, Rule
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.learned_policy import trigger_of
from better_compact.engine.report import Report
from better_compact.formats import Format, caching, repeats
from better_compact.formats.answers import UsageReader
from better_compact.formats.detection import format_named
from better_compact.formats.http import Api, RequestBody, Splicer, parse
from better_compact.formats.model_table import UNKNOWN_WINDOW, is_assumed, known_window
from better_compact.formats.models import family_of, usual_cache_ttl
from better_compact.formats.refusals import Refusal, StaleThinking, TooLong, TooManyBytes, rule_shown_by
from better_compact.hosts import ProxyClient, all_hosts
from better_compact.proxy.codings import Unpacker
from better_compact.proxy.console import Console
from better_compact.proxy.conversations import Conversations, Reading, Tracked, session_named_in
from better_compact.proxy.handover import Repeater
from better_compact.settings import SettingsSource
from better_compact.store import Store
from better_compact.store.folder import FolderStore
from better_compact.store.leases import hold
from better_compact.summaries.exchange import SummaryReply, SummaryRequest

MAX_BODY = 64 * 2**20

_LONG_WINDOW = 1_000_000
_MOST_MODELS = 1_000
_ONE_STEP = 12_000
"""An agent that summarizes by itself counts the newest results before the proxy sees them.

A small window cannot spare that much.
"""

_format_named = lru_cache(format_named)


@dataclass(frozen=True, kw_only=True)
class ProxyOptions:
    """Each wins over the settings and over what is known of the model."""

    window: int | None = None
    preset: str | None = None
    max_tokens: int | None = None
    cache_ttl: float | None = None
    shadow: bool = False
    json_logs: bool = False
    store: str | None = field(default=None, repr=False)
    """A URL, which may hold a password."""
    project: str
    workspace: Path | None = None
    """The folder of the one agent that this proxy was started for, if there is one."""


@dataclass(eq=False)
class Turn:
    """One request for a reply, with the whole history in it."""

    body: RequestBody
    size: int
    client: ProxyClient
    format: Format
    has_long_window: bool
    is_subscription: bool
    reading: Reading
    repeater: Repeater | None
    tracked: Tracked | None = None
    number: int = 0
    """Its place among its conversation's requests."""
    report: Report | None = None
    plan: Plan | None = None
    rewritten: bytes | None = None
    """What to send, where that is not what came."""
    observed: tuple[caching.Counted | None, bool] = None, False


class Rewriter:
    def __init__(
        self, store: Store, settings: SettingsSource, options: ProxyOptions, console: Console, upstream_host: str = ""
    ) -> None:
        self._conversations = Conversations(store, options.project, console.warnings, options.workspace)
        self._store, self._settings, self._flags, self._console = store, settings, options, console
        self._hosts = all_hosts()
        self._overflows: dict[tuple[str | None, bool], Overflow] = {}
        """The latest refusal that named a model's limit. A new conversation is told of it, and is spared its own."""
        self._learned_rules: dict[str | None, Rule] = {}
        # It serves its own models under Claude's names too.
        self._is_deepseek = f".{upstream_host}".endswith(".deepseek.com")

    def begin(self, api: Api, data: bytes, headers: Mapping[str, str], repeater: Repeater | None = None) -> Turn | None:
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
            betas = f"{headers.get('anthropic-beta')} {body.field('anthropic_beta')}"
            turn = Turn(body, len(data), client, format, "context-1m" in betas, "oauth-" in betas, reading, repeater)
            options, state = self._options(), self._state(turn)
            # Titles and other single questions leave nothing in the store. No token is shorter than a byte.
            if any(entry.is_reply for entry in reading.entries) or turn.size > trigger_of(options, state):
                self._prepare(turn, options, state, None)
        return turn

    def answer_refusal(self, turn: Turn, refusal: Refusal) -> bool:
        """Plan again. True if there is now something else to send."""
        refused = turn.rewritten
        with self._failing_open():
            if self._flags.shadow:
                return False
            if (rule := rule_shown_by(refusal)) and len(self._learned_rules) < _MOST_MODELS:
                self._learned_rules[turn.body.model] = rule | self._learned_rules.get(turn.body.model, Rule.NONE)
            overflow = _overflow(turn, refusal)
            if overflow and overflow.window and len(self._overflows) < _MOST_MODELS:
                self._overflows[turn.body.model, turn.has_long_window] = overflow
            options, state = self._options(), self._state(turn)
            if isinstance(refusal, Rule):
                self._prepare(turn, options, state, None)
            elif isinstance(refusal, StaleThinking):
                if options.automatic or turn.plan:
                    self._prepare(turn, options, state, Reason.HISTORY_CHANGE)
            elif options.automatic:
                if payload := _payload(turn, refusal):
                    self._prepare(turn, options, replace(state, payload=payload), Reason.PAYLOAD)
                if turn.rewritten == refused:
                    self._prepare(turn, options, replace(state, overflow=overflow), Reason.OVERFLOW)
        return turn.rewritten != refused

    def observe(self, turn: Turn, usage: UsageReader) -> None:
        """A figure counts only while its request is the conversation's latest."""
        if turn.tracked and turn.report and turn.tracked.requests == turn.number:
            shadow, counted = self._flags.shadow, usage.counted or caching.Counted()
            turn.tracked.counts.add(counted)
            # In shadow the provider counted the raw history.
            share = turn.report.tokens_after / max(turn.report.raw_tokens, 1) if shadow else 1
            turn.tracked.observe(round(counted.input_tokens * share), overflowed=usage.too_long and not shadow)

    def note_refusal(self, turn: Turn) -> None:
        if turn.tracked and turn.tracked.requests == turn.number:
            turn.tracked.observe(None, refused=True)
        if turn.report:
            self._console.take_back(turn.report)
            turn.report = None

    def _prepare(self, turn: Turn, options: Options, state: HostState, reason: Reason | None) -> None:
        if not turn.reading.entries:
            return
        session = turn.tracked or self._conversations.find(turn.format, turn.client.session, turn.reading, turn.size)
        with session.lock:
            if turn.report:
                self._console.take_back(turn.report)
            turn.tracked, turn.report = session, None
            turn.number = session.requests = session.requests + 1
            if isinstance(self._store, FolderStore) and (lease := turn.client.lease(session.id)):
                with self._failing_open(session.id):
                    hold(self._store, lease)
            session.configure(options)
            session.conversation.update(turn.reading.messages, owned=True)
            # The cache holds the last request's instructions and tools, and this one may have others.
            last, session.fields = replace(turn.body, fields=session.fields or turn.body.fields), _fields_of(turn.body)
            repeater = None if self._flags.shadow else turn.repeater
            outcome = session.prepare(
                self._with_its_cache(state, session, turn.body, last),
                reason,
                own_model=partial(self._ask_for_a_note, repeater, session, last) if repeater else None,
                cancellation=repeater.cancellation if repeater else None,
            )
            with self._failing_open(session.id):
                turn.report = outcome.checked().report
            turn.plan = outcome.plan
            # A repair could answer a call whose result lies among the unread messages.
            if not (self._flags.shadow or (turn.reading.fault and outcome.plan is None)):
                turn.rewritten = session.splicer.splice(turn.body, session.conversation.messages, outcome.patches)
        if turn.report:
            self._console.record(session.id, turn.report)

    def _with_its_cache(self, state: HostState, session: Tracked, body: RequestBody, last: RequestBody) -> HostState:
        """`last` is the request that would be repeated for a note."""
        why_no_note = _why_not_repeatable(*(bytes(last.fields.get(name, b"null")) for name in repeats.FIELDS))
        # A gateway can set markers that the client did not.
        if self._is_deepseek or session.counts.show_a_cache:
            return replace(state, why_no_note=why_no_note)
        # A name that does not tell its maker may be Claude's. That is reason enough to spare a note, but not to cut.
        is_claude = caching.caches_only_on_request(body.model)
        may_be_claude = is_claude or (body.api.format == "anthropic" and not family_of(body.model))
        if may_be_claude and not last.marks_its_history:
            return replace(state, why_no_note=caching.NOT_MARKED, has_cache=not is_claude or body.marks_its_history)
        return replace(state, why_no_note=why_no_note)

    def _ask_for_a_note(
        self, repeater: Repeater, session: Tracked, last: RequestBody, request: SummaryRequest
    ) -> SummaryReply:
        self._console.say(f"{session.id}: the model is writing its hand-over note", "note", session=session.id)
        messages = session.conversation.messages
        read = replace(last, history=last.history[: len(messages)])
        body = Splicer().splice(read, messages, dict(request.patches or {}))
        return repeater.ask(body or b"", request.cancellation)

    def _client(self, api: Api, headers: Mapping[str, str]) -> ProxyClient:
        known = (host.proxy_client(api.format, headers) for host in self._hosts)
        client = next(filter(None, known), ProxyClient(api.format))
        return client._replace(session=session_named_in(headers) or client.session)

    def _options(self) -> Options:
        loaded, flags = self._settings.load(), self._flags
        for problem in loaded.problems:
            self._console.warn_once(problem)
        options = loaded.settings.options
        options = replace(options, preset=PRESETS[flags.preset]) if flags.preset else options
        options = replace(options, max_tokens=flags.max_tokens) if flags.max_tokens else options
        return options if flags.cache_ttl is None else replace(options, cuts_when_cold=True)

    def _state(self, turn: Turn) -> HostState:
        body, model, flags = turn.body, turn.body.model, self._flags
        stated = flags.window or (_LONG_WINDOW if turn.has_long_window else 0)
        window = stated or known_window(model) or UNKNOWN_WINDOW
        threshold = turn.client.threshold(model, stated)
        if window == UNKNOWN_WINDOW and threshold is None:
            self._console.warn_once(
                f"The window of model {model!r} is not known, so it is compacted only once the provider refuses a "
                "request. Start the proxy with --window TOKENS."
            )
        if not stated and is_assumed(model):
            self._console.warn_once(
                f"The window of model {model!r} is assumed to be {window:,} tokens, as its nearest relative's is. "
                "If that is wrong, start the proxy with --window TOKENS."
            )
        usual = usual_cache_ttl("deepseek" if self._is_deepseek else model)
        lifetime = usual if self._is_deepseek else body.cache_lifetime
        # The person's setting stands in for what is usual, and not for what a request asks for.
        lifetime = (lifetime in (usual, SHORT_TTL) and self._options().cache_ttl) or lifetime
        known = Rule.REASONING_STAYS_WITH_REPLY if self._is_deepseek else Rule.NONE
        return HostState(
            window=window,
            model=model,
            now=time.time(),
            overhead=sum(_tokens_in(bytes(piece)) for piece in body.overhead),
            threshold=threshold and threshold - min(_ONE_STEP, threshold // 6),
            cache_ttl=lifetime if flags.cache_ttl is None else flags.cache_ttl,
            overflow=self._overflows.get((model, turn.has_long_window)),
            speed=body.speed,
            subscription=turn.is_subscription,
            learned_rules=known | self._learned_rules.get(model, Rule.NONE),
            recall_hint=SERVICE_RECALL_HINT if flags.store else turn.client.recall_hint,
        )

    @contextmanager
    def _failing_open(self, session: str = "") -> Iterator[None]:
        with self._console.warnings.surviving(session):
            yield
        self._console.warn()


def _overflow(turn: Turn, refusal: Refusal) -> Overflow | None:
    if not isinstance(refusal, TooLong):
        return None
    return Overflow(refusal.window, turn.body.reply_tokens if refusal.counts_reply else 0)


def _payload(turn: Turn, refusal: Refusal) -> Payload | None:
    """What to free of pictures and documents. None where the text is what is too large."""
    if not isinstance(refusal, TooManyBytes):
        return refusal if isinstance(refusal, Payload) else None
    size = len(turn.rewritten) if turn.rewritten else turn.size
    limit = refusal.limit if refusal.limit and refusal.limit < size else size // 2
    if session := turn.tracked:
        with session.lock:
            history = session.conversation.history
            sizes = zip(history.items, sizes_under(history, turn.plan), strict=True)
            held = sum(len(each.data) for item, left in sizes if left == item.tokens for each in attachments_of(item))
        if held < size - limit:
            return None
    return Payload(surplus=size - limit, margin=limit // 2 if limit == refusal.limit else 0)


def _fields_of(body: RequestBody) -> dict[str, Raw]:
    """All but the history. They are copies, since a piece keeps its whole body in memory."""
    return {name: Raw(b"[]") if name == body.api.history_key else piece.copy() for name, piece in body.fields.items()}


@lru_cache(maxsize=16)
def _why_not_repeatable(*pieces: bytes) -> str:
    return repeats.why_not_repeatable(dict(zip(repeats.FIELDS, map(json.loads, pieces), strict=True)))


@lru_cache(maxsize=16)
def _tokens_in(piece: bytes) -> int:
    return overhead_tokens(parse(Raw(piece)))
