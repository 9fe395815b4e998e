"""The real Claude Code: the commands by which a person controls the cuts."""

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
    notices,
    quoted,
    side_plugin,
    then,
    use_settings,
)
from support.model_server import Reply, in_order

pytestmark = pytest.mark.host
WITH_A_QUOTA = """
export function register(on) {
  on("session.usage", async ($, e, next) => {
    const usage = await next(e);
    const figures = { ...(usage.value ?? usage), rateLimits: [{ kind: "five_hour", percentUsed: 7 }] };
    return usage.value ? { value: figures } : figures;
  });
}
"""


def answer(running, command):
    running.told = ""
    running.say(f"/better-compact:{command}")
    return running.told


def undo(running):
    said = answer(running, "undo")
    return running.hear("taken back") if "Taking" in said else said


@pytest.mark.essential
def test_pause_show_search_and_undo(claude_code, server, sandbox):
    server.anthropic.binds_thinking = True
    host = install(claude_code, {"maxTokens": 45_000}, model="claude-opus-5-6")
    running, task = Running(host), then(host, [], 55_000)
    assert "Paused" in answer(running, "pause")
    assert running.say("Read all the parts.").tokens > 50_000 and PRUNED not in running.told
    assert "paused in this session" in answer(running, "status") and "no cut to take back" in undo(running)

    answer(running, "resume")
    server.script = in_order()
    cut = running.say("Second.")
    assert is_pruned(cut) and task.facts[0] not in cut.text
    assert "Moved to the archive" in answer(running, "show") and "file reads" in running.told
    assert task.facts[0] in answer(running, f"search {task.facts[0][-13:-1]}")
    assert task.facts[0] not in running.say("Third.").text

    assert "no cut will start in this turn or the next" in undo(running)
    assert "No cut is in force" in answer(running, "show")
    whole = running.say("Fourth.")
    assert [whole.text.count(fact) for fact in task.facts] == [1] * len(task.facts) and not notices(whole)
    assert quoted(whole, "user") == ["Read all the parts.", "Second.", "Third."] and whole.tokens > 50_000
    assert "(undo)" in answer(running, "status") and "more than they saved" in running.told
    assert is_pruned(running.say("Fifth."))
    running.close()

    sandbox.ours("restore", host.session_files()[-1].stem)
    assert not asides(server) and not server.refusals
    use_settings(host, **ONLY_WHEN_ASKED)
    server.anthropic.binds_thinking = False
    restored = next_request(host).text
    assert [restored.count(each) for each in (task.facts[0], "Second.", "Third.", "Fifth.")] == [1] * 4


def test_undo_goes_back_a_cut_at_a_time_after_a_restart_for_as_long_as_it_fits(claude_code, server, sandbox):
    host = install(claude_code, {"maxTokens": 45_000, "handover": False})
    task = then(host, [], 125_000)
    host.prompt("Read all the parts.")
    assert len(boundaries(host.session_files()[-1])) >= 3

    host.configure(window=135_000)
    running, in_view = Running(host, "--continue", "--fork-session"), []
    server.script = in_order()
    running.say("/better-compact:pause")
    running.say("In a fork.")
    while "taken back" in (said := undo(running)):
        sent = running.say("And now?").text
        in_view.append([sent.count(fact) for fact in task.facts])
    assert "Nothing was changed" in said and "fit" in said
    assert len(in_view) >= 2 and sum(in_view[0]) < sum(in_view[1]) and in_view[-1] == sorted(in_view[-1])
    assert in_view[-1][-1] == 1 and not asides(server) and not server.refusals


def test_the_commands_compact_show_a_subscribers_status_and_follow_a_projects_settings(claude_code, server, sandbox):
    host = install(claude_code)
    sandbox.write(sandbox.project / ".claude/better-compact.json", {"keep": ["**/part-001.txt"]})
    use_settings(host, preset="moderate")
    running = Running(host, *side_plugin(sandbox, WITH_A_QUOTA))
    running.say("Hello.")
    running.say("/compact")
    assert "nothing to remove" in running.told and not boundaries(host.session_files()[-1])
    task = then(host, [], 70_000)
    running.say("Read all the parts.")
    count = len(server.requests)
    assert "Preset moderate: compacts at 150,000" in answer(running, "status")
    assert "Saved in" in answer(running, "preset max") and "cannot be" in answer(running, "preset huge")
    assert "Preset max: compacts at 120,000" in answer(running, "status") and len(server.requests) == count
    assert json.loads((sandbox.state / "settings.json").read_text()) == {"claudeCode": {"preset": "max"}}

    answer(running, "compact")
    running.hear(PRUNED)
    server.script = in_order(Reply(calls=[host.tools.read(sandbox.project / "part-003.txt")]))
    running.say("Look again.")
    request = server.agent_requests[-2]
    assert is_pruned(request) and "Preset max" not in request.text
    assert [fact in request.text for fact in task.facts[:4]] == [False, True, False, False]
    assert "Cuts: 1." in answer(running, "status") and "Fetched again after a cut: 1 call" in running.told
    assert "Quota used" in running.told and "$" not in running.told
