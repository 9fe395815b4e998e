"""A crash of ours is told as ours, once, and its traceback is kept."""

import io
import json
import os
import subprocess
import sys

import pytest

from better_compact import Compactor
from better_compact.engine import planning
from better_compact.engine.bookkeeping import Bookkeeper
from better_compact.hosts import host_named
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import encode
from better_compact.store.folder import FolderStore
from support import closed
from support.agent import Agent
from support.recorded import run
from support.steps import Prompt, chores
from support.tagged import task

WORDS = "from the request"


def crash(*arguments):
    return {}[WORDS]


@pytest.fixture
def log(throwaway_home, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(planning, "make_plan", crash)
    return throwaway_home / ".better-compact" / "errors.log"


def assert_kept_once(log):
    text = log.read_text()
    assert text.count("in crash\n") == 1 and "KeyError" in text and WORDS not in text
    assert log.stat().st_mode & 0o077 == 0


def test_on_the_command_line_the_file_is_not_blamed(log, tmp_path):
    path = closed.saved(closed.recorded("one"), tmp_path)
    original, said = path.read_bytes(), run("compact", path, "--window", 20_000, code=1)
    assert f"The fault is Better Compact's. Please report this, with the traceback in {log}" in said
    assert str(path) not in said and path.read_bytes() == original
    assert_kept_once(log)
    assert f"{log} has tracebacks" in run("doctor")


def test_in_a_live_session_requests_go_out_unchanged(log):
    agent = Agent(log.parent, preset="light")
    last = agent.play([Prompt("Go."), *chores(12)])
    assert last.result.messages == last.history
    assert sum(str(log) in warning for turn in agent.turns for warning in turn.result.report.warnings) == 1
    assert_kept_once(log)


def test_behind_the_bridge(log):
    output = io.BytesIO()
    Peer(output, FolderStore().log).listen(
        io.BytesIO(encode(id=1, method="go") + encode(id=2, method="go")), {"go": crash}
    )
    assert [str(log) in json.loads(line)["error"]["message"] for line in output.getvalue().splitlines()] == [True] * 2
    assert_kept_once(log)


def test_piped_output_survives_a_locale_that_lacks_its_characters(tmp_path):
    (folder := tmp_path / "記録").mkdir()
    command = [sys.executable, "-m", "better_compact", "compact", closed.saved(closed.recorded("one"), folder)]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "記録" in done.stdout.decode()


@pytest.mark.parametrize("host", ["pi", "codex"])
def test_a_plugin_whose_python_has_moved_uses_the_one_on_the_path(host, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/gone/python")
        host_named(host).install()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert any(finding.remedy for finding in host_named(host).check())
    (tmp_path / "better-compact").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m better_compact "$@"\n')
    (tmp_path / "better-compact").chmod(0o755)
    assert not any(finding.remedy for finding in host_named(host).check())


def test_a_fault_in_the_ledger_fails_no_request(monkeypatch):
    monkeypatch.setattr(Bookkeeper, "note", lambda *_, **__: 1 / 0)
    compactor = Compactor(window=4_000, preset="light")

    first, second = (compactor.prepare(task("job"), "main") for _ in range(2))

    assert first.report.compacted and first.messages == second.messages
    assert "ZeroDivisionError" in second.report.warnings[0]
