"""The real Claude Code as an editor or the SDK drives it: compaction ahead of a message."""

import json

import pytest

from support.claude_plugin import (
    IMAGE,
    LIGHT,
    STREAMING,
    Running,
    asides,
    boundaries,
    install,
    is_pruned,
    leave_for_ages,
    message,
    shell,
    text,
    use_settings,
    work,
)
from support.model_server import Reply, in_order, prefix_changes

pytestmark = pytest.mark.host


def test_a_message_to_a_cold_session_keeps_its_picture_and_mention(claude_code, server, sandbox):
    host = install(claude_code, LIGHT)
    del sandbox.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"]
    work(host, 85_000)
    server.script = in_order()
    host.prompt("Still warm.", resume=True)
    assert not boundaries(host.session_files()[-1])

    leave_for_ages(host.session_files()[-1])
    sandbox.write(sandbox.project / "notes.txt", "The mentioned fact.")
    server.script = in_order(
        Reply(calls=[shell("echo [$CLAUDE_AUTOCOMPACT_PCT_OVERRIDE$CLAUDE_CODE_AUTO_COMPACT_WINDOW]")])
    )
    output = host.run(*STREAMING, "--continue", stdin=message(IMAGE, text("Compare with @notes.txt"))).stdout
    first, last = server.agent_requests[-2:]
    assert is_pruned(first) and len(first.of_kind("image")) == 1 and "The mentioned fact." in first.text
    assert last.results[-1].text.startswith("[]")
    assert [each["result"] for each in map(json.loads, output.splitlines()) if each["type"] == "result"] == ["Done."]
    assert len(boundaries(host.session_files()[-1])) == 1 and not asides(server)


def test_the_presets_trigger_applies_before_each_message(claude_code, server):
    host = install(claude_code)
    use_settings(host, preset="custom", custom={"triggerPercent": 24, "targetPercent": 16})
    running, openings = Running(host), []
    for turn in range(3):
        # The turn ends above the trigger, with no request that a cut could have come before.
        steps = (Reply(calls=[shell(f"seq {first} 3500")]) for first in (turn, turn + 10))
        server.script = in_order(
            *steps,
            lambda request: Reply(
                "Done.", thinking="Let me think about this again. " * ((55_000 - request.tokens) // 7)
            ),
        )
        openings.append(len(server.agent_requests))
        assert running.say(f"Turn {turn}.").answer.text == "Done."
    assert prefix_changes(server.agent_requests)[0] == openings[1]
    assert all(server.agent_requests[at].tokens < 44_000 for at in openings)
    assert not server.summary_requests and not server.refusals
