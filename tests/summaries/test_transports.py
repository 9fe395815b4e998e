"""The HTTP transports against the scripted server. Whatever it does, the context stays valid."""

import asyncio
import json
import socket
import time
from email.utils import formatdate

import anthropic
import openai
import pytest

from better_compact import (
    AnthropicModel,
    Compactor,
    InvalidInput,
    OpenAIModel,
    Summarizer,
    SummaryError,
    SummaryRequest,
)
from support.dialects import AnthropicDialect
from support.model_server import Fault, Hang, Reply, Usage
from support.side_model import DEADLINE, eventually, faithful_reply, long_history, needle

KEY = "dummy-key"
HISTORY = long_history(AnthropicDialect())
REQUEST = SummaryRequest(system="Be brief.", prompt="Stage 1.", max_tokens=500, effort="low")


@pytest.fixture(params=["anthropic", "openai"])
def transport(request, server):
    if request.param == "anthropic":
        return AnthropicModel("claude-haiku-4-5", base_url=server.url, api_key=KEY)
    return OpenAIModel("gpt-5-mini", base_url=f"{server.url}/v1/", api_key=KEY)


def good(request):
    return Reply(faithful_reply(request.text))


def answers(*first):
    remaining = iter(first)
    return lambda request: next(remaining, None) or good(request)


def compactor_for(transport, **options):
    return Compactor(window=12_000, summarizer=Summarizer(transport, **{"window": 100_000, **options}))


def prepared(compactor, session="main", wait=DEADLINE):
    """The report, once the context has been checked. Each session has content of its own."""
    dialect = AnthropicDialect()
    result = compactor.prepare([*dialect.prompt(session), *HISTORY[1:]], session, wait=wait)
    request = dialect.request(result.messages)
    dialect.provider.check(request)
    assert "[Archive record of" in request.text
    assert result.report.tokens_after <= result.report.target
    return result.report


def test_anthropic_request_is_the_official_sdks(server):
    asyncio.run(AnthropicModel("claude-haiku-4-5", base_url=server.url, api_key=KEY)(REQUEST))
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        client.messages.create(
            model="claude-haiku-4-5",
            max_tokens=500,
            system="Be brief.",
            messages=[{"role": "user", "content": "Stage 1."}],
            output_config={"effort": "low"},
        )

    ours, theirs = server.requests
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    assert all(
        ours.headers[name] == theirs.headers[name] for name in ("authorization", "anthropic-version", "content-type")
    )


def test_openai_request_is_the_official_sdks(server):
    asyncio.run(OpenAIModel("local", base_url=f"{server.url}/v1", api_key=KEY)(REQUEST))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        client.chat.completions.create(
            model="local",
            max_tokens=500,
            messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Stage 1."}],
            reasoning_effort="low",
        )

    ours, theirs = server.requests
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    assert all(ours.headers[name] == theirs.headers[name] for name in ("authorization", "content-type"))


def test_reply_is_used_and_priced(server, transport):
    server.script = lambda request: Reply(faithful_reply(request.text), thinking="Hm.", usage=Usage(1_000_000, 2_000))

    report = prepared(compactor_for(transport))

    spending = report.summary_spending
    assert (report.summaries, report.warnings, server.refusals) == (1, (), [])
    assert (spending.calls, spending.input_tokens, spending.output_tokens) == (1, 1_000_000, 2_000)
    assert spending.cost == pytest.approx(1.01 if isinstance(transport, AnthropicModel) else 0.254)


def test_429_is_retried_no_sooner_than_it_asks(server, transport):
    server.script = answers(Fault(429, {"Retry-After": "1"}))

    assert prepared(compactor_for(transport)).summaries == 1
    assert server.requests[1].received_at - server.requests[0].received_at >= 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": formatdate(time.time() + 100_000, usegmt=True)}, pytest.approx(100_000, rel=0.1)),
    ],
    ids=["ms", "word", "nan", "past", "future"],
)
def test_retry_after_is_read_in_every_form(server, headers, seconds):
    server.script = answers(Fault(429, headers))
    with pytest.raises(SummaryError) as failure:
        asyncio.run(OpenAIModel("local", base_url=server.url)(REQUEST))
    assert failure.value.retry_after == seconds


def test_long_retry_after_pauses_calls_and_holds_nobody_up(server, transport):
    server.script = answers(Fault(429, {"Retry-After": "3600"}))
    compactor = compactor_for(transport)

    assert "429" in prepared(compactor).warnings[0]
    assert "paused" in prepared(compactor, "other").warnings[0]
    assert len(server.requests) == 1


def test_500_is_retried(server, transport):
    server.script = answers(Fault(500))
    assert prepared(compactor_for(transport)).summaries == 1


