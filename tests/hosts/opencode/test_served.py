"""Commands, subagents, other models and summaries, on both real programs. Each is started once for all."""

import threading
import time

import pytest

from better_compact.hosts.opencode.host import RECALL_TOOL
from better_compact.store.folder import FolderStore
from support.model_server import Hang, Reply, ToolCall, Usage, in_order, prefix_changes
from support.model_server.scripts import aside
from support.opencode_server import serve
from support.sandbox import wait_until
from support.side_model import SUMMARY_LABEL, shaped

pytestmark = pytest.mark.host
SMALL, FIRST = ("small", "scripted"), ("fake", "scripted")
NATIVE_SUMMARY = "## Objective\n- Scripted native summary."


def commands_answer_without_the_model(served):
    server, use_settings = served.server, served.host.use_settings
    assert "holds nothing" in served.command(served.new_session())
    session = served.worked("sum")
    served.say(session, "Think it over", agent="plan")
    asked = len(server.agent_requests)

    assert "/better-compact-settings" in served.command(session, "help")
    assert "no subcommand 'stat'" in served.command(session, "stat")
    assert "No plan is active" in served.command(session, "stats")
    context = served.command(session, "context")
    assert all(words in context for words in ("system prompt and tools", "tool traffic", served.shell_name))
    assert int(context.split()[2].replace(",", "")) == pytest.approx(server.requests[-1].tokens, rel=0.03)
    use_settings(compress={"permission": "deny"})
    assert "not permitted" in served.command(session)
    use_settings(compress={"permission": "ask"}, debug=True, compaction={"preset": 3, "maxTokens": 20_000})
    assert "Compacted from" in served.command(session)
    assert "The active plan keeps" in served.command(session, "stats")
    assert len(server.agent_requests) == asked
    assert served.get(f"/session/{session}")["agent"] == "plan"

    sent = served.sent_next(session)
    assert "sum 0 line 150" not in sent.text and sent.tokens < 20_000
    assert not any(words in sent.text for words in ("/better-compact", "Compacted from", "Context: about"))
    wait_until(lambda: "tokens_after" in served.log)
    assert served.log.count("better-compact.json: compaction.preset must be") == 1
    shown = served.sandbox.ours("context").stdout
    assert session in shown and "Plan    active" in shown

    use_settings(enabled=False)
    without = served.sent_next(session)
    assert "sum 0 line 150" in without.text and set(sent.tool_names) - set(without.tool_names) == {RECALL_TOOL}


def a_command_during_a_run_cuts_before_its_next_request(served):
    server, session, gate = served.server, served.worked("busy"), threading.Event()
    served.host.use_settings(compaction={"preset": "auto"})
    server.script = in_order(lambda _: gate.wait(120) and Reply(calls=[served.host.tools.shell("true")]))
    asked = len(server.agent_requests)
    served.say(session, "Go on", wait=False)
    wait_until(lambda: len(server.agent_requests) > asked, 120)
    # Version 1 shows a toast then, since a message would prolong the run.
    assert served.command(session) == {1: "", 2: "Compacting before the next request."}[served.version]
    gate.set()
    served.wait(session)
    assert ["busy 0 line 150" in request.text for request in server.agent_requests[asked:]] == [True, False]


def a_cold_cache_is_cut_first_and_subagents_only_if_allowed(served):
    server, use_settings, asked = served.server, served.host.use_settings, len(served.server.requests)
    child = served.worked("cold", served.new_session(parentID=served.new_session()))
    cold, allowed = {"preset": "auto", "idle": {"cacheTtlSeconds": 1}}, {"allowSubAgents": True}
    use_settings(experimental=allowed)
    served.sent_next(child)
    use_settings(compaction=cold)
    sent_cold(served, child)
    assert prefix_changes(server.requests[asked:]) == []

    use_settings(compaction=cold, experimental=allowed)
    assert "cold 0 line 150" not in sent_cold(served, child).text
    assert all(request.is_agent for request in server.requests[asked:])
    served.http.delete(f"/session/{child}")


def a_model_with_a_smaller_window_gets_a_plan(served):
    server, asked = served.server, len(served.server.summary_requests)
    session = served.worked("more", served.worked("wide"))
    other, server.script = served.new_session(), in_order(Hang())
    served.say(other, "Meanwhile", wait=False)
    wait_until(lambda: "Meanwhile" in server.agent_requests[-1].user_texts)

    sent = served.sent_next(session, model=SMALL)

    served.interrupt(other)
    assert len(server.summary_requests) == asked and sent.tokens < 24_000
    assert sent.user_texts[0] == "Look at the logs." and "wide 0 line 150" not in sent.text

    # Its own compaction is back in force for the very request that we went first for.
    server.script = summarized(in_order(Reply(calls=[served.host.tools.shell("true")], usage=Usage(69_000))))
    served.say(session, "And back", model=FIRST)
    assert len(server.summary_requests) == asked + 1


