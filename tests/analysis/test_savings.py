import json

import pytest

from support import corpus
from support.agent import Agent
from support.recorded import record, run, snapshot
from support.steps import Call, Pause, Prompt, Step, chores, edit, read, source

SESSION = [Prompt("Fix the importer."), *chores(15), Pause(900), *chores(45, start=15)]
SMALL_ONES = {"claude-code": "claude-code/entire-skills-28ecec.jsonl", "codex": "codex/session-bridge-852ac4.jsonl"}


def savings(*arguments):
    return json.loads(run("savings", "--json", "--window", 20_000, *arguments))


@pytest.mark.parametrize("preset", ["light", "moderate", "max"])
def test_the_replay_sends_what_the_library_would(tmp_path, throwaway_home, preset):
    (throwaway_home / ".better-compact").mkdir()
    (throwaway_home / ".better-compact" / "settings.json").write_text('{"handover": false}')
    agent = Agent(tmp_path / "store", window=20_000, preset=preset)
    agent.play(SESSION)
    reports = [turn.result.report for turn in agent.turns[:-1]]
    total = savings(record(tmp_path / "session.json", SESSION))["totals"][preset]
    assert total["compactions"] == sum(report.compacted for report in reports) > 1
    assert total["tokens"] == pytest.approx(sum(report.tokens_after for report in reports), rel=0.03)


@pytest.mark.parametrize(
    ("pause", "ttl", "write", "is_warm"), [(9, 300, 3.75, 1), (900, 300, 3.75, 0), (900, 3600, 6, 1)]
)
def test_the_bill_is_at_the_models_cache_prices(tmp_path, pause, ttl, write, is_warm):
    events = [Prompt(source(1, 200)), *chores(1), Pause(pause), *chores(1)]
    total = savings(record(tmp_path / "session.json", events), "--ttl", ttl)["totals"]["none"]
    second = total["largest_request"]
    first = total["tokens"] - second
    cached = first * is_warm
    assert total["dollars"] == pytest.approx(((first + second - cached) * write + cached * 0.3) / 1e6)


@pytest.mark.parametrize(("pause", "has_note"), [(9, True), (900, False)])
def test_a_warm_cut_is_charged_its_note(tmp_path, throwaway_home, pause, has_note):
    steps = chores(60)
    events = [SESSION[0], *(event for step in steps for event in (step, Pause(pause)))]
    file = record(tmp_path / "session.json", events)
    usual = savings(file)["totals"]["light"]
    (throwaway_home / ".better-compact").mkdir(exist_ok=True)
    (throwaway_home / ".better-compact" / "settings.json").write_text('{"handover": false}')
    without = savings(file)["totals"]["light"]
    writing = usual["compactions"] * 700 * 15 / 1e6
    assert writing > 0
    assert usual["dollars"] > without["dollars"] + writing if has_note else usual == without


@pytest.mark.parametrize(("read_again", "expected"), [(False, 1), (True, 0)])
@pytest.mark.parametrize("as_patch", [False, True])
def test_an_edit_of_archived_text_is_a_reread(tmp_path, read_again, expected, as_patch):
    view, line = Step([read("/p/a.py", 1, 500, seed=1)]), source(1, 1)
    patch = Call("apply_patch", {"input": f"*** Update File: /p/a.py\n-{line}\n+pass"}, "Done")
    again = [Step([read("/p/a.py", 1, 5, seed=1)])] * read_again
    events = [SESSION[0], view, *SESSION[1:], *again, Step([patch if as_patch else edit("/p/a.py", line, "pass")])]
    found = savings(record(tmp_path / "session.json", events))
    assert (found["edits"], found["totals"]["none"]["rereads"], found["totals"]["max"]["rereads"]) == (1, 0, expected)


def test_it_changes_nothing_and_says_what_it_is(tmp_path, throwaway_home):
    file = record(tmp_path / "session.json", SESSION)
    before = snapshot(tmp_path)
    output = " ".join(run("savings", file, "--window", 20_000).split())
    assert all(word in output for word in ("none", "light", "moderate", "max", "$", "not a measure of task success"))
    assert snapshot(tmp_path) == before
    assert not list(throwaway_home.iterdir())


def test_a_compacted_file_is_replayed_as_it_was(tmp_path):
    file = record(tmp_path / "session.json", SESSION)
    before = savings(file)
    run("compact", file)
    assert savings(file) == before


def test_a_model_with_no_price_gets_no_bill(tmp_path):
    output = run("savings", record(tmp_path / "session.json", SESSION, model="home-made"))
    assert "no known price" in output
    assert "$" not in output


@pytest.mark.parametrize("command", ["savings", "context"])
def test_a_folder_with_no_session_says_so(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert "No session was found" in run(command, code=1)


@pytest.mark.parametrize("folder", ["claude-code", "pi", "opencode", "codex", "openai-chat"])
@pytest.mark.extended
def test_real_sessions_of_every_host_are_shown(tmp_path, folder):
    names = [name for name in corpus.names(f"{folder}/*") if isinstance(name, str)] or ["absent"]
    # The largest take most of a minute to replay under every preset, and the benchmark does that.
    file = corpus.unpack(SMALL_ONES.get(folder, names[-1]), tmp_path)
    window = 6_000 if folder == "openai-chat" else 60_000
    totals = json.loads(run("savings", file, "--json", "--window", window))["totals"]
    assert 0 < totals["max"]["tokens"] < totals["none"]["tokens"]
    assert "By tool" in run("context", file)
    run("report", file, "--window", window, "--output", tmp_path / "page.html")
    assert 'class="stub"' in (tmp_path / "page.html").read_text()
