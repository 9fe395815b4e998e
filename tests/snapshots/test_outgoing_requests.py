"""What every format and every way in sends on long histories. `pytest --update-snapshots` writes them afresh.

Hosts are driven as their plugins drive them, through the commands that an installed plugin starts.
"""

import json
import subprocess
import sys
import time
from hashlib import blake2b
from itertools import count
from pathlib import Path
from uuid import UUID

import pytest

from better_compact import fit
from support.agent import Agent
from support.closed import SESSION, cli, recorded, saved
from support.dialects import WIRE_DIALECTS, AnthropicDialect, ChatDialect, ResponsesDialect
from support.host_dialects import HOST_DIALECTS, OpenCodeDialect, PiDialect
from support.model_server import Reply, ToolCall
from support.model_server.client import post
from support.proxy import TOOLS, RunningProxy
from support.steps import Pause, Prompt, random_session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the store's path is fixed through /proc")

HOME = "/proc/self/cwd/store"
"""A notice names the store, so its path must be the same in every run."""
KINDS = ["read", "whole", "edit", "run", "fail", "huge", "plot", "todo"]
EVENTS = random_session(12, 120, KINDS, prompt_rate=0.2, thinking_rate=0.4, pause_rate=0.1)
WINDOW = 24_000
STORED = Path(__file__).with_name("stored")
_NO_SUMMARY = {"error": {"message": "No side model here."}}


