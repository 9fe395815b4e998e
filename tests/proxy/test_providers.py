"""What differs between providers: their refusals, paths, caches and the way to them."""

import base64
import json
import socket
import struct

import pytest

from better_compact import Compactor, InvalidInput
from better_compact.core.refs import REF
from better_compact.formats.answers import UsageReader
from better_compact.formats.http import RequestBody, api_at
from better_compact.proxy.upstream import Upstream
from support import shapes
from support.dialects import AnthropicDialect, ChatDialect
from support.model_server import Fault, Reply, ToolCall, in_order
from support.proxy import Talk, ask
from support.steps import log, shell


def screenshots(talk, count, size=400):
    """Each result has a caption beside its picture."""
    for n in range(count):
        result = talk.work(1, lines=1).history[-1]["content"][0]
        source = {"type": "base64", "media_type": "image/png", "data": f"{n:04}" * (size // 4)}
        result["content"] = [{"type": "text", "text": f"Page {n}."}, {"type": "image", "source": source}]
    return talk


def refused(server):
    return [bool(request.refusal) for request in server.requests]


def test_a_stated_limit_is_met_on_the_first_retry_and_remembered(start, server):
    proxy, server.window = start("--preset", "light", window=None), 6_000
    server.too_long_words = "Your request exceeded model token limit: {window} (requested: {tokens})"

    for seed in range(3):
        assert Talk(ChatDialect, seed=seed, model="kimi-k3").work(30).send(proxy).status == 200

    assert refused(server) == [True, False, False, False]


@pytest.mark.parametrize(("model", "refusals"), [("~anthropic/claude-opus-latest", 0), ("team-default", 1)])
def test_binding_is_assumed_of_an_unknown_claude_and_else_learned_from_one_refusal(start, server, model, refusals):
    server.anthropic.binds_thinking = True
    server.script = lambda request: Reply(calls=[ToolCall("Bash", {})], thinking="Next job.")
    proxy, talk = start("--preset", "light", window=10_000), Talk(AnthropicDialect, model=model)
    for step in range(24):
        content = talk.send(proxy).json["content"]
        results = talk.dialect.results([(content[-1]["id"], shell("./job", log(step, 60)))])
        talk.history += [{"role": "assistant", "content": content}, *results]

    assert len(server.refusals) == refusals
    assert proxy.output.count("compacted") > 1 + refusals


def test_refused_request_saves_nothing(start, server, sandbox):
    proxy, talk = start(), Talk(AnthropicDialect, model="claude-sonnet-4-5").work(30)
    server.script = in_order(Fault(429, {}, "Slow down"))
    assert talk.send(proxy).status == 429
    proxy.stop()

    (balance,) = (json.loads(path.read_text()) for path in sandbox.state.glob("sessions/*.balance"))
    assert (balance["saved"], balance["unsent"], balance["is_rewriting"]) == (0, 0, True)
    assert "Saved about" not in proxy.output


def test_what_a_refusal_names_is_freed_and_the_text_stays(start, server, sandbox):
    proxy = start("--preset", "light", window=200_000)
    for seed, limit in enumerate([{"most_images": 20}, {"most_images": None, "most_bytes": 1_000_000}]):
        vars(server).update(limit, requests=[])
        talk = screenshots(Talk(AnthropicDialect, seed=seed).work(5), 21, size=60_000)

        assert talk.send(proxy).status == screenshots(talk, 1).send(proxy).status == 200

        assert refused(server) == [True, False, False]
        retry = server.requests[1]
        assert all(words in retry.text for words in [*talk.outputs[:5], *(f"Page {n}." for n in range(21))])
        assert [retry.results[5].images, retry.results[-1].images] == [0, 1]
        assert Compactor(home=sandbox.state).recall(REF.findall(retry.results[5].text)[0]).endswith("0000" * 15_000)


def test_text_is_cut_where_it_is_the_text_that_has_too_many_bytes(start, server):
    server.most_bytes, talk = 60_000, screenshots(Talk(AnthropicDialect).work(30), 1)

    assert talk.send(start("--preset", "light", window=200_000)).status == 200

    assert server.requests[-1].results[-1].images == 1


def test_a_rule_is_learned_from_a_refusal_where_the_name_does_not_tell(start, server):
    server.chat.always_alternates = True
    proxy, talk = start(), Talk(ChatDialect, model="my-model").work(1)
    talk.history[-2]["tool_calls"][0]["function"] = {"name": "TodoWrite", "arguments": '{"todos": ["Ship"]}'}

    assert [talk.work(20).send(proxy).status for _ in range(2)] == [200, 200]

    assert refused(server) == [True, False, False]


def test_bedrock_and_vertex_paths_are_compacted_for_the_model_that_they_name(start, server):
    proxy = start("--max-tokens", 8_000, window=None)
    paths = [
        "/model/us.anthropic.claude-sonnet-4-5-20250929-v1%3A0/invoke",
        "/v1/projects/p/locations/l/publishers/anthropic/models/claude-opus-4-5@20251101:rawPredict",
    ]
    for seed, path in enumerate(paths):
        talk = Talk(AnthropicDialect, seed=seed).work(20)
        del talk.fields["model"]

        assert ask(proxy, "POST", path, talk.body())[0].status == 200

        assert (server.requests[-1].path, "model" in server.requests[-1].body) == (path, False)
        assert server.requests[-1].tokens < 8_000
    assert "not known" not in proxy.output

    ask(proxy, "POST", paths[0], talk.body(), {"authorization": "AWS4-HMAC-SHA256 Signature=dummy"})
    assert server.requests[-1].raw == talk.body()


@pytest.mark.parametrize("size", [1, 10_000])
def test_usage_is_read_from_bedrocks_frames(size):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 75}}}, {"type": "message_stop"}]
    payloads = (b'{"bytes":"%s","p":"abc"}' % base64.b64encode(json.dumps(event).encode()) for event in events)
    stream = b"".join(struct.pack(">II", len(each), 125) + b"\x0b:event-type" + each + b"}\n\0\1" for each in payloads)
    reader = UsageReader("application/vnd.amazon.eventstream")

    for start in range(0, len(stream), size):
        reader.feed(stream[start : start + size])

    assert reader.counted.input_tokens == 75


