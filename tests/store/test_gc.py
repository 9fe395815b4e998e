import os
import re

import pytest

from better_compact import Compactor, UnknownRef
from support.agent import Agent
from support.recorded import record, run, snapshot
from support.steps import Prompt, Step, chores, log, shell

SECRET = "token sk-not-a-real-key"


@pytest.fixture
def home(throwaway_home):
    return throwaway_home / ".better-compact"


def compacted(folder, seed=0):
    folder.mkdir(exist_ok=True)
    events = [
        Prompt("Go."),
        Step([shell("env", f"{log(seed, 40)}\n{SECRET}\n{log(seed, 40)}")]),
        *chores(9, start=seed),
    ]
    file = record(folder / f"session-{seed}.json", events)
    run("compact", file, "--window", 10_000)
    return file


def recalls(text):
    refs = re.findall(r"bc:\d{18}", text)
    return refs and all(Compactor().recall(ref) for ref in refs)


def test_it_only_shows_unless_asked(tmp_path, home):
    assert "is empty" in run("gc")
    compacted(tmp_path).unlink()
    before = snapshot(home)
    assert "gone" in run("gc")
    assert "in 1 archive\n" in run("gc", "--older-than", 0, "--dry-run")
    assert snapshot(home) == before


def test_it_frees_only_what_is_gone_and_old_enough(tmp_path, home):
    kept, old = compacted(tmp_path, 100), compacted(tmp_path, 200)
    for path in snapshot(home):
        os.utime(path, (1e9, 1e9))
    recent = compacted(tmp_path, 300)
    texts = {file: file.read_text() for file in (kept, old, recent)}
    old.unlink()
    recent.unlink()
    assert "in 1 archive\n" in run("gc", "--older-than", 30)
    assert recalls(texts[kept])
    assert recalls(texts[recent])
    with pytest.raises(UnknownRef):
        recalls(texts[old])
    assert len(list(home.glob("backups/*"))) == 2
    run("restore", kept)


def test_it_keeps_what_a_renamed_file_refers_to(tmp_path):
    moved = compacted(tmp_path).rename(tmp_path / "moved.json")
    assert "another session refers to it" in run("gc", "--older-than", 0)
    assert recalls(moved.read_text())


def test_it_keeps_what_a_fork_in_a_hosts_folder_refers_to(tmp_path, throwaway_home):
    fork = throwaway_home / ".claude" / "projects" / "elsewhere" / "fork.jsonl"
    fork.parent.mkdir(parents=True)
    compacted(tmp_path).rename(fork)
    run("gc", "--older-than", 0)
    assert recalls(fork.read_text())


def test_it_keeps_what_another_archive_refers_to(tmp_path):
    first = compacted(tmp_path / "a")
    text, copy = first.read_text(), tmp_path / "copy.json"
    copy.write_text(text)
    first.unlink()
    run("compact", copy, "--target-tokens", 500)
    assert "[archived: ok, 81 lines" in text
    assert "[archived: ok, 81 lines" not in copy.read_text()
    run("gc", "--older-than", 0)
    assert recalls(text)


def test_a_session_with_no_file_stays_unless_asked_and_then_mends_itself(home):
    agent = Agent(home)
    before = agent.play([Prompt("Go."), *chores(12)]).request.text
    run("gc", "--older-than", 0)
    assert recalls(before)
    run("gc", "--older-than", 0, "--untracked")
    assert not list(home.glob("*/*"))
    assert log(0, 60) in agent.reachable(agent.send())


def test_erasing_a_session_leaves_no_trace_of_its_output_and_spares_others(tmp_path, home):
    file, other = compacted(tmp_path), tmp_path / "other.json"
    record(other, [Prompt("Go."), *chores(12, start=50)])
    run("compact", other, "--window", 10_000)
    before = snapshot(home)
    run("gc", "--erase", file, input="n\n", code=1)
    run("gc", "--erase", file, "--dry-run")
    assert snapshot(home) == before
    assert any(SECRET.encode() in data for data in before.values())
    run("gc", "--erase", file, "--yes")
    assert not any(SECRET.encode() in data for data in snapshot(home).values())
    assert len(list(home.glob("backups/*"))) == len(list(home.glob("sessions/*"))) == 1
    assert recalls(other.read_text())


@pytest.mark.parametrize("name", ["", "..", "/", "no-such-session"])
def test_erasing_needs_exactly_one_session(tmp_path, home, name):
    compacted(tmp_path, 1), compacted(tmp_path, 2)
    before = snapshot(home)
    assert "Nothing was removed" in run("gc", "--erase", name, "--yes", code=1)
    assert snapshot(home) == before
