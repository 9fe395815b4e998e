import pytest

from support.model_server import in_order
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


def test_a_command_the_dialog_and_idle_compaction(installed, server, sandbox):
    settings = sandbox.write(installed.config_dir / "better-compact.jsonc", SETTINGS)
    task = installed.long_task(40_000, step_tokens=6_000)
    terminal = installed.terminal()
    terminal.submit("Read every part")
    terminal.wait_for("Done.", 180)
    terminal.wait_for("k/70k · cache ")
    server.script = in_order()
    asked = len(server.requests)

    choose(terminal, "/better-compact context", "system prompt and tools")
    choose(terminal, "/better-compact-settings", "Compact automatically")
    choose(terminal, "Trigger", "now 85")
    choose(terminal, "20", "custom.triggerPercent")
    terminal.wait_for("Compact automatically")
    choose(terminal, "Preset", "and how deeply")
    choose(terminal, "moderate", "Saved in")
    assert settings.read_text() == SETTINGS.replace("light", "moderate")
    terminal.wait_for("Summary effort")
    terminal.press("Escape")
    wait_until(lambda: "Summary effort" not in terminal.capture())

    settings.write_text(settings.read_text().replace("3000", "1"))
    terminal.wait_for("Compacted from", 240)
    choose(terminal, "/better-compact stats", "Preset moderate")
    assert "The active plan saves" in terminal.capture() and len(server.requests) == asked
    assert "Cuts: " in terminal.capture()

    terminal.submit("Go on")
    wait_until(lambda: len(server.requests) > asked, 60)
    assert task.facts[0] not in server.requests[-1].text
