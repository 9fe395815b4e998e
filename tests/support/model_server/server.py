"""The HTTP side: routing, recording, faults and streaming."""

import json
import select
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import urlsplit

from .anthropic import Anthropic
from .cache import PromptCache
from .families import input_limit
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses
from .reply import Answer, Fault, Hang, Reply, Script, Usage
from .request import Json, Refusal, Request, count_tokens
from .scripts import NOTE, in_order

Api = Anthropic | OpenAIChat | OpenAIResponses
_POLL_SECONDS = 0.02


class ModelServer:
    """Serves `script` while its `with` block runs. An exception in the script is raised when the block ends."""

    def __init__(
        self,
        script: Script | None = None,
        *,
        window: int | None = None,
        binds_thinking: bool = False,
        gemini_signatures: bool = False,
    ):
        self.script = script or in_order()
        self.note: Answer | Script = Reply(NOTE)
        """The answer to a request for a hand-over note. `script` never sees one."""
        self.window = window
        self.too_long_words: str | None = None
        """Another provider's wording, with `{tokens}` and `{window}`."""
        self.most_images: int | None = None
        self.most_bytes: int | None = None
        self.requests: list[Request] = []
        """Every request for a reply, refused ones included."""
        self.count_requests: list[Request] = []
        self.unknown_paths: list[str] = []
        self.cache = PromptCache()
        self.anthropic = Anthropic(binds_thinking=binds_thinking)
        self.chat = OpenAIChat(gemini_signatures=gemini_signatures)
        self.responses = OpenAIResponses()
        self._script_errors: list[Exception] = []
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        self._http = _HttpServer(("127.0.0.1", 0), _Handler)
        self._http.model = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._http.shutdown()
        self._http.server_close()
        if self._script_errors:
            raise self._script_errors[0]

    @property
    def refusals(self) -> list[Refusal]:
        return [request.refusal for request in self.requests if request.refusal]

    @property
    def agent_requests(self) -> list[Request]:
        return [request for request in self.requests if request.is_agent]

    @property
    def note_requests(self) -> list[Request]:
        return [request for request in self.requests if request.is_handover]

    @property
    def summary_requests(self) -> list[Request]:
        return [request for request in self.requests if request.is_summary]

    def _api_at(self, path: str) -> Api | None:
        endings = {
            "/messages": self.anthropic,
            "/messages/count_tokens": self.anthropic,
            "/invoke": self.anthropic,
            ":rawPredict": self.anthropic,
            "/chat/completions": self.chat,
            "/responses": self.responses,
        }
        return next((api for ending, api in endings.items() if path.endswith(ending)), None)

    def _read(self, api: Api, request: Request, *, only_count: bool) -> None:
        """Fill in the request, and its refusal if it has earned one."""
        try:
            request.body = json.loads(request.raw)
            request.blocks = api.blocks(request.body)
            if not only_count:
                api.check(request)
                self._check_size(api, request)
        except Refusal as refusal:
            request.refusal = refusal
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            request.refusal = Refusal("malformed", f"Invalid request body: {error!r}")

    def _check_size(self, api: Api, request: Request) -> None:
        if self.most_bytes is not None and len(request.raw) > self.most_bytes:
            raise Refusal("too_many_bytes", "Request exceeds the maximum size")
        images = sum(block.images for block in request.blocks)
        if self.most_images is not None and images > self.most_images:
            raise Refusal("too_many_images", f"Too much media: 0 document pages + {images} images > {self.most_images}")
        window = min(filter(None, (self.window, input_limit(request))), default=None)
        if window is not None and request.tokens > window:
            if self.too_long_words:
                raise Refusal("too_long", self.too_long_words.format(tokens=request.tokens, window=window))
            raise api.too_long(request.tokens, window)

    def _answer(self, request: Request) -> Answer:
        try:
            answer = self.note if request.is_handover else self.script
            return answer(request) if callable(answer) else answer
        except Exception as error:
            self._script_errors.append(error)
            # Hosts retry a 500 for minutes, and give up on a 400.
            return Fault(400, message=f"The script failed: {error!r}")

    def _usage(self, request: Request, reply: Reply) -> Usage:
        said = [reply.text, reply.thinking or "", *(call.name + call.arguments for call in reply.calls)]
        return Usage(request.tokens, max(1, sum(map(count_tokens, said))), *self.cache.use(request))


class _HttpServer(ThreadingHTTPServer):
    model: ModelServer
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    server: _HttpServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        """Requests are recorded instead."""

    def do_GET(self) -> None:
        self.server.model.unknown_paths.append(f"{self.command} {self.path}")
        # 426 makes Codex give up on a websocket at once.
        status = 426 if self.headers.get("upgrade") else 404
        self._send_json(status, {"error": {"type": "not_found_error", "message": f"Nothing at {self.path}"}})

    do_HEAD = do_GET

    def do_POST(self) -> None:
        model, path, raw = self.server.model, urlsplit(self.path).path, self._read_body()
        api = model._api_at(path)
        if api is None:
            self.do_GET()
            return
        request = Request(api.name, self.path, {name.lower(): value for name, value in self.headers.items()}, raw)
        only_count = path.endswith("/count_tokens")
        model._read(api, request, only_count=only_count)
        (model.count_requests if only_count else model.requests).append(request)
        try:
            if refusal := request.refusal:
                status = 413 if refusal.rule == "too_many_bytes" else 400
                self._send_json(status, api.error(Fault(status, message=refusal.message, code=refusal.code)))
            elif only_count:
                self._send_json(200, {"input_tokens": request.tokens})
            else:
                self._play_script(api, request)
        except ConnectionError:
            request.hung_up = not model._stopping.is_set()
            self.close_connection = True

    def _play_script(self, api: Api, request: Request) -> None:
        model = self.server.model
        request.answer = answer = model._answer(request)
        if isinstance(answer, Hang):
            self._wait(float("inf"))
        elif isinstance(answer, Fault):
            self._send_json(answer.status, api.error(answer), answer.headers)
        else:
            request.usage = model._usage(request, answer)
            response = api.response(request, answer, answer.usage or request.usage)
            if request.body.get("stream"):
                self._send_stream(api.stream(request, response), answer.chunk_delay)
            else:
                self._wait(answer.chunk_delay)
                self._send_json(200, response)

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _wait(self, seconds: float) -> None:
        """Sleep, but raise ConnectionError as soon as the client leaves or the server stops."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            readable, _, _ = select.select([self.connection], [], [], 0)
            if readable and not self.connection.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError
            if self.server.model._stopping.wait(min(left, _POLL_SECONDS)):
                raise ConnectionAbortedError

    def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        # One request a connection, so that no thread outlives the server on an idle socket.
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, status: int, body: Json, headers: Mapping[str, str] | None = None) -> None:
        data = json.dumps(body).encode()
        self._send_head(
            status, {"Content-Type": "application/json", "Content-Length": str(len(data)), **(headers or {})}
        )
        if self.command != "HEAD":
            self.wfile.write(data)

    def _send_stream(self, events: Iterable[str], delay: float) -> None:
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        chunks = [b"%x\r\n%s\r\n" % (len(data), data) for data in map(str.encode, events)]
        # A client may close on seeing the last event; writing the end with it keeps that from counting as a hang-up.
        chunks[-1] += b"0\r\n\r\n"
        for index, chunk in enumerate(chunks):
            self._wait(delay if index else 0)
            self.wfile.write(chunk)
