"""The JavaScript end, under both of the hosts' runtimes, against a real child."""

import json
import sys

import pytest

from better_compact.hosts import bridge
from support import bridge_child
from support.hosts.base import require
from support.sandbox import HOSTS_BIN

pytestmark = pytest.mark.host
OPENING = """
import { existsSync } from "node:fs";
import { Bridge } from %s;
const problems = [], command = %s;
const open = (options, pin = { command }) => new Bridge(pin, { onProblem: (text) => problems.push(text), ...options });
const said = (...texts) => texts.map((content) => ({ role: "user", content }));
const texts = ({ messages }) => messages.map((message) => message.content);
const until = async (condition) => { while (!condition()) await new Promise((go) => setTimeout(go, 20)); };
const give = (value) => console.log(JSON.stringify(value));
const bridge = open({ deadline: 60_000 });
const prepare = (messages, params, options, on = bridge) =>
  on.transform("prepare", { session: "s", ...params }, messages, options);
"""


@pytest.fixture(params=["node", "bun"])
def run(request, sandbox):
    """Runs a script, which must end by itself, and returns what it gave."""
    runtime = HOSTS_BIN / request.param
    require(runtime.exists(), f"{request.param} is not installed: run scripts/install-hosts")
    opening = OPENING % (
        json.dumps(f"{bridge.__path__[0]}/shim/bridge.mjs"),
        json.dumps([sys.executable, bridge_child.__file__]),
    )

    def run(script):
        return json.loads(sandbox.run(runtime, sandbox.write(sandbox.project / "script.mjs", opening + script)).stdout)

    return run


def test_only_changes_cross_the_pipe_and_the_hosts_objects_are_kept(run):
    first, grown, edited, untouched = run("""
      const history = said("one", "patch me", "three");
      const first = await prepare(history, { mishap: "print" });
      const grown = await prepare(structuredClone([...history, ...said("four")]));
      history[1].content = "edited in place";
      const edited = await prepare(history);
      const shown = [first, grown, edited].map((each) => [each.result.changed, each.result.patches, texts(each)]);
      give([...shown, first.messages[2] === history[1] && edited.messages === history]);
    """)

    assert first[:2] == [[0, 1, 2], {"1": [{"role": "user", "content": "PATCHED"}, None]}]
    assert grown == [[3], {}, ["one", "PATCHED", "patch me", "three", "four"]]
    assert edited == [[1], {"1": None}, ["one", "edited in place", "three"]]
    assert untouched


@pytest.mark.parametrize("moved", [["/gone/python"], [sys.executable, "-m", "gone"]], ids=["python", "package"])
def test_the_fallback_serves_when_the_pinned_python_has_moved(run, moved):
    script = """
      const spared = open({ deadline: 60_000 }, { command: MOVED, fallback: command });
      const lost = open({}, { command: MOVED, fallback: ["no-such-better-compact"] });
      give([texts(await prepare(said("patch me"), {}, {}, spared)), problems.length,
            texts(await prepare(said("patch me"), {}, {}, lost)), problems]);
    """
    patched, told, unchanged, (problem,) = run(script.replace("MOVED", json.dumps(moved)))

    assert (patched, told, unchanged) == (["PATCHED", "patch me"], 0, ["patch me"])
    assert "gone" in problem and "better-compact doctor" in problem


def test_child_follows_any_run_of_edits_failures_and_sessions(run):
    assert run("""
      let seed = 1;
      const below = (n) => (seed = (seed * 48271) % 2147483647) % n;
      const words = ["patch me", "plain", "half \\ud83d", "line\\u2028\\n\\0", "é😀".repeat(30_000)];
      const histories = { a: [], b: [] }, wrong = [];
      for (let step = 0; step < 300; step++) {
        const session = "ab"[below(2)], history = histories[session], message = history[below(history.length || 1)];
        const action = below(8);
        if (action < 3) history.splice(below(history.length + 1), 0, ...said(words[below(5)]));
        else if (action === 3) history.splice(below(history.length + 1), 2);
        else if (action === 4 && message) message.content = words[below(5)];
        else if (action === 5 && message) message.more = [undefined, null, [], {}, [{ a: step }]][below(5)];
        else if (action === 6) await bridge.call("close", { session });
        else await prepare(history, { session, mishap: "refuse" });
        const outgoing = await prepare(history, { session });
        const expected = history.flatMap(({ content }) => (content === "patch me" ? ["PATCHED", content] : content));
        if (JSON.stringify([outgoing.result?.held, texts(outgoing)]) !== JSON.stringify([history, expected]))
          wrong.push(step);
      }
      give(wrong);
    """) == []  # fmt: skip


