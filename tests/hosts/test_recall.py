"""On each real host, an agent asks in other words for a value that was cut three compactions ago."""

import re

import pytest

from better_compact.core.markup import OFFER_HEADING
from support import claude_plugin
from support.hosts import Codex, Omp, OpenCode, OpenCode2, Pi
from support.hosts.hermes import Hermes
from support.model_server import Reply, ToolCall, in_order, prefix_changes
from support.model_server.scripts import aside
from support.sandbox import IS_LATEST
from support.steps import log

pytestmark = pytest.mark.host
VALUE = "stagingDatabasePort = 54917"
QUESTION = "which port do the databases in staging listen on?"
OTHER_VALUE, REFERRING = "cacheWarmupSeconds = 45", "Double-cacheWarmupSeconds."
PLUGIN_TOOL = "better_compact_recall"
CLAUDE_TOOL = "mcp__plugin_better-compact_archive__recall"
KINDS = [Pi, Codex, *([Omp, OpenCode, OpenCode2, Hermes] if IS_LATEST else [])]
"""Those four are slow to start, and at their tested versions their own long tasks end in a search and a recall."""


def cuts_since_it_was_seen(server):
    requests = server.agent_requests
    last = max((at for at, request in enumerate(requests) if VALUE in request.text), default=len(requests))
    return len(prefix_changes(requests[last:]))


def working(host, is_done):
    """Prints the value among other lines, and then other output until `is_done`."""
    steps = []

    def script(request):
        if not request.is_agent:
            return aside(request)
        if steps and is_done():
            return Reply("Done.")
        step = len(steps)
        assert step < 40, "There are too few compactions."
        steps.append(host.sandbox.project / f"part-{step}.log")
        middle = "the database is up" if step else f"{VALUE}\n{log(99, 20)}\n{OTHER_VALUE}"
        steps[-1].write_text(f"{log(step, 180)}\n{middle}\n{log(step + 50, 180)}\n")
        return Reply(calls=[host.tools.shell(f"grep -v '^#' {steps[-1].name}")])

    return script


def asking(name, **where):
    """Searches, recalls the best hit, and answers with what that says."""

    def recall(request):
        ref = re.search(r"bc:\d+", request.results[-1].text)[0]
        return Reply(calls=[ToolCall(name, {"ref": ref, "query": "port"}, **where)])

    def answer(request):
        return Reply(f"It is {re.search(r'Port = ([0-9]+)', request.results[-1].text)[1]}.")

    return [Reply(calls=[ToolCall(name, {"query": QUESTION}, **where)]), recall, answer]


def in_one_turn(host, ask):
    work, then, asked = working(host, lambda: cuts_since_it_was_seen(host.server) >= 3), in_order(*ask), []

    def script(request):
        if not asked and ((reply := work(request)).calls or not request.is_agent):
            return reply
        asked.append(request)
        return then(request)

    host.server.script = script


def assert_found(server):
    *earlier, _, recalled = server.agent_requests
    seen = max(at for at, request in enumerate(earlier) if VALUE in request.text)
    best_hit, text = recalled.results[-2].text.split("bc:")[1], recalled.results[-1].text
    assert len(prefix_changes(earlier[seen:])) >= 3
    assert VALUE in best_hit and VALUE in text
    assert server.refusals == server.summary_requests == []


def assert_offered(request):
    (offer,) = (text for text in request.user_texts if OFFER_HEADING in text)
    assert OTHER_VALUE in offer.partition(OFFER_HEADING)[2]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.program)
@pytest.mark.essential
def test_a_value_is_found_three_compactions_later_and_another_is_offered(kind, sandbox, server):
    host = kind(sandbox, server)
    if kind is Codex:
        # It does not otherwise wait for a server that is slow to start.
        host.configure(settings="mcp_optional_startup_grace_ms = 60000")
    sandbox.ours("install", host.program.removesuffix("2"))
    sandbox.write(sandbox.state / "settings.json", {"maxTokens": 30_000, "offerRecall": True})

    def prompt(text, resume=False):
        if kind is Codex:
            return sandbox.run(
                "better-compact", "codex", "--run", "exec", *["resume", "--last"] * resume, text, timeout=300
            )
        return host.prompt(text, resume=resume, timeout=300)

    in_one_turn(host, asking("recall", namespace="mcp__better_compact") if kind is Codex else asking(PLUGIN_TOOL))
    assert "It is 54917." in prompt("Look around.").stdout
    assert_found(server)

    prompt(REFERRING, resume=True)
    assert_offered(server.agent_requests[-1])


@pytest.mark.essential
def test_the_same_in_claude_code_and_a_cleared_session_finds_nothing(claude_code, server):
    claude_plugin.use_settings(claude_plugin.install(claude_code, recall=True), offerRecall=True)
    running = claude_plugin.Running(claude_code)
    server.script = working(claude_code, lambda: len(server.agent_requests) % 8 == 0)
    for _ in range(3):
        running.say("Go on.")
        running.say("/compact")
    load, (search, *then) = claude_plugin.calling("ToolSearch", query=f"select:{CLAUDE_TOOL}"), asking(CLAUDE_TOOL)
    server.script = in_order(load, search, *then)
    ref = re.search(r"bc:\d+", running.say("And the port?").results[-2].text)[0]
    assert_found(server)
    assert_offered(running.say(REFERRING))

    # The MCP server lives on, and its environment still names the old session.
    running.say("/clear")
    server.script = in_order(load, search, claude_plugin.calling(CLAUDE_TOOL, ref=ref))
    *_, searched, recalled = running.say("And the port?").results
    assert "Nothing archived matches" in searched.text and "Nothing is archived" in recalled.text
    running.close()
