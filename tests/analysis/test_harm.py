"""What the agent fetched again after real cuts, and requests that the provider refused, as the ledger tells of them."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from better_compact.core.ledger import Balance, Cut, Refetched, Request, settled
from better_compact.core.prices import Prices, Tier
from better_compact.demo.recorder import Recorder
from better_compact.files.reading import read_session
from better_compact.store.codecs import decode_balance, decode_cut
from better_compact.store.folder import FolderStore
from support.agent import Agent
from support.closed import SESSION, cli, compact, recorded, run_call, saved
from support.model_server import Reply, in_order
from support.rollouts import Rollout
from support.sandbox import NO_HOSTS
from support.steps import Prompt, Step, chores, log, shell

PRICES = Prices((Tier(0, input=10, read=1, write=20, output=50),))
CUT = Cut(at=10, reason="trigger", before=100_000, after=30_000, fixed=20_000, limit=160_000)


def refetches_in(path):
    (session,) = json.loads(cli("savings", path, "--json").stdout)["by_session"]
    return session["refetches"]


def go_on(path, name, *calls, summarized=False):
    """Adds a turn, as Claude Code would some minutes from now."""
    recorder = Recorder(name, "/home/dev/project")
    recorder.pause((datetime.now(UTC) - datetime(2026, 3, 10, 9, tzinfo=UTC)) / timedelta(minutes=1))
    recorder.leaf = read_session(path).messages[-1]["uuid"]
    recorder.prompt(f"Go on with {name}")
    for call in calls:
        recorder.reply("", call)
    recorder.reply("Done.")
    if summarized:
        recorder.pause(1)
        recorder.add("system", subtype="compact_boundary", parentUuid=None, logicalParentUuid=recorder.leaf)
        recorder.add("user", isCompactSummary=True, message={"role": "user", "content": "A summary."})
        recorder.reply("Going on.")
    data = recorder.data().replace(f'"sessionId":"{name}"'.encode(), f'"sessionId":"{SESSION}"'.encode())
    with path.open("ab") as file:
        file.write(data.replace(b'"msg_', f'"msg_{name}'.encode()).replace(b'"toolu_', f'"toolu_{name}'.encode()))


@pytest.mark.parametrize("flags", [(), ("--aggressive",)])
def test_closed_session_counts_its_refetches_over_several_cuts(tmp_path, flags):
    path = saved(recorded("one", "two", "three"), tmp_path)
    go_on(path, "before", run_call("one-1"))
    assert refetches_in(path) == 0

    compact(path, *flags)
    go_on(path, "first", run_call("one-0"), run_call("one-2"), *(run_call(f"new-{n}") for n in range(16)))
    assert refetches_in(path) == 2

    compact(path, *flags)
    go_on(path, "second", run_call("two-0"))
    assert refetches_in(path) == 3
    assert "Fetched again after a cut: 3 calls" in cli("savings", path).stdout
    cli("report", path, "--output", tmp_path / "page.html")
    assert "<dt>Fetched again</dt><dd>3</dd>" in (tmp_path / "page.html").read_text()


def test_refetches_outlast_the_hosts_own_summary(tmp_path):
    path = saved(recorded("one", "two", "three"), tmp_path)
    compact(path)
    go_on(path, "later", run_call("one-0"), summarized=True)
    assert refetches_in(path) == 1


def test_codex_rollout_counts_its_refetches(throwaway_home):
    rollout = Rollout().prompt("Run the jobs.").work(60).count(60_000)
    path = rollout.write(throwaway_home / ".codex")
    compact(path)
    again = {"type": "function_call", "name": "exec_command", "arguments": '{"cmd": "./job 1"}', "call_id": "again"}
    rollout.lines = list(map(json.loads, path.read_text().splitlines()))
    rollout.prompt("Check.").item(again).item(
        {"type": "function_call_output", "call_id": "again", "output": log(1, 60)}
    )
    assert refetches_in(rollout.write(throwaway_home / ".codex")) == 1


def test_refetch_is_charged_its_request_its_write_and_its_carrying():
    requests = [Request(11, 30_000, False, PRICES)]
    plain, harmed = (settled([CUT], requests, each) for each in (Refetched(), Refetched(2, 5_000, 1)))
    assert plain.saved - harmed.saved == 100_000 * 1 + 5_000 * 20
    assert plain.spared - harmed.spared == 5_000


def live_session(home, *later):
    agent = Agent(home, window=40_000, model="claude-sonnet-4-5")
    agent.play([Prompt("Run the jobs."), *chores(20)])
    agent.send(force=True)
    agent.play(later)
    return agent, FolderStore(home).ledger


def test_live_refetch_is_counted_once_and_lowers_the_saving(tmp_path):
    _, plain = live_session(tmp_path / "plain", *chores(1, start=50), *chores(2, start=60))
    agent, ledger = live_session(tmp_path / "harmed", *chores(1), *chores(2, start=60))
    assert ledger.balance("main").saved < plain.balance("main").saved

    agent.restart()
    agent.play(chores(10, start=70))
    agent.send(force=True)
    agent.play([Step([shell("./job 1", log(1, 60))])])
    assert [cut.refetched.calls for cut in ledger.cuts("main")][-2:] == [0, 1]
    assert (ledger.balance("main").refetched.calls, plain.balance("main").refetched.calls) == (2, 0)


def test_request_that_is_sent_again_saves_once(tmp_path):
    agent, ledger = live_session(tmp_path, *chores(3, start=50))
    once = ledger.balance("main").saved
    agent.restart()
    agent.send()
    agent.send()
    assert ledger.balance("main").saved == pytest.approx(once)


def test_ledger_of_the_release_opens():
    cut = b'{"version": 1, "at": 10, "reason": "trigger", "before": 100000, "after": 30000, "fixed": 20000, '
    balance = b'{"version": 1, "saved": 1.5, "unsent": 9, "spared": 8, "fixed": 7, "limit": 6, "is_rewriting": false}  '
    assert decode_cut(cut + b'"limit": 160000, "spent": 0.0}') == CUT
    assert decode_balance(balance) == Balance(1.5, 9, 8, 7, 6)


@pytest.mark.host
@pytest.mark.parametrize("host", ["claude_code", "pi", "opencode"], indirect=True)
def test_read_of_what_a_real_host_lost_is_counted(host, sandbox, server):
    host.configure(window=200_000)
    sandbox.write(sandbox.state / "settings.json", {"maxTokens": 60_000})
    sandbox.ours("install", host.program.replace("claude", "claude-code"), env=NO_HOSTS)
    task = host.long_task(70_000, step_tokens=6_000)
    host.prompt("Read all the parts.")
    server.script = in_order(Reply(calls=task.calls[:1]), Reply("Done."))
    host.prompt("Look at the first again.", resume=True)

    (session,) = json.loads(sandbox.ours("savings", "--json").stdout)["by_session"]
    assert session["refetches"] == 1
    if host.program == "claude":
        assert "Fetched again after a cut: 1 call" in host.prompt("/better-compact:status", resume=True).stdout
