"""What the person sees in the terminal UI of both real programs."""

import pytest

from support.closed import output_of
from support.model_server import NOTE, Reply, in_order
from support.sandbox import wait_until

pytestmark = pytest.mark.host
SETTINGS = """{
  // mine
  "autoUpdate": false,
  "compaction": {
    "idle": {"cacheTtlSeconds": 3000}, // long
    "preset": "light",
  },
}
"""


def choose(terminal, words, then):
    terminal.submit(words)
    terminal.wait_for(then)


def close(terminal, words):
    terminal.press("Escape")
    wait_until(lambda: words not in terminal.capture(), 30, terminal.capture)


def test_commands_a_note_the_dialog_and_an_idle_cut(installed, server, sandbox):
    def command(words, then):
        choose(terminal, f"/better-compact {words}", then)
        if installed.program == "opencode2":
            close(terminal, then)

    settings = sandbox.write(installed.config_dir / "better-compact.jsonc", SETTINGS)
    for n in range(3):
        sandbox.write(sandbox.project / f"{n}.log", output_of(f"part {n}", 800))
    server.script = in_order(Reply(calls=[installed.tools.shell(f"grep line {n}.log") for n in range(3)]))
    terminal = installed.terminal()
    terminal.submit("Read every part")
    # Version 2 draws its prompt before it takes Enter.
    wait_until(lambda: server.requests or terminal.press("Enter"), 120, terminal.capture)
    terminal.wait_for("Done.", 180)
    terminal.wait_for("k/70k · cache ")
    asked = len(server.agent_requests)

    server.note = Reply(NOTE, chunk_delay=20)
    choose(terminal, "/better-compact compact", "is writing its")
    [note] = wait_until(lambda: server.note_requests)
    terminal.press("Escape")
    wait_until(lambda: note.hung_up, 30, terminal.capture)
    terminal.wait_for("Nothing was lost")
    if installed.program == "opencode2":
        close(terminal, "Nothing was lost")
    command("show", "It has no hand-over note")
    command("undo", "is taken back")
    assert len(server.agent_requests) == asked

    # No cut starts in the turn after an undo.
    for turn in ("One", "Two"):
        server.script = in_order(Reply(f"{turn} is done."))
        choose(terminal, turn, f"{turn} is done.")
    assert "part 0 line 450" in server.agent_requests[-1].text
    # The rest passes the minute until the idle cut.
    settings.write_text(SETTINGS.replace("3000", "1"))
    asked = len(server.requests)
    command("context", "system prompt and tools")

    choose(terminal, "/better-compact-settings", "Automatic compaction")
    choose(terminal, "Trigger", "now 85")
    choose(terminal, "20", "custom.triggerPercent")
    terminal.wait_for("Automatic compaction")
    choose(terminal, "Preset", "and how deeply")
    choose(terminal, "moderate", "Saved in")
    assert settings.read_text() == SETTINGS.replace("light", "moderate").replace("3000", "1")
    terminal.wait_for("Automatic compaction")
    close(terminal, "Automatic compaction")

    terminal.wait_for("The prompt cache has expired", 240)
    command("stats", "The active plan keeps")
    assert len(server.requests) == asked
