"""The real Claude Code with the plugin, on sessions that earlier versions wrote."""

import json

import pytest

from support.claude_plugin import LIGHT, Running, install, is_pruned, work

pytestmark = pytest.mark.host
PLAN = {"planFilePath": "/plans/one.md", "planExists": True}


def test_a_mode_that_has_ended_does_not_come_back_and_lines_about_hooks_do_not_crash_the_host(claude_code, server):
    host = install(claude_code, LIGHT)
    work(host, 70_000)
    path = host.session_files()[-1]
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    reminders = [each for each in entries if each.get("attachment", {}).get("type") == "total_tokens_reminder"]
    entering, leaving, hook = reminders[1], reminders[3], reminders[-1]
    for entry in (entering, leaving, hook):
        del entry["rendered"], entry["attachment"]
    entering["attachment"] = {"type": "plan_mode", "reminderType": "full", "isSubAgent": False, **PLAN}
    leaving["attachment"] = {"type": "plan_mode_exit", **PLAN}
    hook |= {"type": "system", "content": "Running PostToolUse:Edit...", "isMeta": False, "level": "info"}
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    running = Running(host, "--continue")
    running.say("/compact")
    request = running.say("And now?")
    assert is_pruned(request) and not server.refusals
    assert "Plan mode is active" not in request.text
