"""Both ways to install the plugin."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code.host import HOST, PLUGIN
from better_compact.hosts.claude_code.view import RECALL_TOOL
from support.claude_plugin import (
    Running,
    asides,
    boundaries,
    calling,
    install,
    is_pruned,
    next_request,
    ref_of_fact,
    then,
    work,
)
from support.model_server import in_order, prefix_changes
from support.sandbox import HOSTS_BIN, NO_HOSTS, REPO


@pytest.fixture
def config(throwaway_home, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("DISABLE_COMPACT", raising=False)
    monkeypatch.chdir(throwaway_home)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(throwaway_home / "my config"))
    return throwaway_home / "my config"


@pytest.fixture
def marketplace(claude_code, sandbox):
    """A copy of the repository's manifest and plugin, since the host writes into what it loads."""
    root = sandbox.root / "repository"
    shutil.copytree(REPO / ".claude-plugin", root / ".claude-plugin")
    source = json.loads((root / ".claude-plugin/marketplace.json").read_text())["plugins"][0]["source"]
    shutil.copytree(REPO / source, root / source)
    claude_code.configure(window=100_000)
    for path in (root, root / source):
        assert "Validation passed" in claude_code.run("plugin", "validate", path).stdout
    claude_code.run("plugin", "marketplace", "add", root)
    claude_code.run("plugin", "install", "better-compact@better-compact")
    return claude_code


def faults():
    return [finding.text for finding in HOST.check() if finding.remedy]


def test_the_plugin_has_the_packages_version():
    assert json.loads((PLUGIN / ".claude-plugin/plugin.json").read_text())["version"] == version("better-compact")


def test_install_and_uninstall_are_idempotent_and_leave_the_rest_alone(config):
    (config / "skills/mine").mkdir(parents=True)
    (config / "settings.json").write_text("{ // mine\n}")
    before = sorted(config.rglob("*"))
    assert not HOST.is_installed()
    assert "Installed" in HOST.install()[0] and "already" in HOST.install()[0] and "/rewind" in HOST.install()[-1]
    assert HOST.is_installed() and faults() == []
    assert "Removed" in HOST.uninstall()[0] and "not installed" in HOST.uninstall()[0]
    assert sorted(config.rglob("*")) == before and (config / "settings.json").read_text() == "{ // mine\n}"


def test_a_skill_of_the_same_name_is_not_overwritten(config):
    (config / "skills/better-compact").mkdir(parents=True)
    (config / "skills/better-compact/SKILL.md").write_text("Mine.")
    with pytest.raises(InvalidInput, match="holds something else"):
        HOST.install()
    HOST.uninstall()
    assert (config / "skills/better-compact/SKILL.md").read_text() == "Mine."


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("skills/better-compact/hooks/index.mjs", "// older", "out of date"),
        ("skills/better-compact/.mcp.json", "{", "damaged"),
        ("skills/better-compact/.mcp.json", '{"mcpServers": {"archive": {"command": "/gone", "args": []}}}', "reach"),
        ("settings.json", '{"disableAllHooks": true}', "disableAllHooks"),
        ("settings.json", '{"env": {"DISABLE_COMPACT": "1"}}', "DISABLE_COMPACT"),
        ("settings.json", '{"enabledPlugins": {"better-compact@skills-dir": false}}', "disabled"),
    ],
)
def test_check_names_what_is_wrong(config, name, text, fault):
    HOST.install()
    (config / name).write_text(text)
    (found,) = faults()
    assert fault in found


@pytest.mark.host
@pytest.mark.parametrize(
    ("user", "project", "local", "is_on"),
    [
        ({}, {"disableAllHooks": True}, {}, False),
        ({}, {"disableAllHooks": True}, {"disableAllHooks": False}, True),
        ({}, {}, {"enabledPlugins": {"better-compact@skills-dir": False}}, False),
        ({"env": {"DISABLE_COMPACT": "1"}}, {}, {}, False),
    ],
)
def test_doctor_finds_a_fault_just_where_the_host_does_not_prune(claude_code, sandbox, user, project, local, is_on):
    host = install(claude_code, settings=user)
    sandbox.write(sandbox.project / ".claude/settings.json", project)
    sandbox.write(sandbox.project / ".claude/settings.local.json", local)
    host.prompt("Hello.")
    assert ("Better Compact found nothing" in host.prompt("/compact", resume=True, check=False).stdout) is is_on
    assert ("No faults" in sandbox.ours("doctor", env=NO_HOSTS, check=False).stdout) is is_on


@pytest.mark.host
def test_the_marketplaces_plugin_prunes_and_recalls_from_a_store_elsewhere(marketplace, server, sandbox):
    sandbox.env["BETTER_COMPACT_HOME"] = str(sandbox.root / "my store")
    task = work(marketplace, 75_000)
    assert is_pruned(server.agent_requests[-1]) and not asides(server)
    ref = ref_of_fact(server.agent_requests[-1], sandbox.root / "my store", task.facts[0])
    server.script = in_order(calling("ToolSearch", query=f"select:{RECALL_TOOL}"), calling(RECALL_TOOL, ref=ref))
    marketplace.prompt("Recall it.", resume=True)
    assert task.facts[0] in server.agent_requests[-1].results[-1].text and not sandbox.state.exists()
    assert "reaches Python" in sandbox.ours("doctor", env=NO_HOSTS, check=False).stdout