@pytest.mark.parametrize(("model", "lifetime"), [("claude-opus-5", 300), ("deepseek-v4-pro", 86_400), ("glm-5", None)])
def test_a_caches_lifetime_goes_by_the_maker_and_not_the_dialect(model, lifetime):
    talk = Talk(shapes.DeepSeekMessages, model=model, cache_control={"type": "ephemeral", "ttl": "5m"})

    assert RequestBody.split(api_at("/anthropic/v1/messages"), talk.body()).cache_lifetime == lifetime


def test_json_logs_an_assumed_window_and_our_own_headers(sandbox, start, server):
    proxy = start("--json", "--max-tokens", 8_000, window=None)
    headers = {"x-better-compact-session": "one", "X-Better-Compact-Later": "1", "x-other": "kept"}

    Talk(AnthropicDialect, model="claude-opus-9").work(20).send(proxy, headers=headers)
    proxy.stop()

    assert [name for name in server.requests[0].headers if name.startswith("x-")] == ["x-other"]
    listening, warning, cut, total = map(json.loads, proxy.output.splitlines())
    assert (listening["event"], listening["url"]) == ("listening", proxy.url)
    assert warning["level"] == "warning" and "assumed" in warning["message"]
    assert cut["session"].startswith("one") and cut["report"]["tokens_after"] == total["sent_tokens"] < 8_000


def test_https_proxy_is_used_unless_no_proxy_names_the_upstream(start):
    """Both ends are sockets of the test's, and neither answers."""
    with socket.create_server(("127.0.0.1", 0)) as tunnel, socket.create_server(("127.0.0.1", 0)) as provider:
        host = f"127.0.0.1:{provider.getsockname()[1]}"
        through = {"HTTPS_PROXY": f"http://me:secret@127.0.0.1:{tunnel.getsockname()[1]}"}
        for env, reached, opening in [
            (through, tunnel, f"CONNECT {host} ".encode()),
            (through | {"NO_PROXY": "example.test, 127.0.0.1"}, provider, b"\x16\x03"),
        ]:
            proxy = start(upstream=f"https://{host}", env=env)
            reached.settimeout(30)
            with sending_blind(proxy), reached.accept()[0] as connection:
                assert connection.recv(100).startswith(opening)
            assert "secret" not in proxy.output


def sending_blind(proxy):
    client = socket.create_connection(("127.0.0.1", proxy.port))
    client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    return client


def test_a_network_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("https_proxy", "ftp://me:secret@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "example.test")

    with pytest.raises(InvalidInput, match="HTTPS_PROXY") as raised:
        Upstream("https://127.0.0.1:9")

    assert "secret" not in str(raised.value)
