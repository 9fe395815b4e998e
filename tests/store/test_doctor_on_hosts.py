import pytest

from better_compact.hosts import host_named
from better_compact.registry import HOSTS


@pytest.mark.host
def test_each_real_host_is_found_with_our_plugin_reaching_python(host):
    (ours,) = [each for each in map(host_named, HOSTS) if each.program == host.program]
    host.sandbox.run("better-compact", "install", ours.name)
    output = host.sandbox.run("better-compact", "doctor", timeout=300).stdout
    section = output.split(f"\n{ours.title}\n")[1].split("\n\n")[0]
    assert "the tested version" in section
    assert "not added" not in section
    assert "No faults" in output