@pytest.mark.host
def test_the_marketplaces_plugin_says_how_to_get_python(marketplace, sandbox):
    terminal = marketplace.terminal(env={"PATH": f"{HOSTS_BIN}:/usr/bin:/bin"})
    terminal.wait_for("Install the better-compact Python package")
    doctor = sandbox.run(sys.executable, "-m", "better_compact", "doctor", env={"PATH": "/nowhere"}, check=False)
    assert doctor.returncode == 1 and "Put `better-compact` on PATH" in doctor.stdout


@pytest.mark.host
def test_installed_both_ways_it_still_prunes_once(marketplace, server, sandbox):
    said = sandbox.ours("install", "claude-code").stdout
    assert "marketplace's copy is installed too, and is loaded in this one's place" in said
    (marketplace.config_dir / "skills/better-compact/hooks/index.mjs").write_text("export function register() {}")
    work(marketplace, 75_000)
    assert is_pruned(server.agent_requests[-1]) and not asides(server)
    assert len(boundaries(marketplace.session_files()[-1])) == len(prefix_changes(server.agent_requests))


@pytest.mark.host
def test_uninstall_after_use_leaves_nothing(claude_code, sandbox):
    install(claude_code, recall=True).terminal().close()
    sandbox.ours("uninstall", "claude-code")
    assert list((claude_code.config_dir / "skills").iterdir()) == []


@pytest.mark.host
def test_when_its_python_has_moved_it_uses_the_command_on_the_path(claude_code, server, sandbox):
    host = install(claude_code, recall=True, window=100_000)
    launcher = host.config_dir / "skills/better-compact/bin/better-compact"
    launcher.write_text(launcher.read_text().replace(sys.executable, "/gone/python"))
    sandbox.write(sandbox.project / "better-compact", "#!/bin/sh\necho The project's own").chmod(0o700)
    lost = sandbox.run(launcher, "--version", env={"PATH": f"{launcher.parent}:.:/nowhere"}, check=False)
    assert (lost.returncode, lost.stdout) == (127, "") and "/gone/python is gone" in lost.stderr

    task = work(host, 75_000)
    ref = ref_of_fact(server.agent_requests[-1], sandbox.state, task.facts[0])
    server.script = in_order(calling("ToolSearch", query=f"select:{RECALL_TOOL}"), calling(RECALL_TOOL, ref=ref))
    host.prompt("Recall it.", resume=True)
    assert task.facts[0] in server.agent_requests[-1].results[-1].text and not asides(server)


@pytest.mark.host
def test_the_plugin_that_version_1_installed_works_on_and_its_sessions_too(claude_code, server, sandbox):
    host = install(claude_code, recall=True, window=100_000)
    folder = host.config_dir / "skills/better-compact"
    shutil.rmtree(folder / "hooks")
    shutil.copytree(Path(__file__).with_name("plugin-1"), folder / "hooks")
    sandbox.write(folder / "hooks/hooks.json", {"modules": ["./index.mjs"]})
    server_entry = {"command": sys.executable, "args": ["-E", "-P", "-m", "better_compact", "mcp"]}
    sandbox.write(folder / ".mcp.json", {"mcpServers": {"archive": server_entry}})

    running, task = Running(host), host.long_task(100_000, step_tokens=6_000)
    request = running.say("Read all the parts.")
    assert is_pruned(request) and "Read all the parts." in request.user_texts and len(request.calls) > 3
    running.say("/better-compact:status")
    assert "Preset light" in running.told and "out of date" in running.told and "Active plan" in running.told
    running.close()

    sandbox.ours("install", "claude-code")
    host.prompt("/compact", resume=True)
    request = next_request(host)
    assert is_pruned(request) and ref_of_fact(request, sandbox.state, task.facts[0])
    assert not asides(server) and not server.refusals


@pytest.mark.host
def test_where_no_request_reaches_the_plugin_it_cuts_alone_and_costs_no_summary(claude_code, server, sandbox):
    host = install(claude_code, window=100_000)
    hooks = host.config_dir / "skills/better-compact/hooks/compaction.mjs"
    hooks.write_text(hooks.read_text().replace("{ url: MODEL_REQUEST }", '{ url: "never" }'))
    sandbox.write(sandbox.project / ".claude/skills/tidy/SKILL.md", "---\ndescription: Tidy\n---\nSort the imports.")
    then(host, [calling("Skill", skill="tidy")], 75_000)
    host.prompt("Read all the parts.", "--allowedTools", "Skill")
    host.prompt("/compact", resume=True)
    request = next_request(host)
    assert is_pruned(request) and request.text.count("Sort the imports.") == request.text.count("Read all the") == 1
    assert not asides(server) and not server.refusals
