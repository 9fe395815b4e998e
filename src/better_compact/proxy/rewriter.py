"""Decides what goes upstream in place of a request. It blocks, and it never raises."""

import json
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache

from msgspec import Raw

from better_compact.core.history import Payload, Rule
from better_compact.core.ladder.last_resort import attachments_of
from better_compact.core.ledger import SHORT_TTL
from better_compact.core.plan import sizes_under
from better_compact.core.policy import PRESETS, SERVICE_WAY_BACK, HostState, Options, Policy, Reason
from better_compact.core.text import overhead_tokens
from better_compact.engine.status import Report
from better_compact.errors import InvalidInput, Log, Warnings
from better_compact.formats import Format, format_named
from better_compact.formats.http import (
    Api,
    Refusal,
    RequestBody,
    StaleThinking,
    TooLong,
    TooManyBytes,
    UsageReader,
    parse,
)
from better_compact.formats.models import UNKNOWN_WINDOW, binds_reasoning, is_assumed, known_window, usual_cache_ttl
from better_compact.hosts import ProxyClient, all_hosts
from better_compact.proxy.conversations import Conversations, Reading, Tracked
from better_compact.settings import SettingsSource
from better_compact.store import Store
from better_compact.store.disk import zstd

# Compressed bodies. They pass as they came, and only a copy is unpacked to be read.

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_UNPACKERS: dict[str, Callable[[], Callable[[bytes, int], bytes]]] = {
    "identity": lambda: lambda data, _: data,
    "gzip": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "deflate": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "zstd": lambda: zstd.ZstdDecompressor().decompress,
}


def readable_codings(accepted: str) -> str:
    """An Accept-Encoding header, less the codings in which usage could not be read."""
    kept = [each for each in accepted.split(",") if each.partition(";")[0].strip().lower() in _UNPACKERS]
    return ",".join(kept).strip() or "identity"


class Unpacker:
    """Unpacks one body, piece by piece, up to `limit` bytes in all."""

    def __init__(self, coding: str | None, limit: int) -> None:
        self._coding = (coding or "identity").strip().lower()
        self._limit = self._room = limit
        self._unpack = _UNPACKERS[self._coding]() if self._coding in _UNPACKERS else None

    def __call__(self, piece: bytes) -> bytes:
        if self._unpack is None or self._room < 0:
            raise InvalidInput("A body is compressed in a way that cannot be read. Use gzip, deflate or zstd.")
        try:
            data = self._unpack(piece, self._room + 1)
        except (zlib.error, zstd.ZstdError, EOFError):
            raise InvalidInput(f"A body is not valid {self._coding}.") from None
        self._room -= len(data)
        if self._room < 0:
            raise InvalidInput(f"A body unpacks to more than {self._limit:,} bytes.")
        return data


# What the proxy tells the person. Nothing here is ever given a header or a URL's query.


class Console:
    def __init__(
        self, write: Callable[[str], None], *, shadow: bool = False, as_json: bool = False, log: Log | None = None
    ) -> None:
        self._write = write
        self._shadow, self._as_json = shadow, as_json
        self.warnings = Warnings(log)
        self._lock = threading.Lock()
        self._requests = self._raw_tokens = self._sent_tokens = 0

    def say(self, line: str, event: str, **facts: object) -> None:
        """`event` and `facts` are for programs that read the log."""
        if self._as_json:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            level = "warning" if event in ("warning", "broken") else "info"
            line = json.dumps({"time": now, "level": level, "event": event, "message": line, **facts}, default=str)
        elif event == "warning":
            line = f"Warning: {line}"
        # A closed terminal is no reason to fail a request.
        with suppress(OSError, ValueError):
            self._write(line)

    def warn_once(self, line: str, topic: str = "") -> None:
        self.warnings.add(line, topic)
        self.warn()

    def warn(self, *taken: str) -> None:
        """Of all that is waiting, and of what a session has taken from there."""
        for line in (*taken, *self.warnings.take()):
            self.say(line, "warning")

    def record(self, session: str, report: Report) -> None:
        with self._lock:
            self._requests += 1
            self._raw_tokens += report.raw_tokens
            self._sent_tokens += report.tokens_after
        self.warn(*report.warnings)
        if report.compacted:
            verb = "would have compacted" if self._shadow else "compacted"
            event, news = "cut", f"{verb} {report.tokens_before:,} to {report.tokens_after:,} tokens ({report.reason})"
        elif self._shadow and report.tokens_after < report.raw_tokens:
            event, news = "replay", f"would have saved {report.raw_tokens - report.tokens_after:,} tokens"
        else:
            return
        self.say(f"{session}: {news}", event, session=session, shadow=self._shadow, report=asdict(report))

    def sum_up(self) -> None:
        if self._raw_tokens:
            saved = self._raw_tokens - self._sent_tokens
            self.say(
                f"{'Would have saved' if self._shadow else 'Saved'} about {saved:,} of {self._raw_tokens:,} input "
                f"tokens ({saved / self._raw_tokens:.0%}) in {self._requests:,} requests.",
                "total",
                requests=self._requests,
                raw_tokens=self._raw_tokens,
                sent_tokens=self._sent_tokens,
            )


