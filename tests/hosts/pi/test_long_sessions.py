"""The real pi and the real Oh My Pi, against the scripted server."""

import json
import os
import random
import re
import shutil
import signal
import string
import sys
from pathlib import Path

import psutil
import pytest

import better_compact
from support.model_server import Fault, Hang, LongTask, Reply, ToolCall, in_order, prefix_changes
from support.notes import assert_handed_over
from support.pi_family import (
    NOTICE,
    RECALL,
    TASK,
    Rpc,
    add_extension,
    entries,
    install,
    is_pruned,
    then_recall,
    working,
)
from support.side_model import SUMMARY_LABEL, shaped

pytestmark = pytest.mark.host
both = pytest.mark.parametrize("host", ["pi", "omp"], indirect=True)
on_pi = pytest.mark.parametrize("host", ["pi"], indirect=True)
"""For what the two hosts' shims share."""


@both
@pytest.mark.essential
def test_one_prompt_of_twice_the_window_then_rename_resume_and_fork(host, server):
    server.anthropic.binds_thinking = True
    install(host.configure(window=70_000, model_fields={"id": "scripted-opus-5-5"}))
    task = host.long_task(140_000)
    server.script = then_recall(task, "checksum of part 0 is")
    model = "--model", "fake/scripted-opus-5-5"

    done = host.prompt(TASK, *model)

    assert "Done." in done.stdout
    assert "Better Compact" not in done.stderr
    assert task.raw_tokens >= 140_000
    assert server.refusals == []
    assert server.summary_requests == []
    marks = {json.dumps(entry["details"]) for entry in entries(host, "compaction")}
    assert marks == ({'{"betterCompact": 1}'} if host.program == "omp" else set())
    requests = server.agent_requests
    assert max(request.tokens for request in requests) < 70_000
    assert all(any(text.endswith(TASK) for text in request.user_texts) for request in requests)
    # Each cut follows its note.
    plans = [sum(each.received_at < asked.received_at for each in requests) for asked in server.note_requests]
    assert 2 <= len(plans) <= 5
    assert prefix_changes(requests) == plans
    for at in set(range(1, len(requests))) - set(plans):
        assert requests[at].usage.cache_read == requests[at - 1].tokens
    *_, before, searched, recalled = requests
    assert is_pruned(before)
    assert task.facts[0] not in before.text
    assert task.facts[0] in searched.results[-1].text
    assert task.facts[0] in recalled.results[-1].text

    assert_handed_over(server)

    file = host.session_files()[-1]
    file = file.rename(file.with_stem("renamed"))
    # Other tests resume Oh My Pi, which is slow to start.
    ways = {"Resumed": ["-c"]} if host.program == "pi" else {}
    for part, (words, flags) in enumerate({**ways, "Forked": ["--fork", file]}.items(), 1):
        server.script = then_recall(in_order(), f"checksum of part {part} is")
        host.prompt(words, *model, *flags)
        assert task.facts[part] in server.agent_requests[-1].results[-1].text

    assert all(words in server.agent_requests[-1].text for words in ways)
    assert prefix_changes(server.agent_requests[len(requests) - 1 :][:5]) == []
    assert all(fact in file.read_text() for fact in task.facts)
    if host.program == "pi":
        assert {entry["type"] for entry in entries(host)}.isdisjoint({"compaction", "context_edit", "custom"})
        assert "[archived" not in file.read_text()


