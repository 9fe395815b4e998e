"""The hand-over note through the proxy. A client's second request is over the trigger, while its cache is warm."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from better_compact import Compactor
from better_compact.formats.repeats import why_not_repeatable
from better_compact.summaries.exchange import reply_from
from better_compact.summaries.transports import answer_in
from support.dialects import AnthropicDialect, BindingDialect, ChatDialect, ResponsesDialect
from support.model_server import NOTE, Fault, Hang, Reply, ToolCall, Usage, in_order
from support.proxy import Talk
from support.repeats import FAILURES, assert_handed_over
from support.sandbox import wait_until
from support.steps import log, shell

DIALECTS = [AnthropicDialect, ChatDialect, ResponsesDialect]
CACHED = {"cache_control": {"type": "ephemeral"}, "stream_options": {"include_usage": True}}


@pytest.fixture
def proxy(start):
    return start("--preset", "light")


def about_to_be_cut(proxy, dialect=AnthropicDialect, **fields):
    talk = Talk(dialect, **CACHED, **fields).work(8)
    talk.send(proxy)
    return talk.work(1, lines=220)


def assert_cut_without_a_note(server):
    assert "Archive record" in (last := server.requests[-1].text) and NOTE not in last
    assert server.refusals == []


@pytest.mark.parametrize("stream", [False, True])
def test_note_is_asked_from_the_cache_and_the_client_sees_none_of_it(start, server, sandbox, stream):
    proxy = start("--preset", "light", "--json")
    for seed, dialect in enumerate(DIALECTS):
        headers = {"x-api-key": "dummy", "idempotency-key": "1", "x-better-compact-session": "ann"}
        talk = Talk(dialect, seed=seed, stream=stream, **CACHED).work(8)
        talk.send(proxy, headers=headers)

        answer = talk.work(1, lines=220).send(proxy, headers=headers)

        assert "Done." in answer.text and "Scripted" not in answer.text
        asking = server.note_requests[seed]
        assert (asking.headers["x-api-key"], "idempotency-key" in asking.headers) == ("dummy", False)
        *_, writing, cut = map(json.loads, proxy.output.splitlines())
        assert (writing["event"], cut["report"]["note"]) == ("note", True)
        assert cut["report"]["note_spending"]["input_tokens"] == asking.tokens
    assert_handed_over(server)
    assert NOTE not in proxy.output
    assert len(list(sandbox.state.glob("summaries/*"))) == 3
    Compactor().erase("ann")
    assert [*sandbox.state.glob("summaries/*"), *sandbox.state.glob("plans/*")] == []


def test_model_that_binds_thinking_accepts_every_request(proxy, server):
    server.anthropic.binds_thinking = True
    server.script = lambda request: Reply(calls=[ToolCall("Bash", {})], thinking="Next job.")
    talk = Talk(BindingDialect, **CACHED)
    for step in range(22):
        content = talk.send(proxy).json["content"]
        results = talk.dialect.results([(content[-1]["id"], shell("./job", log(step, 60)))])
        talk.history += [{"role": "assistant", "content": content}, *results]

    assert_handed_over(server)
    assert [bool(request.of_kind("thinking")) for request in server.note_requests] == [True, True]


def test_last_requests_tools_are_repeated_where_the_waiting_one_has_others(proxy, server):
    about_to_be_cut(proxy, system="Plan.").send(proxy, system="Build.")

    assert [request.body["system"] for request in server.requests] == ["Plan.", "Plan.", "Build."]


@pytest.mark.parametrize("failure", FAILURES)
def test_failure_gives_the_cut_without_a_note_and_is_not_paid_for_again(proxy, server, failure):
    server.note, words = FAILURES[failure]
    cases = [(dialect, stream) for dialect in DIALECTS for stream in (False, True)]
    for seed, (dialect, stream) in enumerate(cases[:1] if failure == "hang" else cases, 1):
        talk = about_to_be_cut(proxy, dialect, seed=seed, stream=stream)

        # The note gets half of the time that a client says it will wait.
        for _ in range(2):
            assert talk.send(proxy, headers={"x-stainless-timeout": "1" if failure == "hang" else "99"}).status == 200

        assert_cut_without_a_note(server)
        assert len(server.note_requests) == seed
        assert words in proxy.output.splitlines()[-1].partition("with no hand-over note")[2]


def test_client_that_leaves_ends_the_note_and_its_retry_gets_the_cut(proxy, server):
    talk, server.note = about_to_be_cut(proxy), Hang()

    with closing(HTTPConnection("127.0.0.1", proxy.port)) as connection:
        connection.request("POST", "/v1/messages", talk.body())
        wait_until(lambda: server.note_requests and server.note_requests[0].answer)
    wait_until(lambda: server.note_requests[0].hung_up)

    assert talk.send(proxy).status == 200
    assert_cut_without_a_note(server)
    assert len(server.requests) == 3


def test_two_workers_a_retry_and_a_restart_pay_for_one_note(start, proxy, server):
    talk, workers = about_to_be_cut(proxy), [proxy, start("--preset", "light")]
    server.note, server.script = Reply(NOTE, chunk_delay=0.5), in_order(Fault(529), Fault(529))

    with ThreadPoolExecutor(2) as clients:
        assert [answer.status for answer in clients.map(talk.send, workers)] == [529, 529]
    proxy.restart()
    talk.send(proxy)

    assert len(server.note_requests) == 1
    assert [request.text.count(NOTE) for request in server.agent_requests] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "fields", "why"),
    [({"handover": False}, {}, "setting is off"), ({}, {"tool_choice": {"type": "any"}}, "forces a tool call")],
)
def test_log_says_why_no_note_is_asked_for(proxy, server, sandbox, settings, fields, why):
    sandbox.write(sandbox.state / "settings.json", settings)

    about_to_be_cut(proxy, **fields).send(proxy)

    assert_cut_without_a_note(server)
    assert server.note_requests == []
    assert why in proxy.output


@pytest.mark.parametrize(
    ("dialect", "model", "marked", "notes"),
    [
        (AnthropicDialect, "claude-sonnet-4-5", None, 0),
        (AnthropicDialect, "claude-sonnet-4-5", 2, 0),
        (AnthropicDialect, "claude-sonnet-4-5", -1, 1),
        (AnthropicDialect, "deepseek-chat", None, 1),
        (ChatDialect, "anthropic/claude-sonnet-4-5", None, 0),
    ],
)
def test_note_needs_a_cache_marker_where_the_provider_does(proxy, server, dialect, model, marked, notes):
    talk = Talk(dialect, model=model).work(8)
    for _ in range(2):
        if marked:
            talk.history[marked]["content"][-1]["cache_control"] = CACHED["cache_control"]
        talk.send(proxy)
        talk.work(1, lines=220)

    assert "Archive record" in server.requests[-1].text and len(server.note_requests) == notes
    assert ("not marked for the prompt cache" in proxy.output) == (not notes)


def test_shadow_asks_for_no_note(start, server):
    proxy = start("--preset", "light", "--shadow")

    about_to_be_cut(proxy).send(proxy)

    assert "would have compacted" in proxy.output and server.note_requests == []


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"tool_choice": "auto", "text": {"verbosity": "low"}, "tools": [{"type": "web_search"}]}, ""),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto"}, "response_format": {"type": "text"}}, ""),
        ({"tool_choice": 7, "tools": 7, "text": 7}, "forces"),
        ({"tool_choice": {"type": "function", "name": "Bash"}}, "forces"),
        ({"text": {"format": {"type": "json_schema"}}}, "shape"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "shape"),
        ({"thread": {"type": "create"}}, "holds the conversation"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "mcp"}]}, "runs some of the tools"),
        ({"tools": [{"type": "code_execution_20260120"}]}, "runs some of the tools"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "runs some of the tools"),
    ],
)
def test_which_requests_can_be_repeated(fields, why):
    assert why in (given := why_not_repeatable(fields)) and bool(given) == bool(why)


def test_note_is_read_from_chatgpts_stream_and_one_that_breaks_off_is_not_finished():
    said = {"type": "message", "content": [{"type": "output_text", "text": NOTE}]}
    usage = {"input_tokens": 90, "input_tokens_details": {"cached_tokens": 80}, "output_tokens": 9}
    events = [
        {"type": "response.created", "response": {"id": "1"}},
        {"type": "response.output_item.done", "item": said},
        {"type": "response.completed", "response": {"output": [], "usage": usage}},
    ]

    whole, broken = (reply_from(answer_in(each)) for each in (events, events[:2]))

    assert (whole.text, whole.finished, whole.input_tokens, whole.cached_tokens) == (NOTE, True, 90, 80)
    assert not broken.finished


@pytest.mark.parametrize(
    ("model", "fields", "is_cut"),
    [("claude-sonnet-4-5", {}, True), ("claude-sonnet-4-5", CACHED, False), ("a-local-model", {}, False)],
)
def test_claude_without_markers_pays_in_full_and_so_is_cut_sooner(start, server, model, fields, is_cut):
    proxy, talk = start(window=200_000), Talk(AnthropicDialect, model=model, **fields)
    for _ in range(10):
        talk.work(1, lines=300).send(proxy)

    assert ("(it pays), with no hand-over note" in proxy.output) == ("compacted" in proxy.output) == is_cut


def test_one_miss_behind_a_gateway_that_sets_the_markers_brings_no_cut(start, server):
    def script(request):
        cached = 0 if len(server.requests) == 9 else request.tokens - 100
        return Reply("Done.", usage=Usage(request.tokens, cache_read=cached))

    server.script = script
    proxy, talk = start(window=200_000), Talk(AnthropicDialect, model="claude-sonnet-4-5")
    for _ in range(10):
        talk.work(1, lines=300).send(proxy)

    assert "compacted" not in proxy.output
