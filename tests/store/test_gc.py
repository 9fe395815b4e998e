import os
import re
import shutil

import pytest

from better_compact import Compactor
from better_compact.core.host_state import HostState
from better_compact.engine.session import Session
from better_compact.formats.detection import format_named
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.closed import reachable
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
    assert "only copy" in run("gc")
    assert "in 1 archive\n" in run("gc", "--older-than", 0, "--dry-run")
    assert snapshot(home) == before


def test_it_keeps_the_originals_of_a_file_that_it_cannot_find(tmp_path, home):
    (tmp_path / "far/away").mkdir(parents=True)
    moved = compacted(tmp_path / "here").rename(tmp_path / "far/away/moved.json")
    output = tmp_path / "here/output.json"
    run(
        "compact",
        record(tmp_path / "input.json", [Prompt("Go."), *chores(12, start=70)]),
        "--output",
        output,
        "--window",
        10_000,
    )
    text = output.rename(tmp_path / "far/away/output.json").read_text()
    said = run("gc", "--older-than", 0, "--untracked")
    assert "Freed 0 bytes" in said and "originals are nowhere else" in said
    assert recalls(moved.read_text()) and recalls(text)
    run("restore", moved)
    assert SECRET in moved.read_text()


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
    stubbed = re.search(r"recall (bc:\d+)\]", text)[1]
    assert stubbed not in copy.read_text()
    run("gc", "--older-than", 0)
    assert SECRET in Compactor().recall(stubbed) and SECRET in reachable(copy)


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
    assert len(list(home.glob("backups/*"))) == len(list(home.glob("sessions/*.json"))) == 1
    assert len(list(home.glob("sessions/*.cuts"))) == 1
    assert recalls(other.read_text())


def live(home, session, start=0):
    agent = Agent(home, preset="light")
    agent.session = session
    agent.play([Prompt(f"Go, {session}."), *chores(12, start=start)])
    return agent


def test_yes_takes_only_a_whole_id_and_the_start_of_one_is_asked_about(home):
    live(home, "user-2"), live(home, "user-20", 50)
    run("gc", "--erase", "user-2", "--yes")
    before = snapshot(home)
    assert "only the start of user-20" in run("gc", "--erase", "user-2", "--yes", code=1)
    assert re.search(r" user-20 (?s:.*)for good\?", run("gc", "--erase", "user-2", input="n\n", code=1))
    assert snapshot(home) == before
    assert "Erased" in run("gc", "--erase", "user-2", input="y\n")
    assert "is empty" in run("gc")


def test_a_sessions_branches_go_with_it_and_ids_that_only_look_like_them_stay(home):
    for at, session in enumerate(["mine~1", "mine~2", "mine~0123456789ab"]):
        live(home, session, 20 * at)
    for branch in map(FolderStore().sessions.get, ["mine~1", "mine~2"]):
        FolderStore().sessions.put(branch._replace(trunk="mine"))
    assert "in 2 archives" in run("gc", "--erase", "mine", "--yes")
    assert [record.id for record in FolderStore().sessions.all()] == ["mine~0123456789ab"]


@pytest.mark.parametrize("then", ["", "compact", "restore", "restore compact"])
def test_a_renamed_file_is_erased_under_all_its_names(tmp_path, home, then):
    file = compacted(tmp_path).rename(tmp_path / "moved.json")
    for command in then.split():
        run(command, file, *(["--target-tokens", 500] if command == "compact" else []))
    run("gc", "--erase", file, "--yes")
    assert not list(home.glob("*/*"))


def test_forks_are_named_and_keep_their_refs_and_so_are_copies_that_lose_theirs(tmp_path):
    file = compacted(tmp_path)
    fork = shutil.copy(file, tmp_path / "fork.json")
    assert f"Its refs lead to {file}." in run("gc", "--erase", fork, "--yes", code=1)
    run("compact", fork, "--target-tokens", 500)
    assert f"gc --erase {file}\n" in run("gc", "--erase", fork, "--dry-run")
    assert f"gc --erase {fork}\n" in run("gc", "--erase", file, "--yes")
    assert SECRET in reachable(fork)
    copy = shutil.copy(fork, tmp_path / "copy.json")
    assert f"{copy} is a fork or a copy" in run("gc", "--erase", fork, "--yes")


def test_the_last_requests_of_sessions_that_were_never_cut_are_swept(home):
    def ask(session):
        Session(FolderStore(), session, format_named("anthropic")).prepare(HostState(window=9_000))

    live(home, "cut"), ask("old")
    for path in home.glob("sessions/*"):
        os.utime(path, (1e9, 1e9))
    ask("new")
    assert sorted(path.name[:3] for path in home.glob("sessions/*.pulse")) == ["cut", "new"]
    run("gc", "--older-than", 0)
    assert [path.name[:3] for path in home.glob("sessions/*.pulse")] == ["cut"]


@pytest.mark.parametrize("name", ["", "..", "/", "no-such-session"])
def test_erasing_needs_exactly_one_session(tmp_path, home, name):
    compacted(tmp_path, 1), compacted(tmp_path, 2)
    before = snapshot(home)
    assert "Nothing was removed" in run("gc", "--erase", name, "--yes", code=1)
    assert snapshot(home) == before
