"""Upgrades and `gc`, while the real Claude Code depends on the package and its store."""

import shutil
import sys
from pathlib import Path

import click
import pytest

from better_compact.hosts.claude_code.record import RECALL_TOOL
from support.claude_plugin import (
    LIGHT,
    Running,
    archived,
    asides,
    boundaries,
    calling,
    delegating,
    install,
    is_pruned,
    is_subagents,
    next_request,
    ref_of_fact,
    refs_in,
    use_settings,
    work,
)
from support.model_server import NOTE, in_order
from support.sandbox import HOSTS_BIN, REPO

pytestmark = pytest.mark.host
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def wheel(sandbox):
    source = sandbox.root / "source"
    shutil.copytree(REPO / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, source)
    sandbox.run(*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", sandbox.root, source)
    shutil.rmtree(source)
    return next(sandbox.root.glob("*.whl"))


def environment(sandbox):
    """One that has this interpreter's dependencies, and cannot import the checkout."""
    folder = sandbox.root / "my environment"
    sandbox.run(sys.executable, "-m", "venv", "--without-pip", folder)
    sandbox.write(next(folder.glob("lib/*/site-packages")) / "dependencies.pth", str(Path(click.__file__).parents[1]))
    return folder / "bin"


def collect(sandbox):
    return sandbox.ours("gc", "--older-than", "0").stdout


def recalled(sandbox, ref):
    return sandbox.ours("recall", ref, check=False).stdout


def test_a_wheel_installs_the_plugin_and_can_be_replaced_under_a_running_host(claude_code, server, sandbox):
    pytest.importorskip("hatchling")
    package, programs = wheel(sandbox), environment(sandbox)
    pip = (*PIP, "--python", programs / "python")
    sandbox.env["PATH"] = f"{HOSTS_BIN}:/usr/bin:/bin"

    def set_up():
        sandbox.run(*pip, "install", "--no-index", "--no-deps", "--no-compile", "--ignore-installed", package)
        sandbox.run(programs / "better-compact", "install", "claude-code")

    set_up()
    use_settings(claude_code, **LIGHT)
    running, task = Running(claude_code), claude_code.long_task(45_000, step_tokens=6_000)
    running.say("Read all the parts.")
    running.say("/compact")
    before = running.say("Before the upgrade.")

    sandbox.run(*pip, "uninstall", "--yes", "better-compact")
    during = running.say("During the upgrade.")
    assert "No module named better_compact" in running.told
    assert "During the upgrade." in during.text and refs_in(during) == refs_in(before)

    set_up()
    task.tokens += 20_000
    running.say("After the upgrade.")
    running.say("/compact")
    first = ref_of_fact(before, sandbox.state, task.facts[0])
    server.script = in_order(calling("ToolSearch", query=f"select:{RECALL_TOOL}"), calling(RECALL_TOOL, ref=first))
    after = running.say("Recall it.")
    assert is_pruned(after) and set(archived(after, sandbox.state)) > set(refs_in(before))
    assert task.facts[0] in after.results[-1].text
    assert not asides(server) and not server.refusals


def test_gc_keeps_an_archive_while_the_session_its_subagent_or_a_fork_refers_to_it(claude_code, server, sandbox):
    host = install(claude_code, {"maxTokens": 36_000})
    subtask = delegating(host, [], "general-purpose", 50_000)
    host.prompt("Delegate.")
    *_, subagents = filter(is_subagents, server.agent_requests)
    # Files of another size, so that neither archive holds the other's refs.
    task = host.long_task(48_000, step_tokens=5_000)
    host.prompt("Read on.", resume=True)
    path, own = host.session_files()[-1], ref_of_fact(server.agent_requests[-1], sandbox.state, task.facts[0])
    delegated = ref_of_fact(subagents, sandbox.state, subtask.facts[1])
    assert "Freed 0 bytes" in collect(sandbox)
    assert subtask.facts[1] in recalled(sandbox, delegated)

    assert own in archived(next_request(host, "Fork it.", "--fork-session"), sandbox.state)
    path.unlink()
    shutil.rmtree(path.with_suffix(""))
    assert "Kept, because another session refers to it" in collect(sandbox)
    assert task.facts[0] in recalled(sandbox, own)

    shutil.rmtree(path.parent)
    collect(sandbox)
    assert not recalled(sandbox, own) and not recalled(sandbox, delegated)


def test_a_session_with_no_file_is_pruned_and_is_not_taken_for_deleted(claude_code, server, sandbox):
    server.anthropic.binds_thinking = True
    host = install(claude_code, window=100_000, model="claude-opus-5-6")
    running, task = Running(host, "--no-session-persistence"), host.long_task(75_000, step_tokens=6_000)
    request = running.say("Read all the parts.")
    assert is_pruned(request) and NOTE in request.text and not asides(server) and not server.refusals
    collect(sandbox)
    assert task.facts[0] in recalled(sandbox, ref_of_fact(request, sandbox.state, task.facts[0]))


def test_a_file_that_was_moved_away_until_its_archive_went_gets_it_back(claude_code, server, sandbox):
    host = install(claude_code, {"maxTokens": 40_000, "handover": False})
    task, path = work(host, 80_000), host.session_files()[-1]
    request = server.agent_requests[-1]
    before = archived(request, sandbox.state)
    path.rename(sandbox.root / "moved")
    sandbox.ours("gc", "--older-than", "0")
    assert len(boundaries(sandbox.root / "moved")) > 1 and not list(sandbox.state.glob("transcripts/*"))

    (sandbox.root / "moved").rename(path)

    assert task.facts[0] in host.prompt("/better-compact:search checksum of part 0 is", resume=True).stdout
    assert archived(request, sandbox.state) == before
