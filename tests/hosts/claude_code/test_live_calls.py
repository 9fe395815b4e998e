"""What Python answers the plugin, with no host."""

import io
import json

import pytest

from better_compact.hosts.claude_code.hook import PROTOCOL, answer, one_round
from support.closed import SESSION, recorded, saved

NOW = 2_000_000_000
MODEL = "claude-sonnet-4-5"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Of a session that holds about 100,000 tokens, and whose cache expires `left` seconds from now."""
    path = saved(recorded(*"abcde"), tmp_path)
    monkeypatch.setattr("time.time", lambda: NOW)

    def ask(method, left, **fields):
        situation = {"session": SESSION, "project": str(tmp_path), "file": str(path), "model": MODEL, "ranOn": MODEL}
        figures = {"window": 200_000, "tokens": 100_000, "cacheExpiresAt": (NOW + left) * 1000}
        call = {"v": PROTOCOL, "method": method, **situation, **figures, **fields}
        return json.loads(answer(io.BytesIO(json.dumps(call).encode())))

    return ask


@pytest.mark.parametrize(
    ("method", "left", "fields", "compaction"),
    [
        ("watch", 100, {}, None),
        ("watch", -30, {}, None),
        ("watch", -61, {}, "cold"),
        ("watch", -61, {"status": "waiting"}, None),
        ("watch", -61, {"ranOn": None}, None),
        ("watch", -61, {"tokens": 5_000}, None),
        ("watch", -61, {"tokens": 60_000, "v": 1}, None),
        ("watch", 100, {"threshold": 90_000}, "trigger"),
        ("message", 1, {}, "pays"),
        ("message", 1, {"v": 1}, None),
        ("step", 1, {}, "pays"),
        ("step", 1, {"pauseMs": 301_000}, "cold"),
        ("step", 1, {"threshold": 90_000}, "trigger"),
        ("message", -1, {}, "cold"),
        ("message", -1, {"busy": True}, None),
        ("message", 100, {"threshold": 90_000}, "trigger"),
    ],
)
def test_when_a_compaction_is_started_unasked(ask, throwaway_home, method, left, fields, compaction):
    result = ask(method, left, **fields)
    assert "error" not in result and result.get("compact") == compaction
    assert not list(throwaway_home.glob(".better-compact/transcripts/*"))


def test_a_cache_of_an_hour_outlasts_a_slow_step_and_is_not_said_to_be_assumed(ask, tmp_path):
    assert "cache lifetime" in ask("status", 100)["text"]
    (path,) = tmp_path.glob("*.jsonl")
    marked = '"cache_creation": {"ephemeral_1h_input_tokens": 1}, "output_tokens"'
    path.write_text(path.read_text().replace('"output_tokens"', marked))

    assert ask("step", 3_000, pauseMs=301_000).get("compact") != "cold"
    assert ask("step", 3_000, pauseMs=3_601_000)["compact"] == "cold"
    assert "cache lifetime" not in ask("status", 3_000)["text"]


def test_the_setting_gives_the_lifetime_that_the_file_does_not(ask, throwaway_home):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text('{"idle": {"cacheTtlSeconds": 3600}}')
    assert ask("step", 3_000, pauseMs=301_000).get("compact") != "cold"


@pytest.mark.parametrize("settings", [{"automatic": False}, {"idle": {"enabled": False}}])
def test_settings_turn_idle_compaction_off(ask, throwaway_home, settings):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact/settings.json").write_text(json.dumps({"claudeCode": settings}))
    assert [ask(method, -61).get("compact") for method in ("watch", "message")].count("cold") == 0
    assert ask("watch", -61, v=1) == ask("message", -61, v=1) == {"warnings": []}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (b"{", "not JSON"),
        (b"[" * 100_000, "nests too deeply"),
        (json.dumps({"v": PROTOCOL + 1, "method": "compact"}).encode(), "different releases"),
        (json.dumps({"v": PROTOCOL, "method": "compact"}).encode(), "rows"),
    ],
    ids=["torn", "deep", "other release", "incomplete"],
)
def test_a_bad_call_is_answered_with_its_cause(call, cause):
    assert cause in json.loads(answer(io.BytesIO(call)))["error"]


def test_a_round_of_summary_requests_fits_what_the_host_reads():
    requests = [{"id": number, "prompt": "漢" * 200_000} for number in range(5)]
    assert one_round(requests) == requests[:2]
    assert len(one_round([{"prompt": "x" * (4 << 20)}, *requests])) == 1
