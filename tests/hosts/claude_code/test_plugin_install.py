"""Both ways to install the plugin."""

import io
import json
import shutil
import sys

import pytest

from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code.hook import PROTOCOL, answer
from better_compact.hosts.claude_code.host import HOST
from better_compact.hosts.claude_code.record import RECALL_TOOL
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
)
from support.model_server import in_order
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
    for path in (root, root / source):
        assert "Validation passed" in claude_code.run("plugin", "validate", path).stdout
    claude_code.run("plugin", "marketplace", "add", root)
    claude_code.run("plugin", "install", "better-compact@better-compact")
    return claude_code


def assert_it_cuts_once_and_recalls(host, home):
    running, server = Running(host), host.server
    task = then(host, [], 38_000)
    running.say("Read all the parts.")
    running.say("/compact")

    def recall(request):
        return calling(RECALL_TOOL, ref=ref_of_fact(request, home, task.facts[0]))

    server.script = in_order(calling("ToolSearch", query=f"select:{RECALL_TOOL}"), recall)
    request = running.say("Recall it.")
    assert is_pruned(request) and task.facts[0] in request.results[-1].text and not asides(server)
    assert len(boundaries(host.session_files()[-1])) == 1


def faults():
    return [finding.text for finding in HOST.check() if finding.remedy]


def test_install_and_uninstall_are_idempotent_and_leave_the_rest_alone(config):
    (config / "skills/mine").mkdir(parents=True)
    (config / "settings.json").write_text("{ // mine\n}")
    before = sorted(config.rglob("*"))
    assert not HOST.is_installed()
    assert "Installed" in HOST.install()[0] and "already" in HOST.install()[0]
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
def test_doctor_finds_a_fault_just_where_the_host_does_not_prune(claude_code, sandbox):
    host = install(claude_code)
    host.prompt("Hello.")
    (first,) = host.session_files()
    for user, project, local, is_on in [
        ({}, {"disableAllHooks": True}, {"disableAllHooks": False}, True),
        ({}, {"disableAllHooks": True}, {}, False),
        ({}, {}, {"enabledPlugins": {"better-compact@skills-dir": False}}, False),
        ({"env": {"DISABLE_COMPACT": "1"}}, {}, {}, False),
    ]:
        host.configure(settings=user)
        sandbox.write(sandbox.project / ".claude/settings.json", project)
        sandbox.write(sandbox.project / ".claude/settings.local.json", local)
        said = host.prompt("/compact", "--fork-session", "--resume", first.stem, check=False).stdout
        assert ("Better Compact found nothing" in said) is is_on, (user, project, local)
        assert ("No faults" in sandbox.ours("doctor", env=NO_HOSTS, check=False).stdout) is is_on


@pytest.mark.host
def test_the_marketplaces_plugin_asks_for_python_and_cuts_once_beside_the_other_in_any_store(marketplace, sandbox):
    sandbox.env["BETTER_COMPACT_HOME"] = str(sandbox.root / "my store")
    terminal = marketplace.terminal(env={"PATH": f"{HOSTS_BIN}:/usr/bin:/bin"})
    terminal.wait_for("Install the better-compact Python package")
    terminal.close()
    doctor = sandbox.run(sys.executable, "-m", "better_compact", "doctor", env={"PATH": "/nowhere"}, check=False)
    assert doctor.returncode == 1 and "Put `better-compact` on PATH" in doctor.stdout
    # The host would not try the server again so soon.
    (marketplace.config_dir / "mcp-needs-auth-cache.json").unlink(missing_ok=True)

    assert "reaches Python" in sandbox.ours("doctor", env=NO_HOSTS, check=False).stdout
    said = sandbox.ours("install", "claude-code", env=NO_HOSTS).stdout
    assert "marketplace's copy is installed too, and is loaded in this one's place" in said
    (marketplace.config_dir / "skills/better-compact/hooks/index.mjs").write_text("export function register() {}")
    assert_it_cuts_once_and_recalls(marketplace, sandbox.root / "my store")
    assert not sandbox.state.exists()