@pytest.fixture(autouse=True)
def nothing_random(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BETTER_COMPACT_HOME", HOME)
    numbers = count()
    monkeypatch.setattr("uuid.uuid4", lambda: UUID(int=next(numbers) << 64))


@pytest.fixture
def snapshot(request):
    path = STORED / f"{request.node.name.removeprefix('test_').replace('[', '-').rstrip(']')}.txt"

    def compare(text):
        if request.config.getoption("--update-snapshots"):
            path.write_text(text + "\n", errors="backslashreplace")
        assert text.encode(errors="backslashreplace") + b"\n" == path.read_bytes()

    return compare


def digest(value):
    return blake2b(json.dumps(value, default=str).encode(), digest_size=8).hexdigest()


def shown(request):
    return [(block.role, block.kind, block.text) for block in request.blocks]


def outline(requests):
    """A line for each request that does not extend the last, and for the last of all."""
    views = list(map(shown, requests))
    cuts = [at for at in range(1, len(views)) if views[at][: len(views[at - 1])] != views[at - 1]]
    assert cuts
    return "\n".join(
        f"request {at}: {requests[at].tokens} tokens {digest(views[at])}" for at in [*cuts, len(views) - 1]
    )


def play(dialect, send, stamp=lambda message, request: message):
    """`send(history, now)` gives the outgoing messages, and `stamp` adds what a host records of a request."""
    history, now, requests, ids = dialect.opening(), 1_800_000_000, [], count()
    for event in EVENTS:
        if isinstance(event, Prompt):
            history += dialect.prompt(event.text)
        elif isinstance(event, Pause):
            now += event.seconds
        else:
            now += 5
            requests.append(request := dialect.request(send(history, now)))
            answered = [(f"call_{next(ids)}", call) for call in event.calls]
            calls = [ToolCall(call.name, call.arguments, call_id) for call_id, call in answered]
            step = dialect.step(request, Reply(event.text, calls, event.thinking), answered)
            history += [stamp(step[0], request), *step[1:]]
    return requests


@pytest.mark.parametrize("dialect", WIRE_DIALECTS + HOST_DIALECTS, ids=lambda dialect: dialect.__name__)
def test_library(dialect, snapshot):
    agent = Agent(HOME, dialect, window=WINDOW)
    agent.play(EVENTS)
    agent.send(force=True, usage=agent.turns[-1].request.tokens + 900)
    snapshot(outline([turn.request for turn in agent.turns]))


def test_what_the_model_reads(snapshot):
    agent = Agent(HOME, window=6_000)
    blocks = agent.play(EVENTS[:60]).request.blocks
    snapshot("\n".join(f"--- {block.role} {block.kind}\n{block.text!a}".replace("\\n", "\n") for block in blocks))


@pytest.mark.parametrize("dialect", [AnthropicDialect, ChatDialect, ResponsesDialect], ids=lambda each: each.format)
def test_fit(dialect, snapshot):
    agent = Agent(HOME, dialect, window=10**7, cache_ttl=10**7, preset="light")
    agent.play(EVENTS)
    fitted = fit(agent.history, 9_000, session="s")
    snapshot(f"{fitted.report.tokens_before} to {fitted.report.tokens_after} tokens {digest(fitted)}")


@pytest.mark.parametrize("dialect", [AnthropicDialect, ChatDialect, ResponsesDialect], ids=lambda each: each.format)
def test_proxy(dialect, sandbox, server, snapshot):
    # The notice names the conversation, whose name is random.
    fixed = sandbox.write(sandbox.root / "sitecustomize.py", "import secrets; secrets.token_hex = str")
    env = {"BETTER_COMPACT_HOME": HOME, "PYTHONPATH": str(fixed.parent)}
    proxy = RunningProxy(sandbox, server.url, "--window", WINDOW, env=env)
    talk, server.window = dialect(), 10**6

    def send(history, now):
        post(proxy.url, talk.format, history, model=talk.model, tools=TOOLS[talk.format])
        return server.requests[-1].body[talk.history_key]

    snapshot(outline(play(talk, send)))


class Child:
    """A plugin's Python process, spoken to as the shim does."""

    def __init__(self, sandbox, host):
        command = [sys.executable, "-m", f"better_compact.hosts.{host}.child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = sandbox.start(*command, env={"BETTER_COMPACT_HOME": HOME}, **pipes)
        self._places = {"session": "s", "project": str(sandbox.project), "agentDir": str(sandbox.home)}
        self._ids, self._patches, self._held, self._base = count(1), {}, 0, None

    def call(self, method, history=None, **params):
        id = next(self._ids)
        if history is not None:
            changed = dict(list(enumerate(history))[self._held :])
            params["delta"] = {"base": self._base, "revision": id, "length": len(history), "changed": changed}
            self._base, self._held = id, len(history)
        self._write(id=id, method=method, params=self._places | params)
        while not {"result", "error"} & (answer := json.loads(self._process.stdout.readline())).keys():
            self._write(id=answer["id"], **({"result": []} if answer.get("method") == "recordedRefs" else _NO_SUMMARY))
        self._patches |= answer["result"].get("patches", {})
        return answer["result"]

    def patched(self, history):
        patches = ((message, self._patches.get(str(at))) for at, message in enumerate(history))
        return [new or old for old, patch in patches for new in ([old] if patch is None else patch)]

    def _write(self, **fields):
        print(json.dumps({"v": 1, **fields}), file=self._process.stdin, flush=True)


@pytest.mark.parametrize("host", ["pi", "omp"])
def test_extension(host, sandbox, snapshot):
    child, entries = Child(sandbox, host), []
    model = {"provider": "anthropic", "id": "m", "contextWindow": 50_000, "promptCache": {"short": 300}}

    def send(history, now):
        facts = {"model": model, "now": now * 1000, "private": True, "retention": "short", "server": "http://x"}
        if child.call("idle", moment="message", entries=entries, **facts)["compact"]:
            child.call("compact", history, idle=True, **facts)
        child.call("prepare", history, **facts)
        entries.append({"role": "assistant", "provider": "anthropic", "model": "m", "timestamp": now * 1000})
        return child.patched(history)

    def stamp(reply, request):
        return reply | entries[-1] | {"usage": {"input": request.tokens + 3_000}}

    snapshot(outline(play(PiDialect(), send, stamp)))


def test_opencode_plugin(sandbox, snapshot):
    child, started = Child(sandbox, "opencode"), []
    model = {"provider": "fake", "id": "scripted", "name": "claude-x", "limit": {"context": 40_000, "output": 8_000}}

    def send(history, now):
        started.append(int(time.time() * 1000))
        child.call("prepare", history, model=model)
        time.sleep(0.002)
        return child.patched(history)

    def stamp(reply, request):
        times = {"created": started[-1], "completed": int(time.time() * 1000)}
        return reply | {"info": reply["info"] | {"time": times, "tokens": {"input": request.tokens + 3_000}}}

    snapshot(outline(play(OpenCodeDialect(), send, stamp)))


def test_claude_code_plugin(sandbox, snapshot):
    recorder = recorded(*"abcde")
    rows = [
        {"handle": entry["uuid"], "role": entry["type"], "text": "", "toolUses": [], "toolResults": []}
        for entry in recorder.entries
    ]
    facts = {"session": SESSION, "project": str(sandbox.project), "file": str(saved(recorder, sandbox.project))}
    call = {"v": 1, "method": "compact", "model": "claude-sonnet-4-5", "window": 200_000, "rows": rows, **facts}
    lines = []
    for trigger in ("manual", "cold", "auto"):
        question = json.dumps(call | {"trigger": trigger})
        run = sandbox.run("better-compact", "claude", "--hook", stdin=question, env={"BETTER_COMPACT_HOME": HOME})
        answer = json.loads(run.stdout)
        lines.append(f"{trigger}: {answer.get('text')} {digest(answer.get('rows') or answer['requests'])}")
    snapshot("\n".join(lines))


@pytest.mark.parametrize("flag", ["--preset=max", "--aggressive"])
def test_closed_file(flag, tmp_path, snapshot):
    path = saved(recorded(*"abcde"), tmp_path)
    report = json.loads(cli("compact", path, "--json", flag).stdout)
    lines = [json.loads(line).get("message") for line in path.read_bytes().splitlines()]
    snapshot(f"{report['tokens_before']} to {report['tokens_after']} tokens {report['stages']} {digest(lines)}")


def test_langchain(snapshot):
    from langchain.agents.middleware import ModelRequest, ModelResponse
    from langchain_core.messages import convert_to_messages, convert_to_openai_messages

    from better_compact.frameworks.langchain import BetterCompactMiddleware

    middleware = BetterCompactMiddleware(window=WINDOW)

    def send(history, now):
        request = ModelRequest(model=None, messages=convert_to_messages(history), tools=[], state={}, runtime=None)
        return convert_to_openai_messages(
            middleware.wrap_model_call(request, lambda r: ModelResponse(r.messages)).result
        )

    snapshot(outline(play(ChatDialect(), send)))


def test_savings(tmp_path, snapshot):
    path = saved(recorded(*"abcde"), tmp_path)
    totals = json.loads(cli("savings", path, "--json", "--window", 60_000).stdout)["totals"]
    snapshot(
        "\n".join(f"{name}: {total['tokens']} tokens, {total['compactions']} cuts" for name, total in totals.items())
    )


def test_stored_bytes(snapshot):
    """Each stored format is written by a codec of its own, so moving a class changes no byte."""
    agent = Agent(HOME, window=WINDOW)
    agent.play(EVENTS)
    files = sorted(path for path in Path(HOME).rglob("*") if path.is_file() and "sqlite" not in path.suffix)
    contents = {path.relative_to(HOME): path.read_bytes().replace(bytes(Path.cwd()), b"") for path in files}
    snapshot("\n".join(f"{name} {digest(data)}" for name, data in contents.items()))