# One request.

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
    max_tokens: int | None = None
    cache_ttl: float | None = None
    shadow: bool = False
    json_logs: bool = False
    store: str | None = field(default=None, repr=False)
    """A URL, which may hold a password."""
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
    observed: tuple[int | None, bool] = None, False


class Rewriter:
    def __init__(
        self, store: Store, settings: SettingsSource, options: ProxyOptions, console: Console, upstream_host: str = ""
    ) -> None:
        self._conversations = Conversations(store, options.project, console.warnings)
        self._settings, self._flags, self._console = settings, options, console
        self._hosts = all_hosts()
        self._learned_windows: dict[tuple[str | None, bool], int] = {}
        self._learned_rules: dict[str | None, Rule] = {}
        # It serves its own models under Claude's names too.
        self._is_deepseek = f".{upstream_host}".endswith(".deepseek.com")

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
            betas = f"{headers.get('anthropic-beta')} {body.field('anthropic_beta')}"
            turn = Turn(body, len(data), client, format, "context-1m" in betas, reading)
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
            self._learn(turn, refusal)
            options, state = self._options(), self._state(turn)
            if isinstance(refusal, Rule):
                self._prepare(turn, options, state, None)
            elif isinstance(refusal, StaleThinking):
                if options.automatic and binds_reasoning(state.model):
                    self._prepare(turn, options, state, Reason.HISTORY_CHANGE)
            elif options.automatic:
                if payload := _payload(turn, refusal):
                    self._prepare(turn, options, replace(state, payload=payload), Reason.PAYLOAD)
                if turn.rewritten == refused:
                    self._prepare(turn, options, state, Reason.OVERFLOW)
        return turn.rewritten != refused

    def observe(self, turn: Turn, usage: UsageReader) -> None:
        """A figure counts only while its request is the conversation's latest."""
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
            known = Rule.REASONING_STAYS_WITH_REPLY if self._is_deepseek else Rule.NONE
            session.conversation.learned_rules = known | self._learned_rules.get(state.model, Rule.NONE)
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
        options = replace(options, max_tokens=flags.max_tokens) if flags.max_tokens else options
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
        if not stated and window < learned and is_assumed(model):
            self._console.warn_once(
                f"The window of model {model!r} is assumed to be {window:,} tokens, as its nearest relative's is. "
                "If that is wrong, start the proxy with --window TOKENS."
            )
        usual = usual_cache_ttl("deepseek" if self._is_deepseek else model)
        lifetime = usual if self._is_deepseek else body.cache_lifetime
        # The person's setting stands in for what is usual, and not for what a request asks for.
        lifetime = (lifetime in (usual, SHORT_TTL) and self._options().cache_ttl) or lifetime
        return HostState(
            window=window,
            model=model,
            now=time.time(),
            overhead=sum(_tokens_in(bytes(piece)) for piece in body.overhead),
            threshold=threshold and threshold - _ONE_STEP,
            cache_ttl=lifetime if flags.cache_ttl is None else flags.cache_ttl,
            way_back=SERVICE_WAY_BACK if flags.store else turn.client.way_back,
        )

    def _learn(self, turn: Turn, refusal: Refusal) -> None:
        model = turn.body.model
        if len(self._learned_windows) + len(self._learned_rules) >= _MOST_MODELS:
            return
        is_guessed = self._state(turn).window == UNKNOWN_WINDOW or (not self._flags.window and is_assumed(model))
        if isinstance(refusal, Rule):
            self._learned_rules[model] = refusal | self._learned_rules.get(model, Rule.NONE)
        elif isinstance(refusal, TooLong) and refusal.window:
            reply = turn.body.reply_tokens if refusal.counts_reply else 0
            self._learned_windows[model, turn.has_long_window] = max(refusal.window - reply, refusal.window // 4)
        elif isinstance(refusal, TooLong) and turn.report and is_guessed:
            self._learned_windows[model, turn.has_long_window] = turn.report.tokens_after

    @contextmanager
    def _failing_open(self, session: str = "") -> Iterator[None]:
        with self._console.warnings.surviving(session):
            yield
        self._console.warn()


def _payload(turn: Turn, refusal: Refusal) -> Payload | None:
    """What to free of pictures and documents. None where the text is what is too large."""
    if not isinstance(refusal, TooManyBytes):
        return refusal if isinstance(refusal, Payload) else None
    size = len(turn.rewritten) if turn.rewritten else turn.size
    limit = refusal.limit if refusal.limit and refusal.limit < size else size // 2
    if session := turn.tracked:
        with session.lock:
            history = session.conversation.history
            sizes = zip(history.items, sizes_under(history, session.plan), strict=True)
            held = sum(len(each.data) for item, left in sizes if left == item.tokens for each in attachments_of(item))
        if held < size - limit:
            return None
    return Payload(surplus=size - limit, margin=limit // 2 if limit == refusal.limit else 0)


@lru_cache(maxsize=16)
def _tokens_in(piece: bytes) -> int:
    return overhead_tokens(parse(Raw(piece)))
