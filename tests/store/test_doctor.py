import os
import re

import pytest

from better_compact.hosts import host_named
from support import closed
from support.agent import Agent
from support.recorded import record, run, snapshot
from support.steps import Prompt, chores, log

SESSION = [Prompt("Go."), *chores(12)]


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, so that no host of this machine is run."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.fixture
def home(throwaway_home, tmp_path):
    home = throwaway_home / ".better-compact"
    Agent(home).play(SESSION)
    run("compact", record(tmp_path / "session.json", SESSION), "--window", 10_000)
    return home


def test_a_fresh_machine_has_no_faults_and_gets_no_files(throwaway_home):
    assert "No faults" in run("doctor")
    assert not list(throwaway_home.iterdir())


def test_a_used_store_is_sound(home):
    before = snapshot(home)
    assert "is sound. Archives: 2" in run("doctor")
    assert snapshot(home) == before


@pytest.mark.parametrize(
    ("script", "expected", "code"),
    [
        ("echo {tested} '(Claude Code)'", "the tested version", 0),
        ("echo 99.0.0", "newer than the tested", 0),
        ("echo 1.0.0", "Upgrade Claude Code", 1),
        ("exit 3", "does not answer --version", 1),
    ],
)
def test_a_hosts_version_is_set_against_the_tested_one(programs, script, expected, code):
    (programs / "claude").write_text(f"#!/bin/sh\n{script.format(tested=host_named('claude-code').tested_version)}\n")
    (programs / "claude").chmod(0o755)
    output = run("doctor", code=code)
    assert expected in output
    assert "better-compact install claude-code" in output


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("transcripts/*", "not whole records"),
        ("plans/*", "makes a new one"),
        ("sessions/*.json", "is damaged"),
        ("backups/*/*", "`restore` cannot use it"),
    ],
)
def test_damage_is_found_and_has_a_remedy(home, pattern, expected):
    for path in home.glob(pattern):
        os.truncate(path, path.stat().st_size - 9)
    assert expected in run("doctor", code=1)


@pytest.mark.parametrize("share", [None, 0, 0.5, 0.99])
@pytest.mark.parametrize("flags", [[()], [("--aggressive",)], [(), ("--target-tokens", "1500")]])
def test_a_transcript_that_lost_its_end_is_mended_from_the_backup(tmp_path, throwaway_home, share, flags):
    path = closed.saved(closed.recorded("one"), tmp_path)
    for each in flags:
        assert closed.compact(path, "--window", 20_000, *each)["compacted"]
    before, (transcript,) = closed.reachable(path), throwaway_home.glob(".better-compact/transcripts/*")
    transcript.unlink() if share is None else os.truncate(transcript, int(transcript.stat().st_size * share))
    assert re.search(f"Session {closed.SESSION} had dead refs.*\n.*All are mended", run("doctor", code=1))
    assert sorted(closed.reachable(path).split("\n")) == sorted(before.split("\n"))
    assert "No faults" in run("doctor")


def test_damage_that_changes_no_date_is_mended(home, tmp_path):
    (transcript,) = (path for path in home.glob("transcripts/*.txt") if not path.name.startswith("main"))
    status, line = transcript.stat(), log(0, 60).split("\n")[30].encode()
    transcript.write_bytes(transcript.read_bytes().replace(line, bytes(len(line))))
    os.utime(transcript, ns=(status.st_atime_ns, status.st_mtime_ns))
    run("gc", "--erase", "main", "--yes")
    assert "All are mended" in run("doctor", code=1)
    assert log(0, 60) in closed.reachable(tmp_path / "session.json")


def test_each_remedy_for_dead_refs_clears_its_fault(home, tmp_path):
    for path in [*home.glob("transcripts/*"), *home.glob("backups/*/*")]:
        path.unlink()
    said = run("doctor", code=1)
    assert "The plan of session main has dead refs" in said
    assert f"gc --erase {tmp_path / 'session.json'}`" in said
    Agent(home).play(SESSION)
    run("gc", "--erase", tmp_path / "session.json", "--yes")
    assert "No faults" in run("doctor")


def test_a_write_that_was_cut_short_is_no_fault(home):
    for path in home.glob("transcripts/*"):
        with path.open("ab") as file:
            file.write(b"\n=== call bc:123456789012345678 900 ===\nthe start of")
    assert "not whole records" in run("doctor")


def test_an_open_store_and_a_bad_setting_are_faults(home):
    home.chmod(0o755)
    (home / "settings.json").write_text('{"preset": "heavy"}')
    output = run("doctor", code=1)
    assert "mode to 700" in output
    assert "settings.json: preset" in output


@pytest.mark.parametrize(
    ("version", "behaviour", "expected", "code"),
    [
        ("1.19.5", "exit 9", "the tested version", 0),
        ("2.2.5", "exit 9", "the tested version", 0),
        ("1.20.0", "echo '\"better-compact-summary\"'", "1.20.0 was started, and it loads the plugin", 0),
        ("1.20.0", "echo {}", "it ran without it", 1),
        ("3.0.0", "echo rpc.unavailable; read line", "it started without it", 1),
        ("3.0.0", "echo Unknown command >&2; exit 2", "it failed (Unknown command)", 1),
    ],
)
def test_an_untested_version_is_started_to_see_the_plugin_load(programs, version, behaviour, expected, code):
    (programs / "opencode").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n{behaviour}\n')
    (programs / "opencode").chmod(0o755)
    installed = run("install", "opencode", code=code)
    assert expected in run("doctor", code=code)
    assert expected in installed or "tested" in expected
