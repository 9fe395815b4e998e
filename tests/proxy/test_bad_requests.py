"""Whatever comes, the rewriter neither raises nor needs its last line of defence."""

import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from better_compact.formats.answers import UsageReader
from better_compact.formats.conversation import MAX_NESTING
from better_compact.formats.http import RequestBody, api_at
from better_compact.formats.model_table import UNKNOWN_WINDOW
from better_compact.formats.refusals import MAX_MESSAGES, MAX_VALUES, TooLong, refusal_in
from better_compact.proxy import conversations
from better_compact.proxy.console import Console
from better_compact.proxy.rewriter import MAX_BODY, ProxyOptions, Rewriter
from better_compact.settings import SettingsSource
from better_compact.store.folder import FolderStore
from support.dialects import AnthropicDialect, ChatDialect, ResponsesDialect
from support.model_server.client import PATHS
from support.mutations import mutated
from support.proxy import Talk

MESSAGES = api_at("/v1/messages")
FUZZ = settings(suppress_health_check=list(HealthCheck))


@pytest.fixture
def told():
    return []


@pytest.fixture
def rewriter(told):
    return Rewriter(
        FolderStore(), SettingsSource(), ProxyOptions(window=2_500, project="/project"), Console(told.append)
    )


def long_talk(dialect=AnthropicDialect, **options):
    return Talk(dialect, **options).work(6, lines=30)


@pytest.mark.parametrize(
    ("dialect", "headers"),
    [
        (AnthropicDialect, {}),
        (ChatDialect, {}),
        (ResponsesDialect, {}),
        (ResponsesDialect, {"x-codex-turn-metadata": "{}", "thread-id": "../\xff"}),
    ],
)
@FUZZ
@given(data=st.data())
def test_damaged_request_changes_in_its_history_only(rewriter, told, dialect, headers, data):
    body = data.draw(mutated(json.loads(long_talk(dialect, system="Be brief.").body())))
    api = api_at(PATHS[dialect.format])
    told.clear()

    if turn := rewriter.begin(api, json.dumps(body).encode(), headers):
        rewriter.answer_refusal(turn, TooLong())
        sent = json.loads(turn.rewritten) if turn.rewritten else body
        assert sent | {api.history_key: None} == body | {api.history_key: None}
    assert [line for line in told if "Please report" in line] == []


@FUZZ
@given(at=st.integers(0, 900), junk=st.binary(max_size=3), dropped=st.integers(0, 3))
def test_damaged_bytes_are_never_mended_into_a_request(rewriter, told, at, junk, dropped):
    whole = long_talk().body()
    data = whole[:at] + junk + whole[at + dropped :]
    told.clear()

    turn = rewriter.begin(MESSAGES, data, {})

    if turn and turn.rewritten:
        assert json.loads(turn.rewritten).keys() == json.loads(data).keys()
    assert [line for line in told if "Please report" in line] == []


def test_half_an_emoji_survives_in_what_stays_and_in_what_is_archived(rewriter):
    talk = long_talk(prompt="Half: \ud83d", system="\udc00")
    talk.history[2]["content"][0]["content"] += "\ud83d"

    sent = json.loads(rewriter.begin(MESSAGES, talk.body(), {}).rewritten)

    assert (sent["messages"][0], sent["system"]) == (talk.history[0], "\udc00")


def test_untouched_values_keep_their_spelling(rewriter):
    spelled = b'"x_future": {"kept": [1.10, 1e400], "kept": "\\u00e9"}'
    data = long_talk().body().replace(b'"x_future": {"kept": [1, 2]}', spelled)

    assert spelled in rewriter.begin(MESSAGES, data, {}).rewritten


def test_marker_that_moves_within_the_archived_range_is_followed(rewriter):
    talk, counts = long_talk(), []
    for marked in ([], [2], [2, -1], [-1], []):
        body = json.loads(talk.body())
        for at in marked:
            body["messages"][at]["content"][0]["cache_control"] = {"type": "ephemeral"}
        counts.append(rewriter.begin(MESSAGES, json.dumps(body).encode(), {}).rewritten.count(b"cache_control"))

    assert counts == [0, 1, 2, 1, 0]


