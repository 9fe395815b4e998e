"""Both ways to install the plugin."""

import json
import shutil
from importlib.metadata import version

import pytest

from better_compact.errors import InvalidInput
from better_compact.hosts.claude_code.host import HOST, PLUGIN
from support.claude_plugin import asides, install, is_pruned, work
from support.sandbox import HOSTS_BIN, REPO


@pytest.fixture
def config(throwaway_home, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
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
        ("settings.json", '{"enabledPlugins": {"better-compact@skills-dir": false}}', "disabled"),
    ],
)
def test_check_names_what_is_wrong(config, name, text, fault):
    HOST.install()
    (config / name).write_text(text)
    (found,) = faults()
    assert fault in found


@pytest.mark.host
def test_the_marketplaces_plugin_prunes(marketplace, server, sandbox):
    work(marketplace, 75_000)
    assert is_pruned(server.agent_requests[-1]) and not asides(server)
    assert "reaches Python" in sandbox.run("better-compact", "doctor", check=False).stdout


@pytest.mark.host
def test_the_marketplaces_plugin_says_how_to_get_python(marketplace):
    terminal = marketplace.terminal(env={"PATH": f"{HOSTS_BIN}:/usr/bin:/bin"})
    terminal.wait_for("Install the better-compact Python package")


@pytest.mark.host
def test_installed_both_ways_it_still_prunes_once(marketplace, server, sandbox):
    said = sandbox.run("better-compact", "install", "claude-code").stdout
    assert "marketplace's copy is installed too" in said
    work(marketplace, 75_000)
    assert is_pruned(server.agent_requests[-1]) and not asides(server)


@pytest.mark.host
def test_uninstall_after_use_leaves_nothing(claude_code, sandbox):
    install(claude_code).terminal().close()
    sandbox.run("better-compact", "uninstall", "claude-code")
    assert list((claude_code.config_dir / "skills").iterdir()) == []
