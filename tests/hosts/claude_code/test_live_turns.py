"""The real Claude Code: cuts inside a turn."""

import pytest

from support.claude_plugin import (
    Running,
    archived,
    asides,
    install,
    is_pruned,
    notices,
    shell,
    then,
    use_settings,
)
from support.model_server import NOTE, LongTask, Reply, ToolCall, in_order, prefix_changes

pytestmark = pytest.mark.host
VARIABLES = "echo [$CLAUDE_AUTOCOMPACT_PCT_OVERRIDE/$CLAUDE_CODE_AUTO_COMPACT_WINDOW]"


@pytest.mark.essential
def test_the_cap_holds_inside_a_turn_and_pins_outlast_the_cuts(claude_code, server, sandbox):
    host = install(claude_code)
    sandbox.env["CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"] = "90"
    use_settings(host, offerRecall=True)
    running, task = Running(host), then(host, [], 30_000)
    running.say("Read the first parts.")
    for command in ("max-tokens plenty", "max-tokens 60k", "pin @part-001.txt", "pin bc:1"):
        running.say(f"/better-compact:{command}")
    assert "such as 150k" in running.told and "Max tokens: 60,000" in running.told
    task.tokens = 110_000
    request = running.say("Read all the parts.")
    assert max(each.tokens for each in server.agent_requests) <= 60_000
    assert is_pruned(request) and task.facts[1] in request.text and task.facts[0] not in request.text
    assert "tokens at the trigger, and archived the rest" in running.told

    server.script = in_order()
    assert task.facts[2] not in request.text and task.facts[2] in running.say(f"Whose is {task.facts[2][-13:]}").text

    ref = next(ref for ref, text in archived(request, sandbox.state).items() if task.facts[0] in text)
    running.say(f"/better-compact:pin {ref}")
    running.say("/better-compact:max-tokens off")
    server.script = in_order(
        Reply(calls=[shell(VARIABLES)]), *(Reply(calls=[shell(f"seq {n} 4000")]) for n in (1, 2, 3))
    )
    after = running.say("Look again.")
    assert after.text.count(task.facts[0]) == 1 and "[90/200000]" in after.text
    running.say("/compact")
    assert running.say("And now?").text.count(task.facts[0]) == 1
    running.say(f"/better-compact:unpin {ref}")
    assert running.told.rstrip().endswith("Pinned: part-001.txt.")
    assert not asides(server) and not server.refusals


def test_subagents_are_cut_side_by_side_however_quickly_they_refill(claude_code, server, sandbox):
    host = install(claude_code)
    use_settings(host, maxTokens=20_000)
    tasks = {}
    for name in ("Left", "Right"):
        (sandbox.project / name).mkdir()
        tools = host.tools.__class__(
            lambda command, name=name: shell(f"(cd {name}; {command}); {VARIABLES}"), host.tools.read
        )
        tasks[f"{name} half."] = LongTask(tools, sandbox.project / name, 85_000, step_tokens=6_000)
    arguments = {"description": "Read", "subagent_type": "general-purpose", "run_in_background": False}
    main = in_order(Reply(calls=[ToolCall("Agent", {"prompt": name, **arguments}) for name in tasks]))

    def own(request):
        return next((name for name in tasks if any(name in text for text in request.user_texts)), None)

    server.script = lambda request: tasks.get(own(request), main)(request)
    host.prompt("Delegate.")
    for name, task in tasks.items():
        requests = [request for request in server.agent_requests if own(request) == name]
        assert requests[-1].answer.text == "Done." and len(prefix_changes(requests)) >= 3 and is_pruned(requests[-1])
        assert max(request.tokens for request in requests) < 45_000
        assert any(task.facts[0] in text for text in archived(requests[-1], sandbox.state).values())
        assert NOTE in requests[-1].text
    assert all(asked.usage.cache_read > 0.9 * asked.tokens and own(asked) for asked in server.note_requests)
    assert not notices(server.agent_requests[-1]) and "thrashing" not in server.agent_requests[-1].text
    assert not any("[1/" in result.text for request in server.agent_requests for result in request.results)
    assert not asides(server) and not server.refusals
