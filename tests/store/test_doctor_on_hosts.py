import pytest

from better_compact.hosts import all_hosts
from support.hosts import ClaudeCode, Codex, Omp, OpenCode, Pi
from support.hosts.hermes import Hermes


@pytest.mark.host
def test_each_real_host_is_found_with_our_plugin_reaching_python(sandbox, server):
    for kind in (ClaudeCode, Pi, Omp, OpenCode, Codex, Hermes):
        kind(sandbox, server)
    for host in all_hosts():
        sandbox.run("better-compact", "install", host.name)
    output = sandbox.run("better-compact", "doctor", timeout=300).stdout
    for host in all_hosts():
        section = output.split(f"\n{host.title}\n")[1].split("\n\n")[0]
        assert "the tested version" in section and "not added" not in section, section
    assert "No faults" in output
