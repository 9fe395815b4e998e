import gzip
import json
import socket
import threading
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from better_compact.proxy.rewriter import MAX_BODY
from better_compact.store.disk import zstd
from support.dialects import AnthropicDialect, ResponsesDialect
from support.model_server import Fault, Hang, Reply, in_order
from support.model_server.client import post, sending
from support.proxy import Talk, ask
from support.sandbox import wait_until

KEY = "sk-dummy-never-written-down"
HELLO = [{"role": "user", "content": "Hello"}]


class Canned(BaseHTTPRequestHandler):
    """Answers with the bytes that the test queued, each a whole HTTP response or a part of one."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, body))
        self.wfile.write(self.server.answers.pop(0))

    do_GET = do_DELETE = do_POST


@pytest.fixture
def canned():
    with ThreadingHTTPServer(("127.0.0.1", 0), Canned) as server:
        server.seen, server.answers, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def answer(status, body=b"", *headers):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", "Connection: close", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def test_headers_and_errors_pass_and_no_key_is_kept(start, server, sandbox):
    server.script = in_order(Fault(429, {"retry-after": "7"}, "Slow down"))
    proxy, talk = start(own_process=True), Talk(AnthropicDialect).work(20)
    headers = {"x-api-key": KEY, "authorization": f"Bearer {KEY}", "anthropic-beta": "a,b", "user-agent": "agent/1"}

    response, body = ask(proxy, "POST", f"/v1/messages?beta=true&key={KEY}", talk.body(), headers)
    proxy.stop()

    (request,) = server.requests
    assert request.path == f"/v1/messages?beta=true&key={KEY}"
    assert request.headers.keys() == {*headers, "host", "content-length", "accept-encoding"}
    assert headers.items() <= request.headers.items()
    assert (response.status, response.getheader("retry-after")) == (429, "7")
    assert json.loads(body)["error"]["message"] == "Slow down"
    stored = [path.read_bytes() for path in sandbox.root.rglob("*") if path.is_file()]
    assert any(b"job 3 wrote" in data for data in stored)
    assert not any(KEY.encode() in data for data in stored)


def test_what_is_not_ours_to_change_passes_byte_for_byte(start, server, sandbox):
    proxy = start()
    long, stateful = Talk(AnthropicDialect).work(20), Talk(ResponsesDialect).work(20)
    requests = [
        ("/v1/responses", stateful.body(previous_response_id="resp_1")),
        ("/v1/responses", stateful.body(conversation="conv_1")),
        ("/v1/responses", b'{"input": "Hello",  "model": "m"}'),
        ("/v1/messages", b'{ "messages" : [ {"role":"user","content":"h\\u00e9"} ], "temperature": 1.0e0 }'),
        ("/v1/messages", b'{"messages": [{"role": "user"'),
        ("/v1/messages", b"\xff\xfe"),
    ]
    for target, body in requests:
        ask(proxy, "POST", target, body)
    ask(proxy, "POST", "/v1/messages/count_tokens", long.body())

    assert [(request.path, request.raw) for request in server.requests] == requests
    assert server.count_requests[0].raw == long.body()
    assert not sandbox.state.exists()


def test_other_routes_pass_and_only_the_upstream_is_called(start, canned, server):
    elsewhere = {"HTTP_PROXY": server.url, "ALL_PROXY": server.url}
    proxy = start(upstream=f"{canned.url}/gateway/v1/", env=elsewhere)
    canned.answers += [answer(307, b"", f"Location: {server.url}/v1/models", "Set-Cookie: a=1", "Set-Cookie: b=2")]
    canned.answers += [answer(200, b"gone")]

    moved, _ = ask(proxy, "GET", "/v1/models?after=a%2Fb")
    _, deleted = ask(proxy, "DELETE", "/files/a%20b")
    forwarded, _ = ask(proxy, "GET", f"{server.url}/v1/models")

    assert (moved.status, moved.headers.get_all("set-cookie"), deleted) == (307, ["a=1", "b=2"], b"gone")
    assert [seen[:2] for seen in canned.seen] == [
        ("GET", "/gateway/v1/models?after=a%2Fb"),
        ("DELETE", "/gateway/v1/files/a%20b"),
    ]
    assert "cookie" not in canned.seen[1][2]
    assert forwarded.status == 400
    assert server.unknown_paths == []


def test_stream_is_not_buffered_and_a_hang_up_cancels_it(start, server):
    server.script = lambda request: Reply("A long answer.", chunk_delay=600)

    with sending(start().url, "anthropic", HELLO, stream=True) as response:
        assert response.readline() == b"event: message_start\n"

    wait_until(lambda: server.requests[0].hung_up)


def test_hang_up_before_any_answer_cancels_the_call_and_holds_up_nobody(start, server):
    server.script = lambda request: Hang() if len(server.requests) == 1 else Reply("Here.")
    proxy, talk = start(), Talk(AnthropicDialect).work(3)

    with closing(HTTPConnection("127.0.0.1", proxy.port)) as connection:
        connection.request("POST", "/v1/messages", talk.body())
        wait_until(lambda: server.requests and server.requests[0].answer)
        assert talk.send(proxy).status == 200

    wait_until(lambda: server.requests[0].hung_up)


def test_answer_that_breaks_off_breaks_off_for_the_client(start, canned):
    canned.answers.append(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\ndata:\r\n")
    proxy = start(upstream=canned.url, own_process=True)

    with pytest.raises(IncompleteRead):
        post(proxy.url, "anthropic", HELLO)

    assert "Traceback" not in proxy.output


def test_upstream_that_is_down_gives_502(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        response = post(start(upstream=f"http://127.0.0.1:{unused.getsockname()[1]}").url, "anthropic", HELLO)

    assert response.status == 502
    assert "Check --upstream" in response.json["error"]["message"]


def test_upstream_that_never_answers_gives_504(start):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = start("--timeout", "1", upstream=f"http://127.0.0.1:{silent.getsockname()[1]}")
        response = post(proxy.url, "anthropic", HELLO)

    assert response.status == 504
    assert "--timeout" in response.json["error"]["message"]


def test_compressed_bodies_are_read_both_ways(start, canned, sandbox):
    sandbox.write(sandbox.state / "settings.json", {"handover": False})
    proxy, talk = start(upstream=canned.url, window=20_000), Talk(AnthropicDialect).work(14)
    counted = gzip.compress(b'{"usage": {"input_tokens": 17500}}')
    as_gzip = ("Content-Encoding: gzip", "Content-Type: application/json")
    canned.answers += [answer(200, counted, *as_gzip), answer(400, gzip.compress(b"prompt is too long"), *as_gzip)]
    canned.answers += [answer(200)]
    headers = {"content-encoding": "zstd", "accept-encoding": "br, gzip"}
    packed = zstd.compress(talk.body())

    _, body = ask(proxy, "POST", "/v1/messages", packed, headers)
    response, _ = ask(proxy, "POST", "/v1/messages", zstd.compress(talk.work(1, lines=2).body()), headers)

    unchanged, compacted, retried = canned.seen
    assert (body, unchanged[3], unchanged[2]["accept-encoding"]) == (counted, packed, "gzip")
    assert b"Archive record" in compacted[3]
    assert "content-encoding" not in compacted[2]
    assert (response.status, len(retried[3]) < len(compacted[3])) == (200, True)


def test_refusal_inside_a_stream_cuts_the_next_request(start, canned):
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}
    canned.answers += [answer(200, f"data: {json.dumps(failed)}\n\n".encode()), answer(200)]
    proxy, talk = start(upstream=canned.url), Talk(ResponsesDialect).work(7)

    assert talk.send(proxy).events == [failed]
    talk.send(proxy)

    assert [b"Archive record" in seen[3] for seen in canned.seen] == [False, True]


def test_only_programs_on_this_machine_are_served(start, server):
    proxy = start(own_process=True)
    refused = [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "page.example"},
        {"host": f"127.0.0.1.page.example:{proxy.port}"},
    ]

    assert [post(proxy.url, "anthropic", HELLO, headers=headers).status for headers in refused] == [403] * 5
    assert server.requests == []
    node = {"host": f"localhost:{proxy.port}", "sec-fetch-mode": "cors"}
    assert post(proxy.url, "anthropic", HELLO, headers=node).status == 200
    listening = [each for each in psutil.Process(proxy.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
    assert ask(proxy, "GET", "/v1/responses", None, {"upgrade": "websocket", "connection": "upgrade"})[0].status == 426


def test_body_over_the_limit_is_refused_whether_declared_or_not(start, server):
    proxy = start()

    declared, body = ask(proxy, "POST", "/v1/messages", None, {"content-length": str(MAX_BODY + 1)})
    chunked, _ = ask(proxy, "POST", "/v1/messages", (b" " * 2**20 for _ in range(MAX_BODY // 2**20 + 1)))

    assert (declared.status, chunked.status, server.requests) == (413, 413, [])
    assert b"64 MiB" in body


@pytest.mark.parametrize("upstream", ["api.anthropic.com", "ftp://127.0.0.1", f"http://me:{KEY}@127.0.0.1", "http://["])
def test_bad_upstream_is_refused_without_being_repeated(sandbox, upstream):
    result = sandbox.ours("proxy", "--upstream", upstream, "--port", "0", check=False)

    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: The upstream must be like")
    assert KEY not in result.stderr


def test_port_in_use_is_named(sandbox, server):
    port = server.url.rpartition(":")[2]

    result = sandbox.ours("proxy", "--upstream", server.url, "--port", port, check=False)

    assert f"Cannot listen on port {port}" in result.stderr
