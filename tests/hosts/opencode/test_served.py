"""Several turns on the real OpenCode."""

import json
import threading
import time

import pytest

from better_compact.hosts.opencode.host import RECALL_TOOL
from better_compact.store.folder import FolderStore
from support.model_server import Hang, Reply, Usage, in_order, prefix_changes
from support.model_server.scripts import aside
from support.opencode_server import Served
from support.sandbox import wait_until
from support.side_model import SUMMARY_LABEL, shaped

pytestmark = pytest.mark.host


@pytest.fixture
def served(installed):
    # Under `auto` these sessions would be cut for their cost, before what each test is about.
    installed.sandbox.write(installed.sandbox.state / "settings.json", {"preset": "light"})
    served = Served(installed)
    yield served
    served.kill()


def worked(served, installed, tokens, **body):
    session = served.new_session(**body)
    task = installed.long_task(tokens, step_tokens=6_000)
    served.say(session, "Read every part")
    installed.server.script = in_order()
    return session, task


def let_a_second_pass(server):
    wait_until(lambda: time.monotonic() > server.requests[-1].received_at + 1)


def test_commands_answer_without_the_model(served, installed, server, use_settings, sandbox):
    assert "holds nothing" in served.command(served.new_session())
    session, task = worked(served, installed, 40_000)
    served.say(session, "Think it over", agent="plan")
    asked = len(server.requests)

    assert "/better-compact-settings" in served.command(session, "help")
    assert "no subcommand 'stat'" in served.command(session, "stat")
    assert "No plan is active" in served.command(session, "stats")
    context = served.command(session, "context")
    assert all(words in context for words in ("system prompt and tools", "tool traffic", "bash", "read"))
    assert int(context.split()[2].replace(",", "")) == pytest.approx(server.requests[-1].tokens, rel=0.03)
    use_settings(compress={"permission": "deny"})
    assert "not permitted" in served.command(session)
    use_settings(compress={"permission": "ask"}, debug=True, compaction={"preset": 3})
    assert "Compacted from" in served.command(session)
    assert "The active plan saves" in served.command(session, "stats")
    assert len(server.requests) == asked
    assert served.get(f"/session/{session}")["agent"] == "plan"

    served.say(session, "Go on")
    sent = server.requests[-1]
    assert task.facts[0] not in sent.text and sent.tokens < 20_000
    assert not any(words in sent.text for words in ("/better-compact", "Compacted from", "Context: about"))
    wait_until(lambda: "tokens_after" in served.log)
    assert served.log.count("better-compact.json: compaction.preset must be") == 1

    shown = sandbox.ours("context").stdout
    assert session in shown and "Plan    active" in shown

    use_settings(enabled=False)
    served.say(session, "Once more")
    assert task.facts[0] in server.requests[-1].text and set(sent.tool_names) - set(server.requests[-1].tool_names) == {
        RECALL_TOOL
    }

    # In the middle of a run it adds no message, and compacts before the next request.
    use_settings()
    session, task = worked(served, installed, 30_000)
    gate = threading.Event()
    server.script = in_order(lambda _: gate.wait(120) and Reply(calls=[installed.tools.shell("true")]))
    asked = len(server.requests)
    served.say(session, "Go on", wait=False)
    wait_until(lambda: len(server.requests) > asked, 120)
    assert served.command(session) == ""
    gate.set()
    wait_until(lambda: session not in served.get("/session/status"), 120)
    assert [task.facts[0] in request.text for request in server.requests[asked:]] == [True, False]
    assert server.refusals == []


def test_a_cold_cache_is_cut_first_and_subagents_only_if_allowed(served, installed, server, use_settings):
    parent = served.new_session()
    child, task = worked(served, installed, 38_000, parentID=parent)
    use_settings(experimental={"allowSubAgents": True})
    served.say(child, "Still warm")
    use_settings(compaction={"idle": {"cacheTtlSeconds": 1}})
    let_a_second_pass(server)
    served.say(child, "Cold, but a subagent")
    assert prefix_changes(server.agent_requests) == []

    use_settings(compaction={"idle": {"cacheTtlSeconds": 1}}, experimental={"allowSubAgents": True})
    let_a_second_pass(server)
    served.say(child, "Cold")
    assert task.facts[0] not in server.requests[-1].text and server.requests[-1].user_texts[-1] == "Cold"


