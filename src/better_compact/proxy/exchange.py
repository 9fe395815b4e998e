"""The ASGI application: one client's request, passed upstream, and the answer passed back as it comes."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

import httpx2

from better_compact.errors import InvalidInput
from better_compact.formats.answers import UsageReader
from better_compact.formats.http import api_at
from better_compact.formats.refusals import REFUSAL_STATUSES, Refusal, refusal_in
from better_compact.proxy.codings import Unpacker, with_readable_codings
from better_compact.proxy.console import Console
from better_compact.proxy.conversations import session_named_in
from better_compact.proxy.handover import Repeater
from better_compact.proxy.rewriter import MAX_BODY, Rewriter, Turn
from better_compact.proxy.upstream import RawHeaders, Upstream, end_to_end

Event = Mapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_THREADS = 256
_LONGEST_REFUSAL = 64_000

_OWN_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d{1,5})?", re.IGNORECASE)


class _Declined(Exception):
    """The proxy's own answer to a request."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Proxy:
    def __init__(self, upstream: Upstream, rewriter: Rewriter, console: Console) -> None:
        self._upstream, self._rewriter, self._console = upstream, rewriter, console
        # Enough threads that no request queues behind the planning of others, or their hand-over notes.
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
        turn = None
        if api:
            repeater = Repeater(self._upstream, _target(scope), scope["headers"], loop)
            try:
                turn = await loop.run_in_executor(self._threads, self._rewriter.begin, api, body, headers, repeater)
            except asyncio.CancelledError:
                repeater.cancellation.cancel()
                raise
        for may_retry in (True, False):
            try:
                response = await self._forward(scope, body, turn)
            except httpx2.TransportError:
                await self._note_refusal(turn)
                raise
            async with aclosing(response):
                chunks, opening = response.aiter_raw(), b""
                if turn and may_retry and response.status_code in REFUSAL_STATUSES:
                    opening = await _opening(chunks)
                    if await self._plans_again(turn, _refusal(response, opening)):
                        continue
                if not response.is_success:
                    await self._note_refusal(turn)
                await self._relay(response, opening, chunks, turn, send)
                return

    async def _note_refusal(self, turn: Turn | None) -> None:
        if turn:
            await asyncio.get_running_loop().run_in_executor(self._threads, self._rewriter.note_refusal, turn)

    async def _plans_again(self, turn: Turn, refusal: Refusal | None) -> bool:
        if refusal is None:
            return False
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._rewriter.answer_refusal, turn, refusal)

    async def _forward(self, scope: Event, body: bytes, turn: Turn | None) -> httpx2.Response:
        headers: RawHeaders = scope["headers"]
        if turn:
            headers = with_readable_codings(headers)
        if turn and turn.rewritten:
            headers, body = [(name, value) for name, value in headers if name != b"content-encoding"], turn.rewritten
        return await self._upstream.send(scope["method"], _target(scope), headers, body)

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
        if (counted := (usage.counted, usage.too_long)) != turn.observed:
            turn.observed = counted
            await asyncio.get_running_loop().run_in_executor(self._threads, self._rewriter.observe, turn, usage)

    def _unreachable(self, error: httpx2.TransportError) -> _Declined:
        if isinstance(error, httpx2.ReadTimeout | httpx2.WriteTimeout):
            message = f"{self._upstream.url} did not answer in time. Retry, or start the proxy with a longer --timeout."
            self._console.warn_once(message)
            return _Declined(504, message)
        # Only a failure to connect is quoted, since others can quote a header.
        cause = str(error) if isinstance(error, httpx2.ConnectError) else type(error).__name__
        message = f"No answer from {self._upstream.url} ({cause}). Check --upstream, HTTPS_PROXY and the network."
        self._console.warn_once(message)
        return _Declined(502, message)


def _target(scope: Event) -> bytes:
    return bytes(scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b""))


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
    try:
        session_named_in(headers)
    except InvalidInput as error:
        raise _Declined(400, str(error)) from None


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


def objection(headers: Mapping[str, str]) -> str | None:
    """Programs on this machine may use the proxy, and web pages may not."""
    # Node's fetch sends Sec-Fetch-Mode, but only browsers send Sec-Fetch-Site.
    if "origin" in headers or "sec-fetch-site" in headers:
        return "Requests from a browser are refused."
    # A page can point its own name at 127.0.0.1.
    if not _OWN_HOST.fullmatch(headers.get("host", "")):
        return "The Host header must be 127.0.0.1 or localhost."
    return None
