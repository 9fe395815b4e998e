"""The proxy's HTTP: a server on loopback, and each exchange between a client and the provider."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass

import httpx2
import uvicorn

from better_compact.errors import InvalidInput
from better_compact.formats.http import Refusal, UsageReader, api_at, refusal_in
from better_compact.formats.models import load_table
from better_compact.proxy.rewriter import MAX_BODY, Console, ProxyOptions, Rewriter, Turn, Unpacker, readable_codings
from better_compact.settings import SettingsSource
from better_compact.store import open_store

# The one server that the proxy talks to.

RawHeaders = list[tuple[bytes, bytes]]

_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade".split()
)
_HOST = re.compile(rb"[\w.:-]+")
_LOOPBACK_HOST = re.compile(r"localhost|127(?:\.\d+){3}|::1")
_OURS_TO_SET = frozenset({b"host", b"content-length", b"expect"})
_OURS_TO_READ = b"x-better-compact-"
# A model may think for as long as the client is willing to wait.
_TIMEOUTS = httpx2.Timeout(None, connect=30).as_dict()


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    """The headers that are not about one connection."""
    named = [(name.lower(), value) for name, value in headers]
    listed = {each.strip() for name, value in named if name == b"connection" for each in value.lower().split(b",")}
    return [(name, value) for name, value in named if name not in _ONE_HOP and name not in listed]


class Upstream:
    def __init__(self, url: str) -> None:
        try:
            self.url = httpx2.URL(url)
        except (httpx2.InvalidURL, UnicodeError):
            self.url = httpx2.URL()
        is_plain = not (self.url.userinfo or self.url.query or self.url.fragment) and 0 <= (self.url.port or 0) < 2**16
        if not (self.url.scheme in ("http", "https") and _HOST.fullmatch(self.url.raw_host) and is_plain):
            raise InvalidInput("The upstream must be like https://api.anthropic.com, with no password or query in it.")
        self._base = self.url.raw_path.rstrip(b"/")
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
        try:
            # A bare transport follows no redirect, keeps no cookie and adds no header.
            self._transport = httpx2.AsyncHTTPTransport(limits=limits, proxy=_network_proxy(self.url))
        except (ValueError, ImportError, httpx2.InvalidURL):
            # Not the error's own words, which could quote a password.
            raise InvalidInput(
                f"The proxy in {self.url.scheme.upper()}_PROXY or ALL_PROXY cannot be used. Give one like "
                f"http://proxy.example:3128, or add {self.url.host} to NO_PROXY."
            ) from None

    async def send(self, method: str, target: bytes, headers: RawHeaders, body: bytes) -> httpx2.Response:
        """Returns once the headers have come. The caller closes the response."""
        # People write /v1 in the upstream, in the client's base URL, or in both.
        if self._base.endswith(b"/v1") and target.startswith(b"/v1/"):
            target = target.removeprefix(b"/v1")
        request = httpx2.Request(
            method,
            self.url,
            headers=[
                (name, value)
                for name, value in end_to_end(headers)
                if name not in _OURS_TO_SET and not name.startswith(_OURS_TO_READ)
            ],
            content=body,
            extensions={"target": self._base + target, "timeout": _TIMEOUTS},
        )
        return await self._transport.handle_async_request(request)


def _network_proxy(url: httpx2.URL) -> str | None:
    """The one that the environment names. A key in plain text, meant for this machine, never leaves it."""
    if url.scheme == "http" and _LOOPBACK_HOST.fullmatch(url.host):
        return None
    proxies = getproxies_environment()
    chosen = proxies.get(url.scheme) or proxies.get("all")
    if not chosen or proxy_bypass(url.netloc.decode()):
        return None
    return chosen if "://" in chosen else f"http://{chosen}"


# The ASGI application: one client's request, passed upstream, and the answer passed back as it comes.

Event = Mapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_THREADS = 64
_REFUSALS = (400, 413, 422)
_LONGEST_REFUSAL = 64_000

_OWN_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d{1,5})?", re.IGNORECASE)


class _Declined(Exception):
    """The proxy's own answer to a request."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Proxy:
    def __init__(self, upstream: Upstream, rewriter: Rewriter, console: Console) -> None:
        self._upstream, self._rewriter, self._console = upstream, rewriter, console
        # Enough threads that no request queues behind the planning of others.
        self._threads = ThreadPoolExecutor(_THREADS, "better-compact")

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        try:
            headers = _by_name(scope["headers"])
            _admit(scope, headers)
            if (body := await _whole_body(receive)) is not None:
                await _until_hang_up(self._exchange(scope, headers, body, send), receive)
        except _Declined as declined:
            await _decline(declined, send)
        except httpx2.TransportError as error:
            await _decline(self._unreachable(error), send)

    async def _exchange(self, scope: Event, headers: Mapping[str, str], body: bytes, send: Send) -> None:
        loop = asyncio.get_running_loop()
        # AWS signs the body, so one that we changed would be refused.
        is_signed = headers.get("authorization", "").startswith("AWS4-")
        api = api_at(scope["path"]) if scope["method"] == "POST" and not is_signed else None
        turn = await loop.run_in_executor(self._threads, self._rewriter.begin, api, body, headers) if api else None
        for may_retry in (True, False):
            async with aclosing(await self._forward(scope, body, turn)) as response:
                chunks, opening = response.aiter_raw(), b""
                if turn and may_retry and response.status_code in _REFUSALS:
                    opening = await _opening(chunks)
                    if await self._plans_again(turn, _refusal(response, opening)):
                        continue
                await self._relay(response, opening, chunks, turn, send)
                return

    async def _plans_again(self, turn: Turn, refusal: Refusal | None) -> bool:
        if refusal is None:
            return False
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._rewriter.answer_refusal, turn, refusal)

    async def _forward(self, scope: Event, body: bytes, turn: Turn | None) -> httpx2.Response:
        headers: RawHeaders = scope["headers"]
        if turn:
            headers = [
                (name, readable_codings(value.decode("latin-1")).encode("latin-1"))
                if name == b"accept-encoding"
                else (name, value)
                for name, value in headers
                if not (turn.rewritten and name == b"content-encoding")
            ]
            body = turn.rewritten or body
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        return await self._upstream.send(scope["method"], target, headers, body)

    async def _relay(
        self, response: httpx2.Response, opening: bytes, chunks: AsyncIterator[bytes], turn: Turn | None, send: Send
    ) -> None:
        headers = end_to_end(response.headers.raw)
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": opening, "more_body": True})
        unpack = Unpacker(response.headers.get("content-encoding"), MAX_BODY)
        usage = UsageReader(response.headers.get("content-type", ""))
        unsent = int(response.headers.get("content-length", -1))
        try:
            async for chunk in chunks:
                unsent -= len(chunk)
                # Read first: a client may send its next request the moment that it has the last event.
                if turn and response.is_success:
                    with suppress(InvalidInput):
                        usage.feed(unpack(chunk))
                    if unsent == 0:
                        usage.finish()
                    await self._observe(turn, usage)
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx2.TransportError as error:
            # An answer left unfinished makes the server drop the connection, so the client sees the break too.
            self._console.say(f"The upstream broke off an answer ({type(error).__name__}).", "broken")
            return
        if turn and response.is_success:
            usage.finish()
            await self._observe(turn, usage)
        await send({"type": "http.response.body"})

    async def _observe(self, turn: Turn, usage: UsageReader) -> None:
        if (counted := (usage.input_tokens, usage.too_long)) != turn.observed:
            turn.observed = counted
            await asyncio.get_running_loop().run_in_executor(self._threads, self._rewriter.observe, turn, usage)

    def _unreachable(self, error: httpx2.TransportError) -> _Declined:
        # Only a failure to connect is quoted, since others can quote a header.
        cause = str(error) if isinstance(error, httpx2.ConnectError) else type(error).__name__
        message = f"No answer from {self._upstream.url} ({cause}). Check --upstream, HTTPS_PROXY and the network."
        self._console.warn_once(message)
        return _Declined(502, message)


