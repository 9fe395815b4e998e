"""The real proxy process before a trivial upstream: what it adds to a request, and how it bears many conversations."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from benchmarks.measure import Measurement

CONVERSATIONS, ROUNDS, WARM_ROUNDS, STEPS = 32, 12, 8, 24
REPLAYS = 120
_OWNER = re.compile(rb"owner_(\d+)_")
_TOOLS = [{"name": f"tool_{n}", "description": "Does one thing well. " * 50, "input_schema": {}} for n in range(12)]


class _Upstream(BaseHTTPRequestHandler):
    """Answers with the request, where asked to."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        answer = body if self.headers["x-echo"] else b"{}"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))

    def log_message(self, *_: object) -> None:
        """Quiet."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Talk:
    """All open with the same words and use the same call ids, and none sends a header that names it."""

    def __init__(self, owner: int, lines: int) -> None:
        self._owner, self.lines = owner, lines
        self._messages = [json.dumps({"role": "user", "content": "Fix the failing tests."})]

    def work(self, steps: int) -> "_Talk":
        for _ in range(steps):
            step, name = len(self._messages), f"owner_{self._owner}_{len(self._messages)}"
            output = "\n".join(f'{n}\t    return lookup("{name}", rows[{n}])' for n in range(1, self.lines))
            call = {"type": "tool_use", "id": f"call_{step}", "name": "Read", "input": {"file_path": f"src/{name}.py"}}
            result = {"type": "tool_result", "tool_use_id": f"call_{step}", "content": output}
            self._messages.append(json.dumps({"role": "assistant", "content": [call]}))
            self._messages.append(json.dumps({"role": "user", "content": [result]}))
        return self

    def grown_to(self, size: int) -> "_Talk":
        while sum(map(len, self._messages)) < size:
            self.work(10)
        return self

    def body(self, *, marked: bool = True) -> bytes:
        *older, newest = self._messages
        newest = f'{newest[:-3]}, "cache_control": {{"type": "ephemeral"}}}}]}}' if marked else newest
        return f'{{"model": "m", "tools": {json.dumps(_TOOLS)}, "messages": [{",".join([*older, newest])}]}}'.encode()


def measure() -> list[Measurement]:
    with _Server(("127.0.0.1", 0), _Upstream) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        try:
            with _proxy(upstream.server_port, window=200_000) as (port, process):
                figures = [_added(upstream.server_port, port, process, lines) for lines in (80, 16)]
                figures.append(_stall(port))
            with _proxy(upstream.server_port, window=20_000) as (port, process):
                return [*figures, *_crowd(port, process)]
        finally:
            upstream.shutdown()


@contextmanager
def _proxy(upstream: int, window: int) -> Iterator[tuple[int, psutil.Process]]:
    options = ["--upstream", f"http://127.0.0.1:{upstream}", "--port", "0", "--window", str(window)]
    with tempfile.TemporaryDirectory() as home:
        command, env = [sys.executable, "-m", "better_compact", "proxy", *options], {"HOME": home, "PATH": os.defpath}
        with subprocess.Popen(command, env=env, cwd=home, stdout=subprocess.PIPE, text=True) as process:
            try:
                port = int(re.findall(r":(\d+) ", process.stdout.readline())[0])
                threading.Thread(target=process.stdout.read, daemon=True).start()
                yield port, psutil.Process(process.pid)
            finally:
                process.terminate()
                process.wait()


def _connect(port: int) -> "closing[HTTPConnection]":
    return closing(HTTPConnection("127.0.0.1", port, timeout=300))


def _post(connection: HTTPConnection, body: bytes, *, echo: bool = False) -> tuple[float, bytes]:
    start = time.perf_counter()
    connection.request("POST", "/v1/messages", body, {"x-echo": "yes"} if echo else {})
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise RuntimeError(f"The proxy answered {response.status}: {answer!r}")
    return (time.perf_counter() - start) * 1_000, answer


def _added(upstream: int, port: int, process: psutil.Process, lines: int) -> Measurement:
    """Each request is a step longer than the last, and its cache marker has moved."""
    talk = _Talk(lines, lines).grown_to(1_000_000)
    with _connect(upstream) as direct, _connect(port) as proxied:
        first, sent = _post(proxied, talk.body(), echo=True)
        if b"Archive record" not in sent:
            raise RuntimeError("The request was not compacted.")
        messages, spent = len(json.loads(talk.body())["messages"]), sum(process.cpu_times()[:2])
        talk.lines = 2
        bodies = (talk.work(1).body() for _ in range(REPLAYS))
        runs = [(_post(proxied, body)[0] - _post(direct, body)[0], _round_trip(body)) for body in bodies]
    added, bare = map(statistics.median, zip(*runs, strict=True))
    cpu = (sum(process.cpu_times()[:2]) - spent) * 1_000 / REPLAYS
    detail = f"{added:.1f} ms and {bare:.1f} ms; {cpu:.1f} ms of CPU each; the first, planned, took {first:.0f} ms"
    name = f"added to a replayed 1 MB request of {messages} messages"
    return Measurement(name, added / bare, 2, "x reading and writing its JSON", detail)


def _round_trip(body: bytes) -> float:
    start = time.perf_counter()
    json.dumps(json.loads(body)).encode()
    return (time.perf_counter() - start) * 1_000


def _stall(port: int) -> Measurement:
    small, large, waits = _Talk(1, 20).work(10).body(), _Talk(2, 80).grown_to(10_000_000).body(), []
    with _connect(port) as quick, _connect(port) as slow, ThreadPoolExecutor(1) as pool:
        _post(quick, small)
        planning = pool.submit(_post, slow, large)
        while not planning.done():
            waits.append(_post(quick, small)[0])
            time.sleep(0.01)
    took = planning.result()[0]
    detail = f"{max(waits):.0f} ms at most and {statistics.median(waits):.0f} typically, while that took {took:.0f} ms"
    return Measurement("longest wait beside the planning of 10 MB", 100 * max(waits) / took, 20, "% of it", detail)


def _crowd(port: int, process: psutil.Process) -> list[Measurement]:
    """Each round is a new set of conversations. The first ones fill the proxy's cache and the allocator's pools."""
    faults, sizes = 0, []
    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        for first in range(0, ROUNDS * CONVERSATIONS, CONVERSATIONS):
            faults += sum(pool.map(_converse, [port] * CONVERSATIONS, range(first, first + CONVERSATIONS)))
            sizes.append(process.memory_info().rss / 2**20)
    requests, growth = ROUNDS * CONVERSATIONS * STEPS, 100 * (sizes[-1] / sizes[WARM_ROUNDS - 1] - 1)
    by_round = f"MiB by round: {', '.join(f'{size:.0f}' for size in sizes)}"
    return [
        Measurement(f"mixed up, of {CONVERSATIONS} at once", faults, 0, "conversations", f"{requests:,} requests"),
        Measurement(f"growth of memory in the last {ROUNDS - WARM_ROUNDS} rounds", growth, 5, "%", by_round),
    ]


def _converse(port: int, owner: int) -> bool:
    """True if it was sent another's content, was never compacted, or had its prefix changed with no cut."""
    talk, last, cuts = _Talk(owner, 60), [], 0
    with _connect(port) as connection:
        for _ in range(STEPS):
            _, sent = _post(connection, talk.work(1).body(marked=False), echo=True)
            messages = json.loads(sent)["messages"]
            is_cut = messages[: len(last)] != last
            if set(_OWNER.findall(sent)) != {b"%d" % owner} or (is_cut and len(str(messages)) > len(str(last))):
                return True
            last, cuts = messages, cuts + is_cut
    return cuts == 0
