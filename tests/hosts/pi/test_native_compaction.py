"""Living with each host's own compaction."""

import re

import pytest

from support.model_server import LongTask, Reply, ToolCall, in_order, prefix_changes
from support.pi_family import RECALL, TASK, Clock, Rpc, entries, install, is_pruned, worked

pytestmark = pytest.mark.host


def test_one_large_step_past_pis_threshold_brings_no_summary(pi, server):
    install(pi.configure(window=70_000), preset="light")
    task = worked(pi, 38_000)
    reads = [pi.tools.shell(f"tac part-00{n}.txt") for n in range(5)]
    rpc = Rpc(pi, "-c")
    server.script = in_order(Reply(calls=reads))

    rpc.prompt("Read five at once")

    assert [event["aborted"] for event in rpc.of("compaction_end")] == [True]
    assert server.summary_requests == server.refusals == []
    assert is_pruned(server.agent_requests[-1])
    assert task.facts[4] in server.agent_requests[-1].results[-1].text


def test_pis_own_summary_runs_when_asked_for_and_what_it_drops_can_be_found(pi, server):
    task = worked(install(pi))
    rpc = Rpc(pi, "-c")

    rpc.request("compact")
    server.script = in_order(Reply(calls=[ToolCall(RECALL, {"query": "checksum of part 0 is"})]))
    rpc.prompt("Find it")

    asked, searched = server.agent_requests[-2:]
    assert server.summary_requests
    assert task.facts[0] not in asked.text
    assert task.facts[0] in searched.results[-1].text


def test_omp_stores_our_answer_which_also_serves_without_us(omp, server):
    task = worked(install(omp), 60_000)
    rpc = Rpc(omp, "-c")

    rpc.request("compact")
    rpc.prompt("With it")
    rpc.close()
    omp.sandbox.ours("uninstall", "omp")
    omp.prompt("Without it", resume=True)

    (entry,) = entries(omp, "compaction")
    assert entry["fromExtension"]
    assert server.summary_requests == server.refusals == []
    with_it, without_it = server.agent_requests[-2:]
    assert entry["summary"] not in with_it.text
    assert entry["summary"] in without_it.text
    for request in (with_it, without_it):
        assert request.tokens < 35_000
        assert TASK in request.text
        assert f"<said>Looking at part {len(task.facts) - 1}.</said>" in request.text
    assert task.facts[0] in omp.sandbox.ours("search", "checksum of part 0 is").stdout
    assert re.search(r"bc:\d{18}", entry["summary"])


@pytest.mark.parametrize(("method", "content"), [("snapcompact", "Looking at part 0."), ("soft", "Scripted native")])
def test_earlier_native_compaction_is_carried_forward(omp, server, method, content):
    omp.configure(settings={"compaction": {"methodOrder": [method], "keepRecentTokens": 4_000}})
    rpc = Rpc(omp)
    omp.long_task(40_000, step_tokens=3_000)
    rpc.prompt(TASK)
    rpc.request("compact")
    rpc.close()
    rpc = Rpc(install(omp), "-c")
    server.script = in_order(*(Reply(calls=[omp.tools.shell(f"tac part-00{n}.txt")]) for n in range(6)))
    rpc.prompt("Again, backwards")

    rpc.request("compact")
    rpc.prompt("And now")

    native, ours = entries(omp, "compaction")
    assert (native["fromExtension"], ours["fromExtension"]) == (False, True)
    assert content in ours["summary"]
    assert content in server.agent_requests[-1].text
    assert "Again, backwards" in server.agent_requests[-1].user_texts
    assert server.refusals == []


def test_owner_omp_brings_back_its_speculation_in_the_next_session_and_pruning_stays(omp, server):
    install(omp.configure(window=70_000, settings={"compaction": {"methodOrder": ["soft"]}}), preset="max")
    rpc = Rpc(omp)
    assert "for new sessions" in rpc.command("/better-compact-mode omp")
    omp.long_task(80_000)
    rpc.prompt(TASK)
    assert {entry["fromExtension"] for entry in entries(omp, "compaction")} == {True}
    assert server.summary_requests == []

    rpc.request("new_session")
    task, begun, first = omp.long_task(80_000), len(rpc.of("auto_compaction_start")), len(server.requests)
    started = []

    def until_it_speculates(request):
        if request.is_summary:
            started.append(len(rpc.of("auto_compaction_start")))
        return Reply("Done.") if started and request.is_agent else task(request)

    server.script = until_it_speculates
    rpc.prompt(TASK)

    assert rpc.wait(lambda: started)[0] == begun
    assert any(is_pruned(request) for request in server.requests[first:] if request.is_agent)


def test_subagent_has_plans_and_the_recall_tool_of_its_own(omp, server, sandbox):
    install(omp.configure(window=70_000, settings={"async": {"enabled": False}}))
    task = LongTask(omp.tools, sandbox.project, 80_000)
    parent = in_order(Reply(calls=[ToolCall("task", {"context": "Parts", "tasks": [{"task": "Read them all"}]})]))

    def script(request):
        if "yield" not in request.tool_names:
            return parent(request)
        return reply if (reply := task(request)).calls else Reply(calls=[ToolCall("yield", {"data": {"ok": True}})])

    server.script = script

    assert "Done." in omp.prompt("Delegate").stdout
    *_, last = (request for request in server.requests if "yield" in request.tool_names)
    assert is_pruned(last)
    assert RECALL in last.tool_names
    assert not is_pruned(server.agent_requests[-1])
    assert server.summary_requests == server.refusals == []


def test_switched_off_omp_sends_exactly_what_it_would_without_us(omp, server):
    def bodies():
        start = len(server.requests)
        calls = [ToolCall("read", {"path": name}, f"call_{name[0]}") for name in ("a.txt", "b.txt")]
        server.script = in_order(*(Reply("Reading.", [call]) for call in calls))
        omp.prompt(TASK)
        return [{**request.body, "metadata": None} for request in server.requests[start:]]

    for name in ("a.txt", "b.txt"):
        omp.sandbox.write(omp.sandbox.project / name, name)
    without = bodies()
    install(omp, automatic=False, ompCompactionOwner="omp")

    assert bodies() == without
    assert not omp.sandbox.state.exists()


def test_result_that_omp_overwrites_stays_in_the_archive_and_keeps_its_stub(omp, server):
    clock = Clock(install(omp))
    task = omp.long_task(50_000, step_tokens=6_000)
    omp.run("-p", TASK, "/better-compact", "Planned")
    first = len(server.agent_requests) - 1
    rpc = Rpc(omp, "-c")

    def after_a_long_pause(request):
        # Only then does Oh My Pi overwrite results that lie far back.
        clock.advance(2 * 3_600)
        return Reply("Done.")

    server.script = in_order(Reply(calls=[omp.tools.read(omp.sandbox.project / "part-001.txt")]), after_a_long_pause)
    rpc.prompt("Read part 1 again")
    rpc.wait(lambda: "prunedAt" in omp.session_files()[-1].read_text())
    rpc.close()

    omp.prompt("After a restart", resume=True)

    assert is_pruned(server.agent_requests[first])
    assert prefix_changes(server.agent_requests[first:]) == []
    assert task.facts[1] in omp.sandbox.ours("search", "checksum of part 1 is").stdout


def test_omps_plugin_doctor_finds_no_error(omp):
    assert re.search(r"\b0 errors", install(omp).run("plugin", "doctor").stdout)