def test_past_the_deadline_the_last_patches_apply_while_they_fit(run):
    late, changed, recovered, problems = run("""
      await prepare(said("one", "patch me"));
      const late = await prepare(said("one", "patch me", "three"), { mishap: "slow" }, { deadline: 100 });
      await until(() => existsSync("cancelled"));
      await bridge.call("hello");
      const changed = await prepare(said("other", "patch me"), { mishap: "slow" }, { deadline: 100 });
      give([...[late, changed, await prepare(said("patch me"))].map(texts), problems]);
    """)

    assert late == ["one", "PATCHED", "patch me", "three"]
    assert changed == ["other", "patch me"]
    assert recovered == ["PATCHED", "patch me"]
    (problem,) = problems
    assert "did not answer" in problem


def test_frozen_child_is_killed_and_not_waited_for_again_until_after_a_rest(run):
    resting, is_replaced = run("""
      const own = open({ deadline: 60_000, rest: 1_500 }), history = said("patch me");
      const { pid } = (await prepare(history, {}, {}, own)).result;
      process.kill(pid, "SIGSTOP");
      for (const _ of [1, 2]) await prepare(history, {}, { deadline: 300 }, own);
      const resting = await prepare(history, {}, {}, own);
      await new Promise((go) => setTimeout(go, 1_600));
      await until(() => { try { process.kill(pid, 0); } catch { return true; } });
      give([[resting.result ?? null, texts(resting)], (await prepare(history, {}, {}, own)).result.pid !== pid]);
    """)

    assert resting == [None, ["PATCHED", "patch me"]]
    assert is_replaced


def test_dead_child_is_replaced_unnoticed_and_one_that_keeps_dying_is_told_once(run):
    pids, after_kill, while_dying, problems = run("""
      const history = said("patch me");
      const { pid } = (await prepare(history)).result;
      process.kill(pid, "SIGKILL");
      const next = await prepare(history), told = problems.length;
      await prepare(history, { mishap: "die" });
      const dying = await prepare(history, { mishap: "die" });
      give([[pid, next.result.pid], [texts(next), told], texts(dying), problems]);
    """)

    assert len(set(pids)) == 2
    assert after_kill == [["PATCHED", "patch me"], 0]
    assert while_dying == ["PATCHED", "patch me"]
    (problem,) = problems
    assert "exit code 3" in problem
    assert "better-compact doctor" in problem


def test_missing_interpreter_leaves_the_request_unchanged(run):
    is_same, (problem,) = run("""
      const own = open({}, { command: [`${process.cwd()}/no-python`] }), history = said("patch me");
      await prepare(history, {}, {}, own);
      give([(await prepare(history, {}, {}, own)).messages === history, problems]);
    """)

    assert is_same
    assert "Python did not start" in problem


def test_refusal_is_told_once_though_its_figures_change_and_an_abort_never(run):
    (problem,) = run("""
      for (const _ of [1, 2]) await prepare(said("one"), { mishap: "refuse" });
      const stop = new AbortController();
      setTimeout(() => stop.abort(), 50);
      await prepare(said("one"), { mishap: "slow" }, { signal: stop.signal });
      give(problems);
    """)

    assert "tokens too large" in problem


def test_python_calls_the_shims_handlers_and_can_abort_them(run):
    assert run("""
      let signal;
      const answer = async ({ fail, hang }, given) => {
        if (fail) throw new Error("No credit");
        signal = given;
        return hang ? new Promise(() => {}) : 42;
      };
      const own = open({ deadline: 60_000, handlers: { answer } }), stop = new AbortController();
      const results = [await own.call("ask"), await own.call("ask", { fail: true }).catch((error) => error.message)];
      signal = null;
      own.call("ask", { hang: true }, { signal: stop.signal }).catch(() => {});
      await until(() => signal);
      stop.abort();
      await until(() => signal.aborted);
      give(results);
    """) == [42, "No credit"]  # fmt: skip


def test_repeated_request_has_the_hosts_objects_outlasts_every_deadline_and_can_be_cancelled(run):
    note, sent, is_own, progress, waiting, problems = run("""
      const history = said("one", "two", "three", "four"), stop = new AbortController();
      let asked, signal, queued;
      const repeat = async (request, given) => {
        [asked, signal] = [request, given];
        queued ??= prepare(history, {}, { deadline: 1_000 }, own);
        await new Promise((go) => setTimeout(go, 1_500));
        return { text: "A note" };
      };
      const own = open({ deadline: 60_000, handlers: { repeat } });
      await own.call("hello");
      const note = await own.sync("note", { session: "s" }, history, { deadline: 1_000 });
      const hasWaited = "result" in (await queued);
      give([note, texts(asked), asked.messages[1] === history[0], asked.progress, hasWaited, problems]);
      signal = null;
      own.sync("note", { session: "s" }, history, { signal: stop.signal }).catch(() => {});
      await until(() => signal);
      stop.abort();
      await until(() => signal.aborted);
    """)

    assert (note, sent, is_own) == ("A note", ["Note?", "one", "two", "Note?"], True)
    assert "hand-over note" in progress
    assert (waiting, problems) == (True, [])


def test_open_and_busy_child_keeps_no_host_alive(run):
    assert run("""
      await bridge.call("hello");
      give(texts(await prepare(said("one"), { mishap: "slow" }, { deadline: 100 })));
    """) == ["one"]  # fmt: skip