@both
def test_one_process_serves_session_after_session(host, server, sandbox):
    """Starting a host costs more than all that happens in it, so these share one start."""
    if host.program == "omp":
        host.configure(settings={"async": {"enabled": False}})
    add_extension(
        install(host),
        "go",
        """export default (api) => api.registerCommand("go", { async handler(text, ctx) {
          const said = (entry) => entry.message?.role === "assistant" && entry.message.content[0].text === text;
          await ctx.navigateTree(ctx.sessionManager.getEntries().find(said).id, { summarize: false });
          ctx.ui.notify("There");
        }});""",
    )
    copy = shutil.copytree(next(host.config_dir.glob("extensions/better-compact-*")), sandbox.root / "copy")
    rpc = Rpc(host, "-e", copy / "index.mjs")

    second_copy_is_inert_and_a_killed_child_comes_back(host, server, rpc)
    plan_survives_going_back_and_forth_in_the_tree(host, server, rpc)
    overflow_is_recovered_from_with_no_summary(host, server, rpc)
    if host.program == "omp":
        compact_is_answered_with_an_entry_that_the_model_does_not_read(host, server, rpc)
        subagent_has_plans_and_the_recall_tool_of_its_own(host, server, rpc)
    summaries_use_the_sessions_model_and_do_not_hold_up_requests(host, server, rpc)

    # On a busy machine Oh My Pi reports its own slow start.
    assert [line for line in rpc.noise if not line.startswith(("Still starting after", "  logs: "))] == []
    (child,) = children_of(rpc)
    rpc.close()
    rpc.wait(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def second_copy_is_inert_and_a_killed_child_comes_back(host, server, rpc):
    host.long_task(45_000, step_tokens=6_000)
    rpc.prompt(TASK)
    rpc.command("/better-compact")
    rpc.prompt("First")

    (child,) = children_of(rpc)
    os.kill(child.pid, signal.SIGKILL)
    rpc.prompt("Second")

    first, second = server.agent_requests[-2:]
    assert first.text.count(NOTICE) == 1
    assert [name for name in first.tool_names if "recall" in name] == ["better_compact_recall"]
    assert prefix_changes([first, second]) == []
    assert len(rpc.notices) == 1


def children_of(rpc):
    running = [each for each in psutil.Process(rpc.process.pid).children(True) if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in running if any(word.endswith(".child") for word in each.cmdline())]


def plan_survives_going_back_and_forth_in_the_tree(host, server, rpc):
    rpc.start_over()
    server.script = in_order(Reply("Early"))
    rpc.prompt("Start")
    host.long_task(50_000, step_tokens=6_000)
    rpc.prompt(TASK)
    rpc.command("/better-compact")
    server.script = in_order(Reply("Late"))
    rpc.prompt("Compacted")

    rpc.command("/go Early")
    rpc.prompt("Elsewhere")
    assert rpc.status is None
    rpc.command("/go Late")
    rpc.prompt("Back")

    compacted, elsewhere, back = server.agent_requests[-3:]
    assert is_pruned(compacted)
    assert not is_pruned(elsewhere)
    assert TASK not in elsewhere.text
    assert prefix_changes([compacted, back]) == []


def overflow_is_recovered_from_with_no_summary(host, server, rpc):
    rpc.start_over()
    # The provider's real limit is far below what the host was told.
    told, server.window = server.window, 60_000
    task = host.long_task(75_000, step_tokens=6_000)

    rpc.prompt(TASK)
    rpc.wait(lambda: task.raw_tokens >= 75_000 and not rpc.request("get_state")["isStreaming"])

    server.window = told
    assert [refusal.rule for refusal in server.refusals] == ["too_long"]
    assert server.summary_requests == []
    assert is_pruned(server.agent_requests[-1])
    assert any(text.endswith(TASK) for text in server.agent_requests[-1].user_texts)


def compact_is_answered_with_an_entry_that_the_model_does_not_read(omp, server, rpc):
    rpc.start_over()
    task = omp.long_task(60_000, step_tokens=6_000)
    rpc.prompt(TASK)
    server.script = in_order()

    rpc.request("compact")
    rpc.prompt("With it")

    (entry,), sent = entries(omp, "compaction"), server.agent_requests[-1]
    assert entry["fromExtension"] and re.search(r"bc:\d{18}", entry["summary"])
    assert server.summary_requests == server.refusals == []
    assert entry["summary"] not in sent.text and sent.tokens < 35_000
    for text in (sent.text, entry["summary"]):
        assert TASK in text and f"<said>Looking at part {len(task.facts) - 1}.</said>" in text


def subagent_has_plans_and_the_recall_tool_of_its_own(omp, server, rpc):
    rpc.start_over(maxTokens=45_000)
    task = LongTask(omp.tools, omp.sandbox.project, 60_000, step_tokens=6_000)
    parent = in_order(Reply(calls=[ToolCall("task", {"context": "Parts", "tasks": [{"task": "Read them all"}]})]))

    def script(request):
        if "yield" not in request.tool_names:
            return parent(request)
        return reply if (reply := task(request)).calls else Reply(calls=[ToolCall("yield", {"data": {"ok": True}})])

    server.script = script
    rpc.prompt("Delegate")

    *_, last = (request for request in server.agent_requests if "yield" in request.tool_names)
    assert is_pruned(last)
    assert RECALL in last.tool_names
    assert not is_pruned(server.agent_requests[-1])
    assert server.summary_requests == server.refusals == []


def talkative(host, name, steps=16):
    """Oh My Pi breaks off a reply that repeats itself."""
    chance = random.Random(name)
    talk = lambda: " ".join("".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(1_000))  # noqa: E731
    return in_order(*(Reply(f"{name} {n}: {talk()}", [host.tools.shell(f"echo {n}")]) for n in range(steps)))


def summaries_use_the_sessions_model_and_do_not_hold_up_requests(host, server, rpc):
    rpc.start_over(preset="light", summaryEffort="low")
    steps = talkative(host, "Stage")
    answers = iter([Fault(400, message="effort is not supported")])
    summary = Reply(shaped(decisions=["Did the large batches first."]))
    server.script = lambda request: steps(request) if request.is_agent else next(answers, summary)
    rpc.prompt(TASK)

    assert "Summaries are being written" in rpc.command("/better-compact")
    rpc.wait(lambda: " 0 under way" in rpc.command("/better-compact-report"))
    rpc.prompt("Go on")

    asked = [request for request in server.requests if "Stage 1:" in request.text and not request.is_agent]
    assert {(request.body["model"], request.headers.get("x-api-key")) for request in asked} == {
        (server.agent_requests[0].body["model"], server.agent_requests[0].headers.get("x-api-key"))
    }
    assert SUMMARY_LABEL in server.agent_requests[-1].text
    assert "Did the large batches first." in server.agent_requests[-1].text
    if host.program == "pi":
        assert "better_compact_summary" in [entry["kind"] for entry in entries(host, "usage")]

    steps = talkative(host, "Round")
    summary = Hang()
    rpc.prompt("More")
    rpc.command("/better-compact")
    (hung, *_) = rpc.wait(lambda: [request for request in server.requests if isinstance(request.answer, Hang)])
    rpc.prompt("And on")
    assert not hung.hung_up
    assert server.refusals == []


@both
def test_small_window_on_the_responses_api(host, server):
    window = {"pi": 24_000, "omp": 48_000}[host.program]
    install(host.configure(window=window, api="openai-responses"))
    host.long_task(window + 30_000, step_tokens=5_000)

    assert "Done." in host.prompt(TASK).stdout

    assert_handed_over(server)
    assert server.summary_requests == []
    assert is_pruned(server.agent_requests[-1])
    assert TASK in server.agent_requests[-1].text


@on_pi
def test_print_run_ends_though_a_summary_never_does_and_the_next_does_not_pay_again(host, server):
    install(host.configure(window=70_000), preset="light")
    steps = talkative(host, "Stage", 30)
    server.script = lambda request: steps(request) if request.is_agent else Hang()

    assert "Done." in host.prompt(TASK).stdout

    assert any(isinstance(request.answer, Hang) and "Stage 1:" in request.text for request in server.requests)
    assert server.refusals == []

    steps, asked = in_order(Reply(calls=[host.tools.shell("sleep 2")])), len(server.requests)
    host.prompt("Again", resume=True)
    assert not any("Stage 1:" in request.text for request in server.requests[asked:] if not request.is_agent)


@on_pi
def test_package_upgraded_and_then_removed_under_a_running_host(host, server, sandbox):
    venv = sandbox.root / "venv"
    sandbox.run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    package = shutil.copytree(Path(better_compact.__file__).parent, site / "better_compact")
    sandbox.write(site / "others.pth", str(Path(psutil.__file__).parents[1]))
    sandbox.run(venv / "bin" / "python", "-m", "better_compact", "install", host.program)
    rpc = working(host)
    rpc.command("/better-compact")
    rpc.prompt("Old release")

    release = shutil.copytree(package, sandbox.root / "release")
    for name, old, new in [
        ("extension.py", "tokens sent", "tokens go out"),
        ("shared_shim/idle.mjs", "// Asks", "// New: asks"),
    ]:
        path = release / "hosts" / "pi" / name
        path.write_text(path.read_text().replace(old, new))
    package.rename(sandbox.root / "old")
    release.rename(package)
    rpc.prompt("New release")
    assert "tokens go out" in rpc.status
    assert "// New: asks" in next(host.config_dir.glob("extensions/*/idle.mjs")).read_text()
    assert len(rpc.notices) == 1

    venv.rename(sandbox.root / "gone")
    rpc.prompt("No release")
    rpc.prompt("Still none")
    assert prefix_changes(server.agent_requests[-4:]) == []
    assert is_pruned(server.agent_requests[-1])
    # The command on the PATH has taken over.
    assert "tokens sent" in rpc.status and len(rpc.notices) == 1, json.dumps(rpc.notices)
