"""`savings` over a span of time, and the figures that it keeps between runs."""

import json

import pytest

from better_compact.analysis import replay_cache, savings
from better_compact.store import default_home
from support.closed import carry_on, cli, recorded, saved, work


def facts(*arguments):
    return json.loads(cli("savings", "--json", *arguments).stdout)


@pytest.fixture
def replays(monkeypatch):
    """The recordings that are made, which only a replay needs."""
    made, recording = [], savings.Recording
    monkeypatch.setattr(replay_cache, "_LEAST_BYTES", 0)
    monkeypatch.setattr(savings, "Recording", lambda *given, **more: made.append(1) or recording(*given, **more))
    return made


def test_second_run_replays_only_what_has_changed(tmp_path, replays, monkeypatch):
    path = saved(recorded("secret", "two"), tmp_path)
    first = facts(path)
    assert (facts(path), len(replays)) == (first, 1)

    carry_on(path, "more")
    assert facts(path)["requests"] > first["requests"]
    facts(path, "--ttl", 5)
    (default_home() / "settings.json").write_text('{"maxTokens": 30000}')
    assert facts(path)["totals"]["light"]["compactions"] > first["totals"]["light"]["compactions"]
    monkeypatch.setattr(replay_cache.ReplayCache, "_release", "another")
    facts(path)
    assert len(replays) == 5


def test_kept_figures_hold_no_content_and_may_be_damaged(tmp_path, replays):
    path = saved(recorded("secret"), tmp_path)
    first = facts(path)
    (entry,) = (default_home() / "replays").iterdir()
    assert not any(word in entry.read_text() for word in ("secret", path.stem, "/home"))

    entry.write_text('{"presets": 1')
    assert facts(path) == first


def test_since_counts_only_later_requests(tmp_path):
    recorder = recorded("one")
    recorder.pause(10 * 24 * 60)
    path = saved(work(recorder, "two", steps=2), tmp_path)
    old = saved(recorded("old", session="0b1b2c3d-1111-4222-8333-444455556666"), tmp_path)

    later = facts(path, old, "--since", "2026-03-15")
    assert (later["sessions"], later["requests"], later["paid"]["requests"]) == (1, 3, 3)
    assert "No session was used since" in cli("savings", path, "--since", "1h", fails=True).output
    assert "such as 2026-03-01" in cli("savings", path, "--since", "Tuesday", fails=True).output
