"""The real Claude Code, headless: each of its reasons to compact runs the ladder."""

import json
import shutil

import pytest

from better_compact.hosts.claude_code.record import RECALL_TOOL
from support.claude_plugin import (
    IMAGE,
    LIGHT,
    ONLY_WHEN_ASKED,
    PICTURE,
    STREAMING,
    STUB,
    Running,
    archived,
    asides,
    boundaries,
    calling,
    delegating,
    install,
    is_pruned,
    is_subagents,
    message,
    next_request,
    notices,
    picture,
    quoted,
    ref_of_fact,
    shell,
    text,
    then,
    use_settings,
    work,
)
from support.model_server import Reply, ToolCall, in_order, prefix_changes
from support.side_model import SUMMARY_LABEL, shaped

pytestmark = pytest.mark.host


def test_the_threshold_prunes_and_a_resume_matches(claude_code, server):
    host = install(claude_code, LIGHT | ONLY_WHEN_ASKED, window=100_000)
    task = work(host, 135_000)
    requests = server.agent_requests
    cuts = prefix_changes(requests)
    assert len(cuts) == len(boundaries(host.session_files()[-1])) >= 2
    assert all(is_pruned(requests[at]) and requests[at].tokens < 0.6 * requests[at - 1].tokens for at in cuts)
    assert quoted(requests[-1], "user") == ["Read all the parts."]

    assert prefix_changes([requests[-1], next_request(host)]) == []
    assert not asides(server) and not server.refusals
    assert task.facts[0] in host.sandbox.ours("search", task.facts[0]).stdout


def test_a_request_that_is_too_long_is_pruned_and_sent_again(claude_code, server):
    host = install(claude_code, LIGHT, window=200_000)
    server.window = 55_000
    work(host, 65_000)
    (refused,) = [at for at, request in enumerate(server.requests) if request.refusal]
    assert is_pruned(server.requests[refused + 1])
    assert server.requests[-1].answer.text == "Done."
    assert not asides(server)


def test_compact_prunes_as_instructed_and_the_model_recalls_through_mcp(claude_code, server, sandbox):
    host = install(claude_code, LIGHT, recall=True)
    task = work(host, 70_000)
    host.prompt("/compact keep part-002.txt", resume=True)

    def recall(request):
        assert RECALL_TOOL in notices(request)[0]
        return calling(RECALL_TOOL, ref=ref_of_fact(request, sandbox.state, task.facts[0]))

    search = RECALL_TOOL.replace("__recall", "__search")
    server.script = in_order(
        calling("ToolSearch", query=f"select:{RECALL_TOOL},{search}"), recall, calling(search, query=task.facts[1])
    )
    host.prompt("What was the first checksum?", resume=True)
    first, last = server.agent_requests[-4], server.agent_requests[-1]
    assert is_pruned(first) and first.tokens < 45_000
    assert [fact in first.text for fact in task.facts[:4]] == [False, False, True, False]
    assert task.facts[0] in last.results[-2].text
    assert task.facts[1] in last.results[-1].text
    assert not asides(server) and not server.refusals


def test_a_rule_against_recall_stands(claude_code, server):
    host = install(claude_code, recall=True, settings={"permissions": {"ask": [RECALL_TOOL]}})
    server.script = in_order(calling("ToolSearch", query=f"select:{RECALL_TOOL}"), calling(RECALL_TOOL, query="x"))
    outcome = json.loads(host.prompt("Search.", "--output-format", "json").stdout)
    assert [denial["tool_name"] for denial in outcome["permission_denials"]] == [RECALL_TOOL]


def test_a_subagent_is_pruned_at_the_hosts_threshold_and_may_still_edit(claude_code, server, sandbox):
    host = install(claude_code, ONLY_WHEN_ASKED, window=100_000)
    task = delegating(host, [], "general-purpose", 85_000)
    script, path = server.script, sandbox.project / "part-001.txt"
    edits = iter([calling("Edit", file_path=str(path), old_string="The checksum", new_string="The sum")])

    def editing(request):
        is_cut = request.is_agent and is_subagents(request) and is_pruned(request)
        return (is_cut and next(edits, None)) or script(request)

    server.script = editing
    host.prompt("Delegate.")
    *_, last_of_subagent, last = server.agent_requests
    assert is_pruned(last_of_subagent) and not notices(last) and "The sum of" in path.read_text()
    ref = ref_of_fact(last_of_subagent, sandbox.state, task.facts[0])
    assert task.facts[0] in sandbox.ours("recall", ref).stdout
    assert not asides(server) and not server.refusals


