"""The real Claude Code: the hand-over note."""

import json

import pytest

from support.claude_plugin import (
    ONLY_WHEN_ASKED,
    PRUNED,
    Running,
    asides,
    boundaries,
    install,
    is_pruned,
    next_request,
    shell,
    side_plugin,
    use_settings,
)
from support.model_server import NOTE, Fault, Hang, Reply, in_order
from support.sandbox import wait_until

pytestmark = pytest.mark.host
ASKING = "[Hand-over request"
IMPATIENT = """
export function register(on) {
  on("model.complete", ($, e, next) => next(e.timeoutMs === 60000 ? { ...e, timeoutMs: 4000 } : e));
}
"""


def some_work(server, seed):
    server.script = in_order(*(Reply(calls=[shell(f"seq {seed}{step} {seed}{step + 2_500}")]) for step in range(3)))


def test_a_warm_cut_asks_from_the_cache_and_each_note_replaces_the_last(claude_code, server, sandbox):
    server.anthropic.binds_thinking = True
    host = install(claude_code, {"maxTokens": 45_000}, model="claude-opus-5-6")
    server.note = lambda _: Reply(f"Note {len(server.note_requests)} of mine.", thinking="What will I need?")
    running = Running(host)
    host.long_task(80_000, step_tokens=6_000)
    last = running.say("Read all the parts.")

    notes, path = server.note_requests, host.session_files()[-1]
    assert len(notes) == running.told.count(f"{PRUNED}. The agent left itself a note.") >= 2
    for number, asked in enumerate(notes, 1):
        at = server.requests.index(asked)
        before, after = server.requests[at - 1], server.requests[at + 1]
        assert asked.usage.cache_read >= before.usage.cache_read + before.usage.cache_write > 30_000
        assert all(asked.body[key] == before.body[key] for key in ("model", "tools", "thinking", "output_config"))
        assert is_pruned(after) and after.text.count(" of mine.") == after.text.count(f"Note {number} of mine.") == 1
    assert "carry over" in notes[1].user_texts[-1] and "carry over" not in notes[0].user_texts[-1]
    running.say("/better-compact:show")
    assert f"The agent's note:\nNote {len(notes)} of mine." in running.told
    running.close()

    # A new process has no request to repeat, so its cut keeps the last note.
    use_settings(host, **ONLY_WHEN_ASKED)
    some_work(server, 1)
    host.prompt("Go on.", resume=True)
    host.prompt("/compact", resume=True)
    assert "none to repeat" in host.prompt("/better-compact:show", resume=True).stdout
    assert f"Note {len(notes)} of mine." in next_request(host).text and server.note_requests == notes
    assert ASKING not in last.text and ASKING not in "".join(json.dumps(line.get("message")) for line in lines_of(path))
    assert not asides(server) and not server.refusals


def lines_of(path):
    return [line for line in map(json.loads, path.read_text().splitlines()) if "uuid" in line]


def test_each_failure_gives_the_cut_without_a_note_and_says_why(claude_code, server, sandbox):
    host = install(claude_code, ONLY_WHEN_ASKED)
    running = Running(host, *side_plugin(sandbox, IMPATIENT))
    failures = {
        "400": Fault(400),
        "was empty": Reply(""),
        "far too long": Reply("Unwanted words. " * 600),
        "a call of a tool": Reply("Unwanted words.", [shell("touch ran")]),
        "no answer came in time": Hang(),
    }
    for number, (why, server.note) in enumerate(failures.items(), 1):
        some_work(server, number)
        running.say("Work.")
        running.told = ""
        running.say("/compact")
        assert why in running.wait_for(PRUNED).partition("without a hand-over note")[2]
        assert len(boundaries(host.session_files()[-1])) == len(server.note_requests) == number

    use_settings(host, automatic=False, handover=False)
    some_work(server, 9)
    assert "Unwanted" not in running.say("Work.").text
    running.say("/compact")
    running.say("/better-compact:status")
    assert "No hand-over notes: the handover setting is off" in running.told
    assert len(boundaries(host.session_files()[-1])) - 1 == len(server.note_requests) == len(failures)
    assert not (sandbox.project / "ran").exists() and not asides(server)


def test_the_person_sees_it_being_written_and_after_escape_it_is_not_asked_for_again(claude_code, server):
    host, server.note = install(claude_code, {"maxTokens": 45_000}), Hang()
    host.long_task(55_000, step_tokens=6_000)
    terminal = host.terminal()
    terminal.submit("Read all the parts.")
    terminal.wait_for("is writing its hand-over note", 90)
    (asked,) = wait_until(lambda: server.note_requests)
    terminal.press("Escape")
    wait_until(lambda: asked.hung_up and "is writing its" not in terminal.capture(), 30, terminal.capture)

    server.script, server.note = in_order(Reply("Carried on.")), Reply(NOTE)
    terminal.submit("Go on.")
    screen = terminal.wait_for("Carried on.")
    assert is_pruned(server.agent_requests[-1]) and server.note_requests == [asked]
    # The cut comes ahead of the message, or already while the session is idle.
    assert "without a hand-over note: it was cancelled" in screen.partition("Looking at part 3.")[2], screen
    assert not asides(server) and not server.refusals
