"""Cuts, their hand-over notes and the person's controls, on both real programs. Each is started once for all."""

import base64
import json
import re
import sys

import pytest

from better_compact.hosts.opencode.database import all_sessions
from better_compact.hosts.opencode.host import RECALL_TOOL
from support.claude_plugin import archived
from support.closed import output_of
from support.model_server import NOTE, Fault, Reply, ToolCall, Usage, in_order, prefix_changes
from support.model_server.request import unmarked
from support.opencode_server import serve
from support.sandbox import wait_until

pytestmark = pytest.mark.host
PROMPT = "Read every part, and keep the checksums in mind."
RECORD = "[Archive record from Better Compact"
OUTGROWN = "Far larger than the window"
PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
SKILL = f"---\nname: release\ndescription: How to release\n---\n{output_of('skill', 100)}\n"
MODELS = {"anthropic": "claude-opus-5-6", "openai-compatible": "other", "openai": "gpt-5.2"}


def extends(later, earlier):
    """Whatever their tools. OpenCode gives a fork, and `opencode run`, others."""
    before = list(map(unmarked, earlier.body["messages"]))
    return list(map(unmarked, later.body["messages"][: len(before)])) == before


def assert_repeats(note, last):
    assert prefix_changes([last, note]) == [] and len(note.blocks) == len(last.blocks) + 1
    assert note.body | {"messages": []} == last.body | {"messages": []}
    assert note.usage.cache_read == last.tokens
    assert note.headers["x-session-affinity"] == last.headers["x-session-affinity"]


def archives(served):
    return served.sandbox.ours("gc").stdout.partition("What is gone")[0]


def a_task_far_larger_than_the_window(served):
    server, session = served.server, served.new_session(title=OUTGROWN)
    task = served.host.long_task(120_000, step_tokens=7_000)

    served.say(session, PROMPT)

    requests = server.agent_requests
    cuts = prefix_changes(requests)
    assert task.raw_tokens >= 120_000 and len(server.requests) == len(requests) + len(cuts)
    assert all(request.user_texts[0] == PROMPT for request in requests)
    assert 2 <= len(cuts) <= len(requests) // 4
    for at, note in zip(cuts, server.note_requests, strict=True):
        assert_repeats(note, requests[at - 1])
        # Version 1 tells Copilot by itself that a child session's request is not the person's.
        assert served.version == 1 or note.headers.get("x-initiator") == "agent"
        assert requests[at].text.count(NOTE) == 1 and requests[at].tokens < requests[at - 1].tokens * 0.6
    stored = json.dumps(served.messages(session))
    assert all(fact in stored for fact in task.facts) and served.children() == []
    assert not any(words in stored for words in (RECORD, NOTE, "[Hand-over request"))

    def read_the_ref(request):
        ref = re.search(r"bc:\d+", request.results[-1].text)[0]
        return Reply(calls=[ToolCall(RECALL_TOOL, {"ref": ref, "query": "checksum"})])

    fork = served.fork(session)
    server.script = in_order(Reply(calls=[ToolCall(RECALL_TOOL, {"query": "checksum of part 0 is"})]), read_the_ref)
    served.say(fork, "What was the first checksum?")
    before_recall, after_search, after_ref = server.agent_requests[-3:]
    assert extends(before_recall, requests[-1]) and task.facts[0] not in before_recall.text
    assert task.facts[0] in after_search.results[-1].text and task.facts[0] in after_ref.results[-1].text
    [recall] = [block.raw for block in requests[0].of_kind("tool") if block.name == RECALL_TOOL]
    assert not recall["input_schema"].get("required")
    assert session in served.sandbox.ours("savings", "--json", "--window", "70000").stdout
    assert archives(served).count(" in use ") == 2
    served.http.delete(f"/session/{fork}")
    assert archives(served).count(" in use ") == archives(served).count(" gone ") == 1


def a_note_that_fails(served):
    server, ran = served.server, served.sandbox.project / "ran"
    failures = {
        "refused": (Fault(400, message="Not today"), "Not today"),
        "empty": (Reply(""), "empty"),
        "long": (Reply("word " * 5_000), "far too long"),
        "calling": (Reply(calls=[served.host.tools.shell("touch ran")]), "the model's answer"),
    }
    session = served.new_session()
    for name, (server.note, why) in failures.items():
        served.worked(name, session)
        asked = len(server.requests)
        assert "Compacted from" in served.command(session)
        assert why in served.command(session, "show").partition("no hand-over note")[2]
        assert [request.is_handover for request in server.requests[asked:]] == [True]
    assert not ran.exists() and served.children() == []
    assert "calling 0 line 150" not in served.sent_next(session).text


