import pytest

from support.model_server import Fault, Hang, ModelServer, Reply, Usage, count_tokens, prefix_changes
from support.model_server.client import post, sending
from support.sandbox import wait_until

ASK = {"role": "user", "content": "Hello"}
SAID = {"role": "assistant", "content": "Yes"}
MARKED = {"role": "user", "content": [{"text": "Hello", "type": "text", "cache_control": {"type": "ephemeral"}}]}


def test_usage_counts_the_text_and_not_an_images_bytes(server):
    words = "9f86d081884c7d659a2feaa0c55ad015 " * 100 + "\ud83d"
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD" * 50_000}}
    history = [{"role": "user", "content": [{"type": "text", "text": words}, image]}]

    reported = post(server.url, "anthropic", history).json["usage"]["input_tokens"]

    assert len(words) / 4 < count_tokens(words) < reported < count_tokens(words) + 2_000
    assert post(server.url, "anthropic-count", history).json == {"input_tokens": reported}


def test_the_cache_is_read_only_where_a_marker_was_and_only_within_reach(server):
    def cache_read(history):
        return post(server.url, "anthropic", history).json["usage"]["cache_read_input_tokens"]

    assert cache_read([ASK]) == 0
    assert cache_read([MARKED]) == 0
    assert cache_read([ASK, SAID, MARKED]) == server.requests[0].tokens
    assert cache_read([*[ASK, SAID] * 15, MARKED]) == 0
    server.cache.clear()
    assert cache_read([MARKED]) == 0


def test_prefix_changes_ignore_markers_and_see_edits(server):
    for history in ([MARKED], [ASK, SAID, MARKED], [ASK, SAID | {"content": "No"}, ASK], [ASK]):
        post(server.url, "anthropic", history)
    assert prefix_changes(server.requests) == [2, 3]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("protocol", "reason"),
    [("anthropic", '"max_tokens"'), ("openai-chat", '"length"'), ("openai-responses", '"max_output_tokens"')],
)
def test_a_reply_can_be_cut_off_and_misreport_usage(server, protocol, reason, stream):
    server.script = lambda _: Reply("Half", cut_off=True, usage=Usage(input=987_654))
    response = post(server.url, protocol, [ASK], stream=stream, stream_options={"include_usage": True})
    assert reason in response.text
    assert '_tokens": 987654' in response.text
    assert bool(response.events) == stream


def test_a_fault_has_its_status_and_headers(server):
    server.script = lambda _: Fault(429, {"Retry-After": "3"})
    response = post(server.url, "anthropic", [ASK])
    assert (response.status, response.headers["retry-after"]) == (429, "3")
    assert response.json["error"]["type"] == "rate_limit_error"


def test_leaving_a_slow_stream_is_recorded(server):
    server.script = lambda _: Reply("Slowly", chunk_delay=60)
    with sending(server.url, "anthropic", [ASK], stream=True) as response:
        assert response.readline() == b"event: message_start\n"
        assert not server.requests[0].hung_up
    assert wait_until(lambda: server.requests[0].hung_up, timeout=5)


def test_giving_up_on_a_hang_is_recorded(server):
    server.script = lambda _: Hang()
    with pytest.raises(TimeoutError):
        post(server.url, "openai-chat", [ASK], timeout=0.2)
    assert wait_until(lambda: server.requests and server.requests[0].hung_up, timeout=5)


def test_a_scripts_exception_reaches_the_test():
    with pytest.raises(ZeroDivisionError), ModelServer(lambda _: 1 / 0) as server:
        post(server.url, "anthropic", [ASK])