def test_tools_argument_does_not_shorten_the_caches_life():
    talk = long_talk()
    talk.history[-2]["content"][0]["input"]["ttl"] = "1m"

    assert RequestBody.split(MESSAGES, talk.body()).cache_lifetime == 300


def nested_prompt(levels):
    return long_talk().body().replace(b'{"kept": [1, 2]}', b"[" * levels + b"]" * levels)


def test_nesting_up_to_the_limit_is_compacted(rewriter):
    assert rewriter.begin(MESSAGES, nested_prompt(MAX_NESTING), {}).rewritten


@pytest.mark.parametrize(
    ("make", "headers", "cause"),
    [
        (lambda: nested_prompt(MAX_NESTING + 1), {}, "nests deeper than 100"),
        (lambda: nested_prompt(1_000_000), {}, "nests too deeply"),
        (lambda: b'{"messages": [' + b"0," * MAX_VALUES + b"0]}", {}, "commas and brackets"),
        (lambda: b'{"messages": [' + b"0," * MAX_MESSAGES + b"0]}", {}, "100,000 messages"),
        (lambda: gzip.compress(b" " * (MAX_BODY + 1), 1), {"content-encoding": "gzip"}, "unpacks to more"),
        (lambda: b"plain", {"content-encoding": "zstd"}, "not valid zstd"),
        (lambda: b"plain", {"content-encoding": "br"}, "cannot be read"),
    ],
)
def test_request_past_a_limit_goes_out_unchanged_and_the_limit_is_named(rewriter, told, make, headers, cause):
    turn = rewriter.begin(MESSAGES, make(), headers)

    assert turn is None or turn.rewritten is None
    assert [cause in line for line in told] == [True]


def test_conversation_that_left_memory_is_found_again(monkeypatch):
    monkeypatch.setattr(conversations, "MOST_IN_MEMORY", 1)
    rewriter = Rewriter(FolderStore(), SettingsSource(), ProxyOptions(window=2_500, project="/project"), Console(print))
    first, second = long_talk(), long_talk(seed=1)

    turns = [rewriter.begin(MESSAGES, talk.work(1, lines=1).body(), {}) for talk in (first, second, first)]

    assert turns[2].tracked is not turns[0].tracked
    assert turns[2].tracked.id == turns[0].tracked.id != turns[1].tracked.id
    assert [turn.report.compacted for turn in turns] == [True, True, False]


START = {"type": "message_start", "message": {"usage": {"input_tokens": 5, "cache_read_input_tokens": 70}}}
DELTA = {"type": "message_delta", "usage": {"input_tokens": 999, "server_tool_use": {"web_search_requests": 1}}}
QUOTE = {"type": "content_block_delta", "delta": {"text": '"usage": {"input_tokens": 1} context_length_exceeded'}}


def usage_in(events, size):
    stream, reader = b"".join(b"data: %s\r\n\r\n" % json.dumps(e).encode() for e in events), UsageReader("")
    for start in range(0, len(stream), size):
        reader.feed(stream[start : start + size])
    return reader


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_usage_is_read_however_the_stream_is_cut(size):
    reader = usage_in([START, QUOTE, DELTA], size)

    assert (reader.counted.input_tokens, reader.too_long) == (75, False)


@FUZZ
@given(mutated([START, DELTA, {"response": {"error": {"code": "x"}, "usage": {"prompt_tokens": 3}}}]))
def test_damaged_usage_gives_a_sound_count_or_none(events):
    counted = usage_in(events, 50).counted
    assert counted is None or counted.input_tokens in range(1, 1_100)


def test_a_body_that_was_too_large_teaches_no_window(told):
    rewriter = Rewriter(FolderStore(), SettingsSource(), ProxyOptions(project="/project"), Console(told.append))
    body = json.dumps(json.loads(long_talk().body()) | {"model": "my-own-model"}).encode()

    assert rewriter.answer_refusal(rewriter.begin(MESSAGES, body, {}), refusal_in(413, b"<html>"))

    assert rewriter.begin(MESSAGES, body, {}).report.window == UNKNOWN_WINDOW
