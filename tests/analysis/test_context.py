import json
import re
import time

import pytest

from better_compact import Compactor
from support.recorded import record, run
from support.steps import Prompt, Step, chores, log, read, shell

SESSION = [Prompt("Fix it."), Step([read("/p/huge.py", 1, 400)]), *chores(20)]


def test_it_shows_kinds_tools_and_the_largest_item_as_bars(tmp_path):
    output = run("context", record(tmp_path / "session.json", SESSION))
    assert re.search(r"By kind\n +tool traffic +[\d,]+ █{24}", output)
    assert re.search(r"By tool\n +Bash .*\n +Read ", output)
    assert re.search(r"Largest items\n +Read /p/huge.py", output)
    assert "of 200,000 tokens" in output
    assert "Plan    none" in output


@pytest.mark.parametrize(("ago", "expected"), [(100, r"0:0[123]:\d\d left of 0:05:00"), (900, "expired 0:")])
def test_it_shows_how_long_the_cache_has_left(tmp_path, ago, expected):
    assert re.search(expected, run("context", record(tmp_path / "session.json", SESSION, start=time.time() - ago)))


def test_it_shows_the_plan_that_a_live_session_replays(tmp_path):
    file = record(tmp_path / "session.json", SESSION)
    report = (
        Compactor(window=20_000, preset="light").prepare(json.loads(file.read_text())["messages"], str(file)).report
    )
    output = run("context", file)
    assert f"about {report.tokens_after:,} of 20,000 tokens" in output
    assert "active:" in output
    assert all(stage in output for stage in report.stages)


def test_it_counts_the_stubs_of_a_compacted_file(tmp_path):
    file = record(tmp_path / "session.json", SESSION)
    run("compact", file, "--window", 20_000)
    assert f"{file.read_text().count('[archived')} stubs" in run("context", file)


def test_session_text_cannot_drive_the_terminal(tmp_path):
    events = [SESSION[0], Step([shell("\x1b]0;owned\x07 [red]x[/] :boom: \ud83d", log(1, 50))])]
    output = run("context", record(tmp_path / "session.json", events), env={"COLUMNS": "120"})
    assert r"\x1b]0;owned\x07 [red]x[/] :boom: \ud83d" in output
