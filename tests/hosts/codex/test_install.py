import sys
import tomllib

import pytest

from better_compact import InvalidInput
from better_compact.hosts import host_named

COMMENTED = """# My settings
model = "gpt-5.5"  # the good one

[mcp_servers.docs]   # team docs
command = 'docs'

# Trusted folders
[projects."/p"]
trust_level = "trusted"
"""
HOST = host_named("codex")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    return tmp_path / "config.toml"


def entry_in(config):
    return tomllib.loads(config.read_text("utf-8-sig"))["mcp_servers"]["better-compact"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        COMMENTED,
        COMMENTED.replace("\n", "\r\n"),
        "\ufeff" + COMMENTED,
        'mcp_servers.docs.command = "docs"  # dotted\n',
        "limit = nan\n[mcp_servers]  # none yet\n",
    ],
)
def test_install_and_uninstall_leave_every_other_byte(config, text):
    config.write_bytes(text.encode())

    HOST.install()

    assert config.read_bytes().startswith(text.encode())
    assert sys.executable in entry_in(config)["args"]
    assert HOST.is_installed()
    assert HOST.install()[0].startswith("Already")
    HOST.uninstall()
    assert config.read_bytes() == text.encode()
    assert "not installed" in HOST.uninstall()[0]


def test_inline_table_of_servers_is_extended(config):
    config.write_text('mcp_servers = { docs = { command = "docs" } }  # all of them')

    HOST.install()
    assert entry_in(config)["args"][-1] == "mcp"
    HOST.uninstall()

    assert tomllib.loads(config.read_text()) == {"mcp_servers": {"docs": {"command": "docs"}}}
    assert "# all of them" in config.read_text()


def test_reinstall_keeps_the_persons_keys_and_uninstall_their_comments(config):
    ours = '[mcp_servers.better-compact]\ncommand = "/gone"\nenv_vars = ["TZ"]\n'
    ours += '[mcp_servers.better-compact.env]\nA = "1"\n'
    config.write_text(f"{ours}\n{COMMENTED[COMMENTED.index('# Trusted') :]}")
    assert "install codex" in HOST.check()[0].remedy

    HOST.install()

    assert (entry_in(config)["env"], entry_in(config)["env_vars"]) == ({"A": "1"}, ["TZ", "BETTER_COMPACT_HOME"])
    assert HOST.check()[0].remedy == ""
    HOST.uninstall()
    assert config.read_text().strip() == COMMENTED[COMMENTED.index("# Trusted") :].strip()


@pytest.mark.parametrize("entry", ['command = "true"', 'command = "/gone/python"', "enabled = false", "args = 1"])
def test_entry_that_serves_no_recall_is_a_fault(config, entry):
    config.write_text(f"[mcp_servers.better-compact]\n{entry}\n")

    assert [bool(finding.remedy) for finding in HOST.check()] == [True]


@pytest.mark.parametrize("text", ["model = ", "mcp_servers = 1", "a = " + "[" * 5_000])
def test_broken_file_is_named_and_left_alone(config, text):
    config.write_text(text)

    for action in (HOST.install, HOST.uninstall, HOST.is_installed):
        with pytest.raises(InvalidInput, match=r"config\.toml"):
            action()

    assert config.read_text() == text