def test_a_forked_subagent_keeps_or_archives_what_it_inherited(claude_code, server, sandbox):
    host = install(claude_code, window=100_000)
    sandbox.write(sandbox.project / "lib/CLAUDE.md", "Tabs in lib.")
    code = sandbox.write(sandbox.project / "lib/a.py", "".join(f"value_{n} = {n * n}\n" for n in range(800)))
    delegating(host, [Reply(calls=[host.tools.read(path)]) for path in (picture(host), code)], "fork", 75_000)
    host.prompt("Delegate.", env={"CLAUDE_CODE_FORK_SUBAGENT": "1"})
    *_, last = filter(is_subagents, server.agent_requests)
    assert is_pruned(last) and last.text.count("Tabs in lib.") == 1
    assert any("value_200" in each for each in archived(last, sandbox.state).values())
    assert any(PICTURE in path.read_text() for path in sandbox.state.glob("transcripts/*"))
    assert not asides(server) and not server.refusals


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "claude-opus-5-6"])
def test_what_the_hook_is_not_shown_is_kept_or_archived(claude_code, server, sandbox, model):
    server.anthropic.binds_thinking = "opus" in model
    host = install(claude_code, window=100_000, model=model)
    sandbox.write(sandbox.project / "CLAUDE.md", "Ask before deleting.")
    sandbox.write(sandbox.project / "lib/CLAUDE.md", "Tabs in lib.")
    sandbox.write(sandbox.project / "lib/a.py", "".join(f"value_{n} = {n * n}\n" for n in range(400)))
    sandbox.write(sandbox.project / "notes.txt", "".join(f"Note {n} says {n * 7919}.\n" for n in range(400)))
    sandbox.write(sandbox.project / ".claude/skills/tidy/SKILL.md", "---\ndescription: Tidy\n---\n" + "Sort it. " * 900)
    write = ToolCall("Write", {"file_path": str(sandbox.project / "b.txt"), "content": "A written line.\n" * 900})
    opening = [
        Reply("Three at once.", [shell("echo one"), write, shell("echo three")], "A private thought."),
        Reply(calls=[host.tools.read(picture(host)), shell("seq 3000")]),
        Reply(calls=[host.tools.read(sandbox.project / "lib/a.py")]),
        calling("Skill", skill="tidy"),
    ]
    then(host, opening, 80_000)
    host.prompt("Work from @notes.txt", "--allowedTools", "Skill")
    last = server.agent_requests[-1]
    assert is_pruned(last) and not asides(server) and not server.refusals

    assert "missing" not in last.text.partition("Three at once.")[2] and "A private thought." not in last.text
    staying = ("Ask before deleting.", "Tabs in lib.", "Work from @", "Note 200 says", "Base directory for this skill")
    assert [last.text.count(each) for each in staying] == [1] * len(staying)
    (transcript,) = sandbox.state.glob("transcripts/*.txt")
    for each in ("Note 200 says", "A private thought.", "A written line.", "value_200", "Sort it. Sort it."):
        assert each in transcript.read_text()
    assert any(PICTURE in path.read_text() for path in sandbox.state.glob("transcripts/*"))
    use_settings(host, **ONLY_WHEN_ASKED)
    assert prefix_changes([last, next_request(host)]) == []
    assert not server.refusals


def test_the_hosts_model_summarizes_where_pruning_is_not_enough(claude_code, server):
    host = install(claude_code, LIGHT, window=100_000)
    talk = [
        Reply(" ".join(f"Stage {n} weighs batch {n * 1000 + k}." for k in range(450)), [shell(f"echo {n}")])
        for n in range(14)
    ]
    agent = in_order(*talk)
    summary = Reply(shaped(decisions=["The large batches go first."]))
    server.script = lambda request: agent(request) if request.is_agent else summary
    host.prompt("Order the batches.")
    last = server.agent_requests[-1]
    assert SUMMARY_LABEL in last.text and "The large batches go first." in last.text
    assert {request.body["model"] for request in asides(server)} == {"claude-sonnet-4-5"}
    assert not server.summary_requests and not server.refusals

    host.prompt("/compact", resume=True)
    again = next_request(host)
    assert "The large batches go first." in again.text and len(notices(again)) == 1