def _by_name(headers: RawHeaders) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}


def _admit(scope: Event, headers: Mapping[str, str]) -> None:
    if reason := objection(headers):
        raise _Declined(403, reason)
    if not scope["raw_path"].startswith(b"/"):
        raise _Declined(400, "This is no forward proxy. Give its address to the client as the base URL.")
    if "websocket" in headers.get("upgrade", "").lower():
        # Codex takes this as its cue to use HTTP.
        raise _Declined(426, "Websockets are not served. Use HTTP.")
    _check_size(int(headers.get("content-length", 0)))


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise _Declined(413, f"The body is over the limit of {MAX_BODY // 2**20} MiB. Start a new conversation.")


async def _whole_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    chunks, size = [], 0
    while (event := await receive())["type"] == "http.request":
        chunks.append(event.get("body", b""))
        _check_size(size := size + len(chunks[-1]))
        if not event.get("more_body"):
            return b"".join(chunks)
    return None


async def _until_hang_up(exchange: Awaitable[None], receive: Receive) -> None:
    # Once the body has been read, the only event left is the client's leaving, which also follows a whole answer.
    working, leaving = asyncio.ensure_future(exchange), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        leaving.cancel()
    if not working.cancelled():
        working.result()


async def _opening(chunks: AsyncIterator[bytes]) -> bytes:
    opening = b""
    while len(opening) < _LONGEST_REFUSAL and (chunk := await anext(chunks, None)) is not None:
        opening += chunk
    return opening