def a_note_that_reaches_the_hosts_threshold(served):
    served.server.note = Reply(NOTE, usage=Usage(69_000))
    assert "left itself a note" in served.command(served.worked("full"))
    assert served.server.summary_requests == [] and served.children() == []


def escape_while_it_is_written(served):
    server, session = served.server, served.worked("hung")
    server.note, asked = Reply(NOTE, chunk_delay=10), len(server.requests)
    served.host.use_settings(compaction={"maxTokens": server.requests[-1].tokens - 2_000})
    served.say(session, "One more thing.", wait=False)
    [note] = wait_until(lambda: server.requests[asked:])

    served.interrupt(session)

    wait_until(lambda: note.hung_up and not served.children(), 30)
    assert "it was cancelled" in served.command(session, "show")
    assert "hung 0 line 150" not in served.sent_next(session).text and len(server.requests) == asked + 2


def a_new_turn_in_plan_mode(served):
    """Version 1 moves that mode's reminder to each new prompt."""
    server, session = served.server, served.worked("planned", agent="plan")
    last = server.requests[-1]
    served.host.use_settings(compaction={"maxTokens": last.tokens - 2_000})
    assert NOTE in served.sent_next(session, agent="plan").text
    assert_repeats(server.requests[-2], last)


def the_controls(served):
    server, session = served.server, served.worked("held")
    last = server.requests[-1]
    served.host.use_settings(compaction={"maxTokens": last.tokens - 2_000})
    assert "Paused" in served.command(session, "pause")
    last = served.sent_next(session)
    assert "held 0 line 150" in last.text
    assert "Resumed" in served.command(session, "resume")
    assert "held 0 line 150" not in served.sent_next(session).text
    assert_repeats(server.requests[-2], last)

    assert NOTE in served.command(session, "show")
    assert "held 0 line 150" in served.command(session, 'search "held 0 line 150"')
    served.host.use_settings()
    assert "taken back" in served.command(session, "undo")
    assert "held 0 line 150" in served.sent_next(session).text


def no_note_and_a_kept_file(served):
    server, session = served.server, served.new_session()
    served.host.use_settings(compaction={"handover": False, "keep": ["*.schema"]})
    schema = served.sandbox.write(served.sandbox.project / "rows.schema", output_of("schema", 100))
    server.script = in_order(Reply(calls=[served.host.tools.read(schema)]))
    served.say(session, "Get your bearings.")
    served.worked("plain", session)
    asked = len(server.requests)
    assert "Compacted from" in served.command(session) and len(server.requests) == asked
    sent = served.sent_next(session)
    assert "schema line 50" in sent.text and "plain 0 line 150" not in sent.text


def todo(content):
    return ToolCall("todowrite", {"todos": [{"content": content, "status": "pending", "priority": "high"}]})


def pictures_in(request):
    return sum(block.images for block in request.blocks)


def without_history(request):
    return {key: value for key, value in request.body.items() if key not in ("messages", "input")}


def release(served, model):
    """OpenCode's own kinds of traffic: a skill, a todo list, a failure and a picture."""
    server, tools, session = served.server, served.host.tools, served.new_session()
    skill = ToolCall("skill", {"name" if served.version == 1 else "id": "release"})
    failing = tools.shell("seq 1500; echo 'error: the lease' 'ran out'; exit 3")
    calls = [
        [skill, todo("Old plan")],
        [failing, tools.read(served.sandbox.project / "shot.png")],
        [todo("Newest plan")],
        [tools.shell(f"seq {n}000 {n + 2}000") for n in range(3)],
    ]
    server.script = in_order(*(Reply("Setting out", each, thinking="First things first") for each in calls))
    served.say(session, "Release", model=model)
    before = server.requests[-1]

    assert "left itself a note" in served.command(session)

    note, after = server.requests[-1], served.sent_next(session, model=model)
    assert note.usage.cache_read == before.tokens and without_history(note) == without_history(before)
    assert all(words in after.text for words in ("Newest plan", "skill line 50", NOTE))
    assert re.search("failed, with <output>[^<]*the lease ran out", after.text)
    ref = re.search(r"(bc:\d+) read shot.png", "\n".join(archived(after, served.sandbox.state).values()))[1]
    server.script = in_order(Reply(calls=[ToolCall(RECALL_TOOL, {"ref": ref})]))
    served.say(session, "What did it show?", model=model)
    assert list(map(pictures_in, (before, after, server.requests[-1]))) == [1, 0, 1]