@pytest.mark.parametrize(
    ("answer", "requests", "cause"),
    [
        (Fault(500), 2, "answered 500"),
        (Fault(401, message=f"Bad key {KEY}"), 1, "401: Bad key [key]"),
        (Fault(200, message="Overloaded"), 2, "other than a reply: Overloaded"),
        (Reply(faithful_reply("Stage 1"), cut_off=True), 1, "cut off"),
        (Reply("Colourless green ideas."), 1, "out of shape"),
    ],
    ids=["500", "401", "no reply", "cut off", "nonsense"],
)
def test_failure_leaves_the_digest_and_is_told_once(server, transport, answer, requests, cause):
    server.script = lambda request: answer
    compactor = compactor_for(transport, attempts=2)

    report = prepared(compactor)

    assert report.summaries == 0
    assert cause in report.warnings[0]
    assert prepared(compactor).warnings == ()
    assert compactor.wait_for_summaries(DEADLINE)
    assert len(server.requests) == requests


def test_hang_times_out_and_is_hung_up_on(server, transport):
    server.script = lambda request: Hang()

    report = prepared(compactor_for(transport, timeout=3, attempts=1))

    assert (report.summaries, report.warnings) == (0, ("No summary: no reply in 3 s. The record stands without it.",))
    assert eventually(lambda: all(request.hung_up for request in server.requests))


def test_cancellation_hangs_up_and_tries_no_more(server, transport):
    server.script = lambda request: Hang()
    with compactor_for(transport) as compactor:
        assert prepared(compactor, wait=0).summaries_pending == 1
        assert eventually(lambda: server.requests)

    assert eventually(lambda: server.requests[0].hung_up)
    report = prepared(compactor)
    assert (report.summaries_pending, report.warnings, len(server.requests)) == (0, (), 1)


def test_server_that_is_down_leaves_the_digest():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        transport = OpenAIModel("local", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        assert "cannot reach" in prepared(compactor_for(transport, attempts=1)).warnings[0]


def test_repeated_failures_pause_calls_for_a_while(server, transport, monkeypatch):
    server.script = answers(Fault(500), Reply("Nonsense."), Fault(503))
    compactor = compactor_for(transport, attempts=1, pause=1_000)

    assert [prepared(compactor, f"session {n}").summaries for n in range(5)] == [0] * 5
    assert len(server.requests) == 3

    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 1_001)
    assert prepared(compactor, "later").summaries == 1


@pytest.mark.parametrize(
    ("offered", "tried"), [("medium", ["max", "high", "medium"]), (None, ["max", "high", "medium", "low", None])]
)
def test_effort_falls_back_and_is_remembered(server, transport, offered, tried):
    def effort_of(request):
        return request.body.get("reasoning_effort") or request.body.get("output_config", {}).get("effort")

    refusal = Fault(400, message="This model does not support that effort level.")
    server.script = lambda request: good(request) if effort_of(request) == offered else refusal
    compactor = compactor_for(transport, effort="max")

    assert prepared(compactor).summaries == prepared(compactor, "other").summaries == 1
    assert list(map(effort_of, server.requests)) == [*tried, offered]


def test_server_that_refuses_max_tokens_gets_the_newer_name(server):
    refusal = Fault(400, message="Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    server.script = lambda request: refusal if "max_tokens" in request.body else good(request)

    assert prepared(compactor_for(OpenAIModel("o4", base_url=server.url))).summaries == 1
    assert "max_completion_tokens" in server.requests[-1].body


@pytest.mark.parametrize("window", [4_000, 100_000], ids=["known", "found by refusal"])
def test_input_too_large_for_the_side_model_is_split_and_all_of_it_is_read(server, transport, window):
    server.script, server.window = good, 4_000

    compactor = compactor_for(transport, window=window)
    assert prepared(compactor).summaries == 1

    sent = json.dumps(compactor.prepare([*AnthropicDialect().prompt("main"), *HISTORY[1:]], "main").messages)
    folded = [stage for stage in range(40) if f'"./export {stage}"' not in sent]
    read = "\n".join(request.text for request in server.requests if not request.refusal)
    assert len(folded) > 20
    assert all(needle(stage) in read for stage in folded)
    assert bool(server.refusals) == (window > server.window)


def test_providers_key_goes_to_no_other_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    for kind in (OpenAIModel, AnthropicModel):
        asyncio.run(kind("local", base_url=server.url)(REQUEST))

    assert len(server.requests) == 2
    assert KEY not in json.dumps([request.headers for request in server.requests])


def test_no_call_is_made_without_a_configured_model(server, monkeypatch):
    for provider in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{provider}_API_KEY", KEY)
        monkeypatch.setenv(f"{provider}_BASE_URL", server.url)

    report = prepared(Compactor("claude-haiku-4-5", window=12_000))

    assert (report.summaries_pending, report.summary_spending.calls, server.requests) == (0, 0, [])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: AnthropicModel("claude-haiku-4-5"), "Set ANTHROPIC_API_KEY"),
        (lambda: OpenAIModel("local", base_url="127.0.0.1:8080"), "base URL"),
        (lambda: OpenAIModel("local", base_url="http://127.0.0.1", api_key="a\nb"), "key holds"),
        (lambda: Summarizer(str, effort="extreme"), "inherit, low, medium, high, max"),
        (lambda: Summarizer(str, window=100), "at least 2,000"),
        (lambda: Summarizer(str, timeout=0), "timeout"),
    ],
)
def test_bad_configuration_is_named(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()