def _refusal(response: httpx2.Response, opening: bytes) -> Refusal | None:
    try:
        return refusal_in(response.status_code, Unpacker(response.headers.get("content-encoding"), 2**20)(opening))
    except InvalidInput:
        return None


async def _decline(declined: _Declined, send: Send) -> None:
    """In a shape that the clients of all three APIs show."""
    kind = "api_error" if declined.status >= 500 else "invalid_request_error"
    error = {"type": kind, "message": f"Better Compact proxy: {declined.message}"}
    body = json.dumps({"type": "error", "error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": declined.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


# Who may use the proxy: programs on this machine, and no web page.


def objection(headers: Mapping[str, str]) -> str | None:
    # Node's fetch sends Sec-Fetch-Mode, but only browsers send Sec-Fetch-Site.
    if "origin" in headers or "sec-fetch-site" in headers:
        return "Requests from a browser are refused."
    # A page can point its own name at 127.0.0.1.
    if not _OWN_HOST.fullmatch(headers.get("host", "")):
        return "The Host header must be 127.0.0.1 or localhost."
    return None


# Runs the proxy on loopback until it is told to stop.

_LOOPBACK = "127.0.0.1"
_SWITCH_SECONDS = 0.0002


def serve(url: str, port: int, options: ProxyOptions, write: Callable[[str], None]) -> None:
    upstream = Upstream(url)
    console = Console(write, shadow=options.shadow, as_json=options.json_logs, log=open_store().log)
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        listener = cleanup.enter_context(_listen(port))
        port = listener.getsockname()[1]
        if upstream.url.host in (_LOOPBACK, "localhost") and upstream.url.port == port:
            raise InvalidInput("The upstream is the proxy itself. Give the provider's URL, or another --port.")
        # Shadow plans are never sent, so they must not be found by a later, real run.
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="better-compact-")) if options.shadow else None
        store = open_store(home, None if options.shadow else options.store)
        store.connect()
        load_table()
        config = uvicorn.Config(
            Proxy(upstream, Rewriter(store, SettingsSource(), options, console, upstream.url.host), console),
            interface="asgi3",
            lifespan="off",
            ws="none",
            # Its access log would show a key in a query.
            access_log=False,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=600,
            timeout_graceful_shutdown=5,
        )
        # By default a thread that plans holds up every step of every other request for 5 ms.
        sys.setswitchinterval(_SWITCH_SECONDS)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(console.sum_up)
        mode = " In shadow: requests go out unchanged." if options.shadow else ""
        own = f"http://{_LOOPBACK}:{port}"
        console.say(f"Listening on {own} for {upstream.url}.{mode}", "listening", url=own, upstream=str(upstream.url))
        uvicorn.Server(config).run([listener])


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InvalidInput(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
    # Accepted sockets inherit it. Without it, each small write of a stream waits for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
