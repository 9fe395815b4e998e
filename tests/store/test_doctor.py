import os

import pytest

from better_compact.hosts import host_named
from support.agent import Agent
from support.recorded import record, run, snapshot
from support.steps import Prompt, chores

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


def test_an_open_store_and_a_bad_setting_are_faults(home):
    home.chmod(0o755)
    (home / "settings.json").write_text('{"preset": "heavy"}')
    output = run("doctor", code=1)
    assert "mode to 700" in output
    assert "settings.json: preset" in output
