import json

import pytest

from support.model_server import NOTE, Hang, Reply, in_order, prefix_changes
from support.notes import assert_read_from_the_cache
from support.pi_family import NOTICE, install, is_pruned, worked, working
from support.sandbox import wait_until

pytestmark = pytest.mark.host
both = pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)


def saved(host):
    file = host.config_dir / "better-compact.json"
    return json.loads(file.read_text()) if file.exists() else {}


@both
def test_commands_after_a_restart_in_print_mode_and_the_harmless_fields_of_a_projects_file(host, server, sandbox):
    worked(install(host, summaryEffort="high"))
    elsewhere = {"sideModel": {"provider": "openai", "model": "m", "baseUrl": server.url}}
    sandbox.write(sandbox.project / ".pi" / "better-compact.json", {"summaryEffort": "low", **elsewhere})
    sandbox.write(sandbox.project / "json.py", "raise SystemExit('The project was imported')")
    commands = [f"/better-compact{rest}" for rest in ("", "-undo", "", "-preset moderate", "-report", "-settings")]

    refused = host.run("-c", "-p", *commands, "Go on", "/better-compact-preset huge", check=False)

    told = refused.stderr
    assert "Preset: moderate. Saved in" in told
    assert "Nothing was lost." in told
    assert "tokens out of each request" in told
    assert refused.returncode == 1
    assert "Choose one of: auto, light, moderate, max" in refused.stderr
    assert saved(host) == {"preset": "moderate", "summaryEffort": "high"}
    assert not any("/better-compact" in text for text in server.agent_requests[-1].user_texts if NOTICE not in text)
    assert is_pruned(server.agent_requests[-1]) and NOTE in server.agent_requests[-1].text
    # The note is read from the cache, and paid for once.
    (asked,) = server.note_requests
    assert_read_from_the_cache(server, asked)
    assert told.count("The agent left itself a note.") == 2
    values = dict(line.split() for line in told.splitlines() if len(line.split()) == 2)
    assert values["summaryEffort"] == ("low" if host.program == "pi" else "high")
    assert ("sideModel" in told) == (host.program == "pi")


def test_commands_over_rpc(pi, server):
    rpc = working(install(pi, automatic=False, preset="lite"))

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
    assert rpc.noise == rpc.of("extension_error") == []


@both
def test_controls_and_the_settings_list_in_the_terminal(host, server, sandbox):
    task = install(host).long_task(45_000, step_tokens=6_000)
    sandbox.write(sandbox.state / "settings.json", {"keep": ["part-003.txt"]})
    terminal = host.terminal("Read every part.", rows=200)
    terminal.wait_for("Done.")

    def ask(words, answer):
        terminal.submit(words)
        return terminal.wait_for(answer)

    def sent(words):
        server.script = in_order(Reply(f"Heard {words}"))
        ask(words, f"Heard {words}")
        return server.agent_requests[-1].text

    ask("/better-compact", "The agent left itself a note.")
    assert "Kept word for word" in ask("/better-compact-show", NOTE)
    ask("/better-compact-search checksum of part 0", task.facts[0])
    assert [fact in sent(f"word {n}") for n, fact in enumerate((task.facts[0], task.facts[3]))] == [False, True]
    ask("/better-compact-undo", "taken back")
    assert task.facts[0] in sent("after the undo")
    ask("/better-compact-pause", "Paused.")
    ask("/better-compact-report", "paused in this session")
    ask("/better-compact-resume", "Resumed.")

    server.note = Hang()
    ask("/better-compact", "writing its hand-over note")
    wait_until(lambda: len(server.note_requests) == 2)
    terminal.press("Escape")
    terminal.wait_for("without a hand-over note: it was cancelled")
    wait_until(lambda: server.note_requests[-1].hung_up and "writing its hand-over" not in terminal.capture())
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


def test_untrusted_projects_file_is_not_read(pi, sandbox):
    sandbox.write(sandbox.project / ".pi" / "better-compact.json", {"preset": "max"})
    sandbox.write(sandbox.project / ".pi" / "settings.json", {})

    assert "Preset: auto" in install(pi).prompt("/better-compact-preset").stderr
    assert "Preset: max" in pi.prompt("/better-compact-preset", "--approve").stderr