def the_hosts_summary_still_works_and_leaves_no_plan(served):
    """The history that it is handed is far larger than the window."""
    server, session, store = served.server, served.new_session(), FolderStore(served.sandbox.state)
    asked, shell = len(server.summary_requests), served.host.tools.shell
    talk = [Reply(f"Point {n}: " + f"item {n} is sound. " * 1_800, [shell(f"echo {n}")]) for n in range(8)]
    server.script = in_order(*talk, Reply("The last word."))
    served.say(session, "Talk it through")
    assert store.sessions.get(session).plans and len(server.summary_requests) == asked

    past_the_threshold = Usage({1: 63_000, 2: 55_000}[served.version])
    too_many, plans_seen = summarized(in_order(Reply(calls=[shell("true")], usage=past_the_threshold))), []
    server.script = lambda request: plans_seen.append((request, store.sessions.get(session).plans)) or too_many(request)
    served.say(session, "One too many")

    [summary] = server.summary_requests[asked:]
    summarized_request = server.agent_requests[-1]
    assert f"call {RECALL_TOOL} with a query" in summarized_request.text.partition("Scripted native summary")[2]
    at = next(at for at, (request, _) in enumerate(plans_seen) if request is summary)
    assert plans_seen[at][1] == plans_seen[at - 1][1]
    assert "archive records" in served.command(session, "context")
    if served.version == 2:
        assert summary.usage.cache_read >= plans_seen[at - 1][0].tokens
    server.script = in_order(Reply(calls=[ToolCall(RECALL_TOOL, {"query": "Point 0"})]))
    served.say(session, "What was the first point?")
    assert "Point 0: item 0" in server.agent_requests[-1].results[-1].text
    assert not prefix_changes([summarized_request, *server.agent_requests[-2:]])


def summaries_borrow_the_sessions_model(served):
    server = served.server
    served.host.use_settings(compaction={"summaryEffort": "high"})
    session, asked = folded_session(served, "item", Reply(shaped(decisions=["Every item was found sound."])))
    wait_until(lambda: not served.children(), 120)
    assert "item 0 is sound" in asked.text and "Indent with tabs" not in asked.text
    assert (
        asked.body["thinking"]["type"] in ("enabled", "adaptive") and "thinking" not in server.agent_requests[-1].body
    )
    served.host.use_settings(compaction={"idle": {"cacheTtlSeconds": 1}})
    wait_until(lambda: SUMMARY_LABEL in sent_cold(served, session).text, 120)
    assert "Every item was found sound." in server.agent_requests[-1].text


def version_1_leaves_no_scratch_session(served):
    folded_session(served, "hung", Hang())
    assert served.children()
    served.post("/instance/dispose")
    wait_until(lambda: not served.children(), 120)

    folded_session(served, "killed", Hang())
    served.kill()
    served = serve(served.host)
    assert served.children()
    served.say(served.new_session(), "Hello")
    wait_until(lambda: not served.children(), 120)


def folded_session(served, subject, summary):
    """A session whose narration has been cut, and the first request for a summary of it."""
    server, session, shell = served.server, served.new_session(), served.host.tools.shell
    steps = in_order(*(Reply(f"{subject} {n} is sound. " * 1_000, [shell(f"echo {n}")]) for n in range(3)))
    server.script = lambda request: summary if request.is_side else steps(request)
    served.say(session, "Talk it through")
    asked = len(server.requests)
    assert "Compacted from" in served.command(session)
    served.say(session, "Go on")
    return session, wait_until(lambda: [each for each in server.requests[asked:] if each.is_side], 120)[0]


def sent_cold(served, session):
    wait_until(lambda: time.monotonic() > served.server.requests[-1].received_at + 1)
    served.say(session, "And now?")
    return served.server.agent_requests[-1]


def summarized(script):
    """Version 2 takes a summary only under its own headings."""
    return lambda request: (
        script(request) if request.is_agent else Reply(NATIVE_SUMMARY) if request.is_summary else aside(request)
    )


def test_several_turns(installed, server, sandbox, subtests):
    # Under `auto` these sessions would be cut for their cost, before what each scenario is about.
    sandbox.write(sandbox.state / "settings.json", {"preset": "light"})
    sandbox.write(sandbox.project / "AGENTS.md", "Indent with tabs.")
    installed.add_model("small", limit={"context": 32_000, "output": 8_000})
    served = serve(installed)
    scenarios = [
        commands_answer_without_the_model,
        a_command_during_a_run_cuts_before_its_next_request,
        a_cold_cache_is_cut_first_and_subagents_only_if_allowed,
        a_model_with_a_smaller_window_gets_a_plan,
        the_hosts_summary_still_works_and_leaves_no_plan,
        summaries_borrow_the_sessions_model,
    ]
    served.play([*scenarios, version_1_leaves_no_scratch_session] if served.version == 1 else scenarios, subtests)
    assert server.refusals == []