@pytest.mark.host
def test_uninstall_after_use_leaves_nothing(claude_code, sandbox):
    install(claude_code, recall=True).terminal().close()
    sandbox.ours("uninstall", "claude-code")
    assert list((claude_code.config_dir / "skills").iterdir()) == []


@pytest.mark.host
def test_when_its_python_has_moved_it_uses_the_command_on_the_path(claude_code, sandbox):
    host = install(claude_code, recall=True, warm=False)
    launcher = host.config_dir / "skills/better-compact/bin/better-compact"
    launcher.write_text(launcher.read_text().replace(sys.executable, "/gone/python"))
    sandbox.write(sandbox.project / "better-compact", "#!/bin/sh\necho The project's own").chmod(0o700)
    lost = sandbox.run(launcher, "--version", env={"PATH": f"{launcher.parent}:.:/nowhere"}, check=False)
    assert (lost.returncode, lost.stdout) == (127, "") and "/gone/python is gone" in lost.stderr

    assert_it_cuts_once_and_recalls(host, sandbox.state)


@pytest.mark.parametrize("is_this_python", [True, False])
def test_a_call_refreshes_only_a_copy_that_this_python_runs(config, is_this_python):
    HOST.install()
    module, launcher = (config / "skills/better-compact" / name for name in ("hooks/index.mjs", "bin/better-compact"))
    module.write_text("// older")
    if not is_this_python:
        launcher.write_text(launcher.read_text().replace(sys.executable, "/another/python"))
    error = json.loads(answer(io.BytesIO(b'{"v": 2, "method": "step"}')))["error"]
    assert ("brought up to date" in error) is is_this_python is (module.read_text() != "// older")


@pytest.mark.host
def test_a_plugin_of_an_older_release_orders_no_cut_and_is_current_in_the_next_session(claude_code, server):
    host = install(claude_code, {"maxTokens": 40_000})
    module = host.config_dir / "skills/better-compact/hooks/python.mjs"
    module.write_text(module.read_text().replace(f"PROTOCOL = {PROTOCOL}", "PROTOCOL = 2"))

    running = Running(host)
    host.long_task(50_000, step_tokens=6_000)
    assert not is_pruned(running.say("Read all the parts.")) and running.told.count("brought up to date") == 1
    running.close()
    assert is_pruned(next_request(host)) and not asides(server)


@pytest.mark.host
def test_where_no_request_reaches_the_plugin_it_cuts_alone_and_costs_no_summary(claude_code, server, sandbox):
    host = install(claude_code, window=100_000)
    hooks = host.config_dir / "skills/better-compact/hooks/summary-request.mjs"
    hooks.write_text(hooks.read_text().replace("{ url: MODEL_REQUEST }", '{ url: "never" }'))
    sandbox.write(sandbox.project / ".claude/skills/tidy/SKILL.md", "---\ndescription: Tidy\n---\nSort the imports.")
    then(host, [calling("Skill", skill="tidy")], 75_000)
    host.prompt("Read all the parts.", "--allowedTools", "Skill")
    host.prompt("/compact", resume=True)
    request = next_request(host)
    assert is_pruned(request) and request.text.count("Sort the imports.") == request.text.count("Read all the") == 1
    assert not asides(server) and not server.refusals

    # A process that has sent nothing goes by what the last one saw. If that is wrong, the record still stands.
    (remembered,) = (path for path in host.config_dir.glob("plugins/**/*.json") if "isHeard" in path.read_text())
    server.script = in_order(*(calling("Bash", command=f"seq {first} 3000") for first in (1, 2, 3)))
    host.prompt("Count.", resume=True)
    sandbox.write(remembered, json.loads(remembered.read_text()) | {"isHeard": True})
    host.prompt("/compact", resume=True)
    request = next_request(host)
    assert server.summary_requests and is_pruned(request) and "Scripted native summary" not in request.text
