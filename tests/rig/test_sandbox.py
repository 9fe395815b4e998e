import os
import shutil
from pathlib import Path

import psutil
import pytest

from support import corpus
from support.hosts.base import require
from support.sandbox import Sandbox, wait_until


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_every_test_has_an_empty_home(throwaway_home):
    assert Path.home() == throwaway_home
    assert Path(os.environ["BETTER_COMPACT_HOME"]).parent == throwaway_home
    assert list(throwaway_home.iterdir()) == []


def test_programs_inherit_nothing(sandbox, monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", "1")
    seen = dict(line.split("=", 1) for line in sandbox.run("env").stdout.splitlines())
    assert "FROM_OUTSIDE" not in seen
    assert seen["HOME"] == str(sandbox.home)


def test_a_timeout_ends_the_programs_children_and_no_others(sandbox):
    bystander = sandbox.start("sleep", "60")
    with pytest.raises(AssertionError, match="timed out"):
        sandbox.run("sh", "-c", "sleep 60 & echo $! > child; wait", timeout=1)
    assert wait_until(lambda: has_ended(int((sandbox.project / "child").read_text())), timeout=5)
    assert bystander.poll() is None


def test_a_terminal_takes_keys_and_ends_with_its_sandbox():
    require(shutil.which("tmux"), "tmux is not installed")
    with Sandbox() as sandbox:
        terminal = sandbox.terminal("sh", "-c", 'echo $$ > pid; read line; echo "got $line"; sleep 60')
        terminal.submit("this;")
        terminal.wait_for("got this;")
        pid = int((sandbox.project / "pid").read_text())
    assert wait_until(lambda: has_ended(pid), timeout=5)
    assert not sandbox.root.exists()


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_an_absent_host_skips_unless_hosts_are_required(monkeypatch, required, outcome):
    monkeypatch.setenv("BETTER_COMPACT_REQUIRE_HOSTS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        require(False, "absent")
    assert raised.type is outcome


@pytest.mark.parametrize("name", corpus.names("odd/pi-*"))
def test_a_recorded_transcript_unpacks(name, tmp_path):
    assert corpus.unpack(name, tmp_path).read_text().startswith("{")
