"""On the real hosts, a session that is run without persistence leaves nothing of its content with us."""

import os
import signal

import pytest

from support import claude_plugin
from support.model_server import in_order
from support.pi_family import Rpc, install
from support.proxy import RunningProxy
from support.recorded import snapshot
from support.sandbox import wait_until

pytestmark = pytest.mark.host
TASK = "Read every part."


def holds(sandbox, text):
    return any(text.encode() in data for data in snapshot(sandbox.state).values())


def left(sandbox):
    return [path.relative_to(sandbox.state) for path in sandbox.state.glob("*/*")]


def watched(host, tokens, at_the_end=lambda: None):
    """A long task, and whether its first fact was in our store when the model was last asked."""
    task, seen = host.long_task(tokens, step_tokens=6_000), []

    def script(request):
        reply = task(request)
        if request.is_agent and not reply.calls:
            seen.append(any(task.facts[0] in path.read_text() for path in host.sandbox.state.glob("transcripts/*.txt")))
            at_the_end()
        return reply

    host.server.script = script
    return task, seen


@pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)
def test_no_session_leaves_nothing_by_the_time_the_host_exits(host, sandbox):
    task, seen = watched(install(host.configure(window=50_000)), 55_000)
    host.prompt(TASK, "--no-session")
    assert seen == [True] and left(sandbox) == [] and not holds(sandbox, task.facts[0][-13:-1])


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_what_a_killed_pi_left_goes_at_once_or_at_the_next_start(pi, sandbox, kill):
    rpc = Rpc(install(pi.configure(window=50_000)), "--no-session")
    task, _ = watched(pi, 55_000)
    rpc.prompt(TASK)
    sandbox.ours("gc")
    assert holds(sandbox, task.facts[0])
    kill(rpc.process.pid, signal.SIGKILL)
    rpc.process.wait()
    if kill is os.killpg:
        assert holds(sandbox, task.facts[0])
        pi.server.script = in_order()
        pi.prompt("Hello.")
    wait_until(lambda: [path for path in left(sandbox) if path.suffix != ".pulse"] == [])
    assert not holds(sandbox, task.facts[0][-13:-1])


@pytest.mark.parametrize("way", ["variable", "killed"])
def test_claude_code_leaves_nothing(claude_code, sandbox, way):
    host = claude_plugin.install(claude_code, window=100_000)
    task, seen = watched(host, 75_000)
    if way == "killed":
        running = claude_plugin.Running(host, "--no-session-persistence")
        running.say(TASK)
        os.killpg(running._process.pid, signal.SIGKILL)
    else:
        host.prompt(TASK, env={"CLAUDE_CODE_SKIP_PROMPT_HISTORY": "1"})
    wait_until(lambda: left(sandbox) == [])
    assert seen == [True] and not holds(sandbox, task.facts[0][-13:-1])


def test_claude_code_resumed_without_persistence_leaves_only_what_its_file_holds(claude_code, sandbox):
    host = claude_plugin.install(claude_code, window=100_000)
    saved, _ = watched(host, 75_000)
    host.prompt(TASK)
    before = snapshot(sandbox.state / "transcripts")
    _, seen = watched(host, 90_000, lambda: seen.append(holds(sandbox, "A word in confidence.")))
    host.prompt("A word in confidence.", "--no-session-persistence", resume=True)
    wait_until(lambda: not any(sandbox.state.glob("leases/*")))
    assert seen == [True, True] and not holds(sandbox, "A word in confidence.")
    assert snapshot(sandbox.state / "transcripts") == before and holds(sandbox, saved.facts[0])


def test_claude_code_behind_a_proxy_that_goes_on_leaves_nothing(claude_code, server, sandbox):
    claude_code.configure(url=RunningProxy(sandbox, server.url, "--window", "50000").url)
    _, seen = watched(claude_code, 55_000)
    claude_code.prompt(TASK, "--no-session-persistence")
    assert seen == [True]
    wait_until(lambda: left(sandbox) == [])


def test_codex_keeps_an_archive_only_for_a_session_that_has_a_rollout(codex, sandbox):
    codex.configure(window=50_000)
    task, seen = watched(codex, 55_000)
    sandbox.run("better-compact", "codex", "--run", "exec", "--ephemeral", TASK)
    assert seen == [True] and left(sandbox) == [] and not holds(sandbox, task.facts[0][-13:-1])

    task, seen = watched(codex, 55_000)
    sandbox.run("better-compact", "codex", "--run", "exec", TASK)
    assert holds(sandbox, task.facts[0]) and "in use" in sandbox.ours("gc").stdout
    codex.session_files()[0].unlink()
    assert "Freed 0 bytes" not in sandbox.ours("gc", "--older-than", "0").stdout and left(sandbox) == []


def test_what_a_killed_codex_and_its_proxy_left_goes_at_the_next_start(codex, sandbox):
    codex.configure(window=50_000)
    _, seen = watched(codex, 55_000, lambda: os.killpg(wrapper.pid, signal.SIGKILL))
    wrapper = sandbox.start("better-compact", "codex", "--run", "exec", "--ephemeral", TASK)
    wrapper.wait(120)
    assert seen == [True]
    wait_until(lambda: "is empty" in sandbox.ours("gc").stdout)
    assert left(sandbox) == []