def test_a_model_with_a_smaller_window_gets_a_plan_and_no_native_summary(installed, server, sandbox, use_settings):
    config = json.loads((path := installed.config_dir / "opencode.json").read_text())
    config["provider"]["fake"]["models"]["small"] = {"limit": {"context": 40_000, "output": 8_000}}
    sandbox.write(path, config)
    served, small = Served(installed), {"providerID": "fake", "modelID": "small"}
    session, task = worked(served, installed, 40_000)

    served.say(session, "Go on", model=small)

    sent = server.agent_requests[-1]
    assert server.summary_requests == [] and sent.tokens < 32_000
    assert sent.user_texts[0] == "Read every part" and task.facts[0] not in sent.text

    # Its own compaction is back in force for the very request that we went first for.
    server.script = in_order(Reply(calls=[installed.tools.shell("true")], usage=Usage(69_000)))
    served.say(session, "And back", model=small | {"modelID": "scripted"})
    assert len(server.summary_requests) == 1

    use_settings(compress={"permission": "deny"})
    session, _ = worked(served, installed, 40_000)
    served.say(session, "Go on", model=small)
    assert len(server.summary_requests) == 2


def test_native_compaction_still_works_and_leaves_no_plan(served, installed, server, sandbox):
    """The history that it is handed is far larger than the window."""
    session = served.new_session()
    talk = [
        Reply(f"Point {n}: " + f"item {n} is sound. " * 1_000, [installed.tools.shell(f"echo {n}")]) for n in range(14)
    ]
    server.script = in_order(*talk, Reply("The last word."))
    served.say(session, "Talk it through")
    store = FolderStore(sandbox.state)
    plans = store.sessions.get(session).plans
    assert plans and server.summary_requests == []

    too_many, plans_seen = in_order(Reply(calls=[installed.tools.shell("true")], usage=Usage(69_000))), []
    server.script = lambda request: plans_seen.append(store.sessions.get(session).plans) or too_many(request)
    served.say(session, "One too many")

    [summary] = server.summary_requests
    assert server.refusals == [] and RECALL_TOOL in summary.text
    assert "Scripted native summary" in server.agent_requests[-1].text
    at = next(at for at, request in enumerate(server.requests[-len(plans_seen) :]) if request is summary)
    assert plans_seen[at] == plans_seen[at - 1]
    assert "Point 0: item 0" in store.archive.transcript_path(store.sessions.get(session).transcript).read_text()
    assert "archive records" in served.command(session, "context")


def test_summaries_use_a_scratch_session_that_never_stays(installed, server, sandbox, use_settings):
    sandbox.write(sandbox.project / "AGENTS.md", "Indent with tabs.")
    sandbox.write(sandbox.state / "settings.json", {"preset": "light"})
    use_settings(compaction={"summaryEffort": "high"})
    served, side = Served(installed), [Reply(shaped(decisions=["Every item was found sound."]))]
    steps = in_order()
    server.script = lambda request: (
        steps(request) if request.is_agent else side[0] if request.is_side else aside(request)
    )

    def side_requests():
        return [request for request in server.requests if request.is_side]

    def folded_session(subject):
        nonlocal steps
        session = served.new_session()
        steps = in_order(
            *(Reply(f"{subject} {n} is sound. " * 1_000, [installed.tools.shell(f"echo {n}")]) for n in range(3))
        )
        served.say(session, "Talk it through")
        asked = len(server.requests)
        assert "Compacted from" in served.command(session)
        assert len(server.requests) == asked
        asked = len(side_requests())
        served.say(session, "Go on")
        wait_until(lambda: side_requests()[asked:], 120)
        return session

    def sent_cold(session):
        let_a_second_pass(server)
        served.say(session, "And now?")
        return server.agent_requests[-1].text

    def scratch_sessions():
        return [each for each in served.get("/session") if each.get("parentID")]

    session = folded_session("item")
    wait_until(lambda: not scratch_sessions(), 120)
    first = side_requests()[0]
    assert "item 0 is sound" in first.text and "Indent with tabs" not in first.text
    assert first.body["thinking"]["type"] == "enabled" and "thinking" not in server.agent_requests[-1].body
    use_settings(compaction={"idle": {"cacheTtlSeconds": 1}})
    wait_until(lambda: SUMMARY_LABEL in sent_cold(session), 120)
    assert "Every item was found sound." in server.agent_requests[-1].text
    use_settings()

    side[0] = Reply(shaped(), usage=Usage(69_000))
    folded_session("large")
    wait_until(lambda: not scratch_sessions(), 120)
    assert server.summary_requests == []

    side[0] = Hang()
    folded_session("hung")
    assert scratch_sessions()
    served.post("/instance/dispose")
    wait_until(lambda: not scratch_sessions(), 120)

    folded_session("killed")
    served.kill()
    served = Served(installed)
    assert scratch_sessions()
    served.say(served.new_session(), "Hello")
    wait_until(lambda: not scratch_sessions(), 120)
    served.kill()
    assert server.refusals == []