def through_each_api(served):
    for api in MODELS:
        release(served, (f"like-{api}", "scripted"))


def after_a_restart(served):
    """The plan is found again, and a cut has to build the last request anew."""
    server, session = served.server, served.worked("first")
    assert "Compacted from" in served.command(session)
    served.worked("second", session)
    last = server.requests[-1]
    served.kill()
    served.host.use_settings(compaction={"maxTokens": last.tokens - 2_000})

    run = served.host.prompt("Go on.", "--session", session)

    sent = server.requests[-1]
    assert_repeats(server.requests[-2], last)
    assert NOTE in sent.text and "second 0 line 150" not in sent.text and NOTE not in run.stdout
    if served.version == 1:
        assert "is writing its hand-over note" in run.stderr and run.stderr.count("Compacted from") == 1


def after_uninstall(served):
    """We compact the outgrown session for version 1. Version 2 shortens it by itself, once it has been refused."""
    server, ours, asked = served.server, served.sandbox.ours, len(served.server.requests)
    [session] = [row.id for row in all_sessions(served.host.database) if row.title == OUTGROWN]
    assert (server.refusals, server.summary_requests) == ([], [])
    assert ours("uninstall", "opencode").stdout.count("It is compacted now") == (served.version == 1)
    assert "outgrown" not in ours("uninstall", "opencode").stdout
    ours("restore", "--all")
    if served.version == 2:
        # It has the provider drop the thinking that is bound to our cuts, which the scripted server cannot do.
        assert server.requests[0].body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
        server.anthropic.binds_thinking = False
    server.script = lambda request: Reply("It is all read." if request.is_agent else "## Objective\n- Read every part.")

    assert "It is all read." in served.host.prompt("And now?", "--session", session).stdout

    request = server.requests[-1]
    assert request.tokens < 70_000 * 0.7 and request.text.count("And now?") == 1
    if served.version == 1:
        assert server.requests[asked:] == [request] and PROMPT in request.text
    assert "checksum of part 0 is" not in request.text
    assert "checksum of part 0 is" in ours("search", "checksum of part 0 is").stdout


@pytest.mark.essential
def test_cuts_with_notes(installed, server, sandbox, subtests):
    # Version 2 has a todo list only on request.
    todo_list = {"experimental": {"todo": True}} if installed.program == "opencode2" else {}
    installed.configure(window=70_000, model="claude-opus-5-6", settings=todo_list)
    for api, name in MODELS.items():
        installed.add_model(f"like-{api}", sdk=f"@ai-sdk/{api}", id=name)
    sandbox.write(installed.config_dir / "skills/release/SKILL.md", SKILL)
    (sandbox.project / "shot.png").write_bytes(base64.b64decode(PICTURE))
    server.anthropic.binds_thinking = True
    scenarios = [
        a_task_far_larger_than_the_window,
        a_note_that_fails,
        a_note_that_reaches_the_hosts_threshold,
        escape_while_it_is_written,
        a_new_turn_in_plan_mode,
        the_controls,
        no_note_and_a_kept_file,
        through_each_api,
        after_a_restart,
        after_uninstall,
    ]
    serve(installed).play(scenarios, subtests)
    assert len({request.raw for request in server.note_requests}) == len(server.note_requests)


def test_without_python_requests_go_out_unchanged_and_the_person_is_told_once(installed, server, sandbox):
    pin = installed.config_dir / "better-compact/installed.mjs"
    pin.write_text(pin.read_text().replace(sys.executable, "/missing/python").replace('"better-compact",', '"gone",'))
    server.script = in_order(*(Reply(calls=[installed.tools.shell(f"echo {n}")]) for n in range(2)))

    run = installed.prompt("Go")

    log = sandbox.home / ".local/share/opencode/log/better-compact.log"
    said = log.read_text() if log.exists() else run.stderr
    assert "Done." in run.stdout and len(server.agent_requests) == 3
    assert said.count("Python") == 1 and "better-compact doctor" in said
