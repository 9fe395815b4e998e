"""The real Claude Code: cuts inside a turn."""

import re

import pytest

from better_compact.formats.models import list_prices
from better_compact.hosts.claude_code import record
from support.claude_plugin import (
    Running,
    archived,
    asides,
    boundaries,
    install,
    is_pruned,
    next_request,
    notices,
    quoted,
    shell,
    then,
    use_settings,
)
from support.hosts import ClaudeCode
from support.model_server import LongTask, ModelServer, Reply, ToolCall, in_order, prefix_changes
from support.sandbox import Sandbox

pytestmark = pytest.mark.host
VARIABLES = "echo [$CLAUDE_AUTOCOMPACT_PCT_OVERRIDE/$CLAUDE_CODE_AUTO_COMPACT_WINDOW]"


def ninety_steps(host):
    """Returns the bill at list prices, on the default model."""
    del host.sandbox.env["ANTHROPIC_MODEL"], host.sandbox.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"]
    task = host.long_task(10**7)
    host.server.script = lambda request: Reply("Done.") if request.is_agent and len(task.calls) == 90 else task(request)
    host.prompt("Read all the parts.", timeout=400)
    bill = 0
    for request in (request for request in host.server.requests if request.usage):
        usage, price = request.usage, list_prices(request.body["model"], 300).at(request.tokens)
        bill += (usage.input - usage.cache_read - usage.cache_write) * price.input + usage.output * price.output
        bill += usage.cache_read * price.read + usage.cache_write * price.write
    return bill, task


def test_a_long_turn_with_default_settings_costs_at_most_seven_tenths(claude_code, server, sandbox):
    server.anthropic.binds_thinking = True
    host = install(claude_code, recall=True, window=1_000_000)
    bill, task = ninety_steps(host)
    with ModelServer() as bare_server, Sandbox() as bare_sandbox:
        bare, _ = ninety_steps(ClaudeCode(bare_sandbox, bare_server).configure(window=1_000_000))
    requests, cuts = server.agent_requests, len(boundaries(host.session_files()[-1]))
    print(f"${bill:.3f} of ${bare:.3f}, {cuts} cuts, up to {max(each.tokens for each in requests):,}")
    assert len(prefix_changes(requests)) == cuts and not asides(server) and not server.refusals
    assert quoted(requests[-1], record.USER) == ["Read all the parts."]
    reachable = "\n".join([requests[-1].text, *archived(requests[-1], sandbox.state).values()])
    assert [fact for fact in task.facts if fact not in reachable] == []
    assert prefix_changes([requests[-1], next_request(host)]) == []

    # A new process, in which the host has yet to settle on its threshold.
    status = host.prompt("/better-compact:status", resume=True).stdout
    assert "compacts when it pays, and at 348,650 at the latest" in status and f"Cuts: {cuts}. Saved so far" in status
    said = status.replace(",", "")
    *_, (before, after) = re.findall(r"\(it pays\): (\d+) to (\d+) tokens", said)
    stages = [int(freed) for freed in re.findall(r"^- [a-z ]+: (\d+)$", said, re.MULTILINE)]
    assert sum(stages) == int(before) - int(after) == int(re.search(r"freed (\d+) tokens", said)[1])
    assert bill <= 0.7 * bare


def test_the_cap_holds_inside_a_turn_and_pins_outlast_the_cuts(claude_code, server, sandbox):
    host = install(claude_code)
    sandbox.env["CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"] = "90"
    use_settings(host, offerRecall=True)
    running = Running(host)
    for command in ("max-tokens plenty", "max-tokens 60k", "pin @part-001.txt", "pin bc:1"):
        running.say(f"/better-compact:{command}")
    assert "such as 150k" in running.told and "maxTokens is 60,000" in running.told
    task = then(host, [], 125_000)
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
    assert not notices(server.agent_requests[-1]) and "thrashing" not in server.agent_requests[-1].text
    assert not any("[1/" in result.text for request in server.agent_requests for result in request.results)
    assert not asides(server) and not server.refusals
