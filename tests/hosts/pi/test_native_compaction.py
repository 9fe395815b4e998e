"""Living with each host's own compaction."""

import re

import pytest

from support.model_server import Reply, ToolCall, in_order, prefix_changes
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


def test_pis_own_summary_runs_when_asked_for_and_what_it_drops_is_found_in_a_fork_too(pi, server):
    task = worked(install(pi))
    rpc = Rpc(pi, "-c")

    rpc.request("compact")
    assert server.summary_requests

    for ask in (lambda words: pi.prompt(words, "--fork", pi.session_files()[-1]), rpc.prompt):
        server.script = in_order(Reply(calls=[ToolCall(RECALL, {"query": "checksum of part 0 is"})]))
        ask("Find it")

        asked, searched = server.agent_requests[-2:]
        assert task.facts[0] not in asked.text
        assert task.facts[0] in searched.results[-1].text


def test_pis_own_summary_fits_a_session_that_has_outgrown_its_window(pi, server):
    rpc = Rpc(
        install(
            pi.configure(window=30_000, settings={"compaction": {"reserveTokens": 6_000, "keepRecentTokens": 2_000}})
        )
    )
    # Results this short go into pi's request whole.
    pi.long_task(45_000, step_tokens=450)
    rpc.prompt(TASK)
    server.script = in_order()

    rpc.request("compact")

    assert server.refusals == [] and "parse_row" in server.summary_requests[-1].text


def compacting_by(method):
    return {"compaction": {"methodOrder": [method], "keepRecentTokens": 4_000}}


def earlier_native_compaction_is_carried_forward(omp, server, rpc, content):
    rpc.start_over(automatic=False, ompCompactionOwner="omp")
    omp.long_task(40_000, step_tokens=3_000)
    rpc.prompt(TASK)
    rpc.request("compact")
    omp.sandbox.write(omp.config_dir / "better-compact.json", {"preset": "light"})
    rpc.reopen()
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


def test_omps_summary_is_carried_forward_and_as_owner_it_speculates_again_in_the_next_session(omp, server):
    rpc = Rpc(install(omp.configure(window=70_000, settings=compacting_by("soft"))))
    earlier_native_compaction_is_carried_forward(omp, server, rpc, "Scripted native")

    rpc.start_over(preset="max")
    assert "applies to new sessions" in rpc.command("/better-compact-mode omp")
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


def test_snapcompact_is_carried_forward_and_a_result_that_omp_overwrites_keeps_its_stub_and_its_archive(omp, server):
    clock = Clock(install(omp.configure(settings=compacting_by("snapcompact"))))
    rpc = Rpc(omp)
    earlier_native_compaction_is_carried_forward(omp, server, rpc, "Looking at part 0.")

    rpc.start_over(idle={"enabled": False})
    task = omp.long_task(50_000, step_tokens=6_000)
    rpc.prompt(TASK)
    rpc.command("/better-compact")
    rpc.prompt("Planned")
    first = len(server.agent_requests) - 1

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
    omp.session_files()[-1].rename(omp.sandbox.root / "moved.jsonl")
    assert " only copy " in omp.sandbox.ours("gc", "--older-than", "0").stdout


def test_omps_plugin_doctor_finds_no_error(omp):
    assert re.search(r"\b0 errors", install(omp).run("plugin", "doctor").stdout)
