import json

import pytest

from support.model_server import prefix_changes
from support.pi_family import install, is_pruned, worked, working
from support.sandbox import wait_until

pytestmark = pytest.mark.host
both = pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)


def saved(host):
    file = host.config_dir / "better-compact.json"
    return json.loads(file.read_text()) if file.exists() else {}


@both
def test_commands_in_print_mode(host, server):
    worked(install(host))
    asked = len(server.requests)

    told = host.run("-c", "-p", "/better-compact-preset moderate", "/better-compact", "/better-compact-report").stderr
    refused = host.prompt("/better-compact-preset huge", check=False)

    assert "Preset: moderate. Saved in" in told
    assert "Nothing was lost." in told
    assert "tokens out of each request" in told
    assert refused.returncode == 1
    assert "Choose one of: auto, light, moderate, max" in refused.stderr
    assert saved(host) == {"preset": "moderate"}
    assert [request for request in server.requests[asked:] if request.is_agent] == []
    host.prompt("Go on", resume=True)
    assert is_pruned(server.agent_requests[-1])


@both
def test_commands_over_rpc(host, server):
    rpc = working(install(host, automatic=False, preset="lite"))

    rpc.command("/better-compact-report")
    assert "compacts only when asked" in rpc.wait(lambda: [each for each in rpc.notices if "Context" in each])[0]
    assert rpc.status is None
    assert "idle.enabled" in rpc.command("/better-compact-settings")
    assert "Compacted" in rpc.command("/better-compact")
    assert "tokens sent" in rpc.status
    rpc.prompt("One")
    rpc.prompt("Two")

    assert is_pruned(server.agent_requests[-1])
    assert prefix_changes(server.agent_requests[-2:]) == []
    assert " · saved " in rpc.status
    assert "(manual): " in rpc.command("/better-compact-report")
    assert len([each for each in rpc.notices if each.startswith("Better Compact: ") and "preset" in each]) == 1
    rpc.request("new_session")
    rpc.wait(lambda: rpc.status is None)
    assert "Nothing to compact" in rpc.command("/better-compact")
    assert rpc.noise == []
    assert rpc.of("extension_error") == []


@both
def test_settings_list_and_status_in_the_terminal(host):
    install(host).long_task(45_000, step_tokens=6_000)
    terminal = host.terminal("Read every part.")
    terminal.wait_for("Done.")

    terminal.submit("/better-compact")
    terminal.wait_for("tokens sent")
    terminal.submit("/better-compact-report")
    terminal.wait_for("tokens out of each request")
    terminal.submit("/better-compact-settings")
    screen = terminal.wait_for("Custom summaries at once")
    assert ("Compaction owner" in screen) == (host.program == "omp")
    terminal.press("Down")
    terminal.press("Enter")
    wait_until(lambda: saved(host) == {"preset": "light"}, describe=terminal.capture)
    terminal.press("Escape")

    terminal.wait_for("Preset: light. Saved in")


@both
def test_only_pi_reads_a_trusted_projects_file_and_only_its_harmless_fields(host, sandbox):
    install(host, preset="moderate", summaryEffort="high")
    elsewhere = {"sideModel": {"provider": "openai", "model": "m", "baseUrl": host.server.url}}
    sandbox.write(sandbox.project / ".pi" / "better-compact.json", {"preset": "max", **elsewhere})
    sandbox.write(sandbox.project / "json.py", "raise SystemExit('The project was imported')")

    told = host.run("-p", "/better-compact-settings", "/better-compact-report").stderr

    values = dict(line.split() for line in told.splitlines() if len(line.split()) == 2)
    assert values["preset"] == ("max" if host.program == "pi" else "moderate")
    assert values["summaryEffort"] == "high"
    assert ("sideModel" in told) == (host.program == "pi")


def test_untrusted_projects_file_is_not_read(pi, sandbox):
    sandbox.write(sandbox.project / ".pi" / "better-compact.json", {"preset": "max"})
    sandbox.write(sandbox.project / ".pi" / "settings.json", {})

    assert "Preset: auto" in install(pi).prompt("/better-compact-preset").stderr
    assert "Preset: max" in pi.prompt("/better-compact-preset", "--approve").stderr