def test_after_a_failure_the_hosts_summary_runs_says_where_the_history_is_and_stays(claude_code, server, sandbox):
    host = install(claude_code)
    servers = host.config_dir / "skills/better-compact/.mcp.json"
    sandbox.env["PATH"] = f"{host.executable.parent}:/usr/bin:/bin"
    pinned, running = servers.read_text(), Running(host)

    def assert_the_host_summarizes(cause):
        running.say("/compact")
        sent = running.say("What now?").text
        assert cause in running.told and len(server.summary_requests) == 1 and "Scripted native summary" in sent
        assert f"still in {host.session_files()[-1]}" in sent
        server.requests.clear()

    host.long_task(40_000, step_tokens=6_000)
    running.say("Read all the parts.")
    server.script = in_order()
    shutil.rmtree(sandbox.state, ignore_errors=True)
    sandbox.write(sandbox.state, "a file where the folder should be")
    assert_the_host_summarizes("Cannot use the store")
    sandbox.state.unlink()
    sandbox.write(servers, {"mcpServers": {"archive": {"command": str(sandbox.root / "gone"), "args": ["mcp"]}}})
    assert_the_host_summarizes("install claude-code` again")

    servers.write_text(pinned)
    host.long_task(50_000, step_tokens=6_000)
    running.say("Read on.")
    running.say("/compact")
    request = running.say("And now?")
    assert is_pruned(request) and request.text.count("Scripted native summary") == 1 and not asides(server)


def test_what_cannot_be_pruned_enough_is_archived_before_the_native_summary(claude_code, server, sandbox):
    host = install(claude_code, window=100_000)
    sandbox.write(sandbox.project / "rules.txt", "".join(f"Rule {n}: mind {n * 7919}.\n" for n in range(5_000)))
    server.script = in_order(Reply(calls=[shell("echo the-early-fact")]), Reply(calls=[shell("echo more")]))
    host.prompt("Follow the rules.", "--append-system-prompt-file", "rules.txt", check=False)
    assert server.summary_requests
    (transcript,) = sandbox.state.glob("transcripts/*.txt")
    assert any(f"plain-text transcript: {transcript}" in request.text for request in server.agent_requests)
    assert "Follow the rules." in transcript.read_text()


def test_a_closed_compaction_and_restore_understand_the_session(claude_code, server, sandbox):
    host = install(claude_code, {"maxTokens": 45_000})
    write = ToolCall("Write", {"file_path": str(sandbox.project / "b.txt"), "content": "A written line.\n" * 900})
    task = then(host, [Reply("Both.", [write, shell("echo two")])], 80_000)
    host.prompt("Read all the parts.")
    path = host.session_files()[-1]
    assert len(boundaries(path)) >= 2
    live = server.agent_requests[-1]

    sandbox.ours("claude", "--aggressive", "--keep-tokens", "1000")
    closed = next_request(host, "After the closed one.")
    assert closed.tokens < live.tokens and len(notices(closed)) == 1
    work(host, closed.tokens + 15_000, "And more.", resume=True)
    host.prompt("/compact", resume=True)
    assert len(notices(next_request(host, "After the live one."))) == 1

    sandbox.ours("restore", path.stem)
    assert boundaries(path) == []
    use_settings(host, **ONLY_WHEN_ASKED)
    restored = next_request(host)
    assert [restored.text.count(fact) for fact in task.facts[3:]] == [1] * len(task.facts[3:])
    assert "A written line." in restored.text and STUB not in restored.text and not notices(restored)
    typed = ["Read all the parts.", "After the closed one.", "And more.", "After the live one.", "What now?"]
    assert [each.strip() for each in restored.user_texts if each.strip() in typed] == typed
    assert not server.summary_requests and not server.refusals


def test_a_fork_that_has_written_nothing_is_pruned_and_restored(claude_code, server, sandbox):
    host = install(claude_code, ONLY_WHEN_ASKED)
    task = then(host, [Reply(calls=[host.tools.read(picture(host))])], 60_000)
    host.run(*STREAMING, stdin=message(IMAGE, text("Match this mock-up.")))
    host.prompt("/compact", "--fork-session", resume=True)
    request = next_request(host)
    assert is_pruned(request) and len(request.of_kind("image")) == request.text.count("Match this mock-up.") == 1
    assert any(PICTURE in path.read_text() for path in sandbox.state.glob("transcripts/*"))

    fork = host.session_files()[-1]
    assert str(fork) in sandbox.ours("uninstall", "claude-code").stdout
    sandbox.ours("restore", "--all")
    host.prompt("And now?", "--resume", fork.stem)
    restored = server.agent_requests[-1]
    assert [restored.text.count(each) for each in (*task.facts, "Match this mock-up.", "What now?")].count(1) == len(
        task.facts
    ) + 2
    assert not notices(restored)
    assert not asides(server) and not server.refusals
