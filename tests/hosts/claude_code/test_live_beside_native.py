"""The real Claude Code, with the plugin and without: a cut takes nothing away that its own compaction leaves."""

import json
import re

import pytest

from better_compact.hosts.claude_code import record
from support.claude_plugin import (
    PRUNED,
    Running,
    asides,
    boundaries,
    calling,
    install,
    is_pruned,
    leave,
    quoted,
    rewind_list,
    shell,
    then,
    writing,
)
from support.hosts import ClaudeCode
from support.model_server import ModelServer, Reply, in_order
from support.sandbox import Sandbox, wait_until

pytestmark = pytest.mark.host


def without_the_plugin(scenario):
    with ModelServer() as server, Sandbox() as sandbox:
        return scenario(ClaudeCode(sandbox, server), lambda host, **options: host.configure(**options))


def edit_in_a_turn(host, terminal, number):
    steps = (Reply(calls=[shell(f"seq {number * 10 + step} 3000")]) for step in range(2))
    notes = host.sandbox.project / "notes.txt"
    host.server.script = in_order(
        Reply(calls=[host.tools.read(notes)]), writing(notes, "line\n" * number), *steps, Reply(f"Finished {number}.")
    )
    terminal.submit(f"Turn {number} please")
    wait_until(lambda: terminal.capture().count(" · done") == number, 90, terminal.capture)


def rewinding(host):
    terminal = install(host).terminal(rows=100)
    for number in (1, 2, 3):
        edit_in_a_turn(host, terminal, number)
    terminal.submit("/compact")
    terminal.wait_for("Compacted")
    wait_until(lambda: PRUNED in terminal.capture().partition("Compacted")[2])
    screen = terminal.capture()
    edit_in_a_turn(host, terminal, 4)
    live = rewind_list(terminal)
    leave(terminal)

    resumed = rewind_list(terminal := host.terminal("--continue", "--fork-session", rows=100))
    terminal.press("Up", "Enter")
    terminal.wait_for("Restore code and conversation")
    terminal.press("Enter")
    wait_until(lambda: (host.sandbox.project / "notes.txt").read_text() == "line\n" * 3, 60, terminal.capture)
    return screen, live, resumed


def test_rewind_and_the_screen_are_as_after_the_hosts_own_compaction(claude_code, server):
    screen, live, resumed = rewinding(claude_code)
    assert not asides(server)
    assert [prompt for prompt, _ in live] == [*(f"Turn {n} please" for n in (1, 2, 3)), "/compact", "Turn 4 please"]
    assert not any("No code restore" in code for _, code in live + resumed)
    assert [screen.count(text) for text in ("Turn 1 please", "Finished 2.", "Finished 3.", "Archive rec")] == [
        1,
        1,
        1,
        0,
    ]
    assert screen.count(PRUNED) == len(boundaries(claude_code.session_files()[0]))
    # The host alone lists the same.
    assert [prompt for prompt, _ in resumed] == ["/compact", "Turn 4 please"]


def restoring(host, set_up):
    """The request after a compaction, and the kinds of attachment that the host added for it."""
    hook = {"matcher": "compact", "hooks": [{"type": "command", "command": "echo The house rules."}]}
    sandbox = set_up(host, settings={"hooks": {"SessionStart": [hook]}}).sandbox
    sandbox.write(sandbox.project / ".claude/skills/tidy/SKILL.md", "---\ndescription: Tidy\n---\nSort the imports.")
    sandbox.write(sandbox.project / "lib/CLAUDE.md", "Tabs in lib.")
    code = sandbox.write(sandbox.project / "lib/a.py", "the_recent_value = 1\n")
    until_the_test_ends = f"while [ -d {sandbox.root} ]; do sleep 1; done"
    opening = [
        calling("Skill", skill="tidy"),
        calling("ToolSearch", query="select:TaskCreate"),
        calling("TaskCreate", subject="Mend the parser", description="It drops commas"),
        calling(
            "Bash",
            command=until_the_test_ends,
            description="The long build",
            run_in_background=True,
        ),
        Reply(calls=[host.tools.read(code)]),
    ]
    then(host, opening, 50_000)
    running = Running(host, "--allowedTools", "Skill")
    running.say("Get going.")
    running.set_mode("plan")

    def plan(request):
        return writing(re.search(r"/\S+/plans/\S+\.md", request.text)[0], "First the lexer, then the parser.")

    host.server.script = in_order(plan, *(Reply(calls=[shell(f"seq {n} 3000")]) for n in (1, 2)))
    running.say("Now plan.")
    for _ in range(2):
        running.say("/compact")
        host.server.script = in_order(*(Reply(calls=[shell(f"seq {n} 3000")]) for n in (3, 4, 5)))
        request = running.say("Go on.")
    lines = host.session_files()[-1].read_text().rpartition('"compactMetadata"')[2].splitlines()[1:]
    return request, {entry["attachment"]["type"] for entry in map(json.loads, lines) if "attachment" in entry}


def test_all_that_the_host_restores_after_its_own_compaction_is_there(claude_code, server):
    request, kinds = restoring(claude_code, install)
    native, native_kinds = without_the_plugin(restoring)
    assert is_pruned(request) and len(boundaries(claude_code.session_files()[-1])) >= 2
    assert not asides(server) and not server.refusals
    # A subfolder's CLAUDE.md is in the record.
    assert (
        kinds | {"nested_memory"}
        >= native_kinds
        >= {"invoked_skills", "plan_file_reference", "plan_mode", "task_status"}
    )
    assert set(request.tool_names) >= set(native.tool_names) >= {"TaskCreate"}
    for text in ("Sort the imports.", "Tabs in lib.", "The house rules.", "Plan mode is active"):
        assert request.text.count(text) == 1, text
    for text in ("First the lexer, then the parser.", "The long build", "Mend the parser", "lib/a.py"):
        assert text in request.text
    assert quoted(request, record.USER)[:2] == ["Get going.", "Now plan."]
