"""What every format and every way in sends on a long history. `pytest --update-snapshots` writes them afresh.

Hosts are driven as their plugins drive them, through the commands that an installed plugin starts.
"""

import json
import re
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from difflib import unified_diff
from itertools import count
from pathlib import Path
from uuid import UUID

import pytest

from better_compact import fit
from better_compact.core.markup import RECORD_OPENING, STUB_OPENING
from better_compact.core.refs import WHOLE_REF
from better_compact.hosts.claude_code import record
from better_compact.hosts.claude_code.hook import PROTOCOL
from support.agent import Agent
from support.closed import SESSION, cli, read_session, recorded, saved
from support.dialects import WIRE_DIALECTS, AnthropicDialect, ChatDialect, ResponsesDialect
from support.host_dialects import HOST_DIALECTS, ClaudeCodeDialect, OpenCodeDialect, PiDialect
from support.model_server import Reply, ToolCall
from support.model_server.client import post
from support.proxy import TOOLS, RunningProxy
from support.steps import Pause, Prompt, chores, random_session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the store's path is fixed through /proc")

HOME = "/proc/self/cwd/store"
"""A notice names the store, so its path must be the same in every run."""
KINDS = ["read", "whole", "edit", "run", "fail", "huge", "plot", "todo"]
EVENTS = random_session(12, 64, KINDS, prompt_rate=0.12, thinking_rate=0.4, pause_rate=0.1)
WINDOW = 16_000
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
        text = printable(text) + "\n"
        if request.config.getoption("--update-snapshots"):
            path.write_text(text, "utf-8")
        assert text.split("\n") == path.read_text("utf-8").split("\n")

    return compare


def abridged(text):
    """Our own text is whole. Of other text, the opening and the size show that it is as it was."""
    if text.startswith((RECORD_OPENING, STUB_OPENING)) or len(text) <= 100:
        return text
    ours = [line for line in text.split("\n") if line.startswith(STUB_OPENING)]
    return "\n".join([f"{text[:60].splitlines()[0]}… ({len(text):,} characters)", *ours])


def readable(request):
    """Up to the last of our own text, since what follows is the raw tail. Refs are numbered as they appear."""
    lines = [f"▸ {block.role} {block.kind}: {abridged(block.text)}" for block in request.blocks]
    stop = max(at for at, line in enumerate(lines, 1) if RECORD_OPENING in line or STUB_OPENING in line)
    numbers = defaultdict(count(1).__next__)
    text = WHOLE_REF.sub(lambda ref: f"bc:#{numbers[ref[0]]}", "\n".join(lines[:stop]))
    return f"{text}\n▸ and {len(lines) - stop} more blocks"


def outline(requests):
    """Which requests did not extend the one before, and what the model read after the last such cut."""
    views = [[(block.role, block.kind, block.text) for block in request.blocks] for request in requests]
    cuts = [at for at in range(1, len(views)) if views[at][: len(views[at - 1])] != views[at - 1]]
    last = requests[cuts[-1]]
    return f"Cuts at requests {cuts}. The last leaves {last.tokens:,} tokens.\n\n{readable(last)}"


def through_the_library(dialect):
    agent = Agent(HOME, dialect, window=WINDOW)
    agent.play(EVENTS)
    agent.send(force=True, usage=agent.turns[-1].request.tokens + 900)
    return outline([turn.request for turn in agent.turns])


def fitted(dialect):
    agent = Agent(HOME, dialect, window=10**7, cache_ttl=10**7, preset="light")
    agent.play(EVENTS)
    messages = fit(agent.history, 6_000, session="s")
    sizes = f"{messages.report.tokens_before:,} to {messages.report.tokens_after:,} tokens"
    return f"{sizes}\n\n{readable(agent.dialect.request(list(messages)))}"


def beside(name, text):
    """Only what differs from another snapshot, where that is the shorter way to say it."""
    other = (STORED / f"{name}.txt").read_text("utf-8").splitlines()
    lines = [
        line
        for line in unified_diff(other, printable(text).split("\n"), n=0, lineterm="")
        if line[:2] not in ("@@", "--", "++")
    ]
    difference = "\n".join([f"As {name}.txt{', but for:' if lines else '.'}", *lines])
    return min(difference, text, key=len)


def printable(text):
    return re.sub("[\0\r\ud800-\udfff]", lambda odd: ascii(odd[0])[1:-1], text)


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


def test_library(snapshot):
    snapshot(through_the_library(AnthropicDialect))


@pytest.mark.parametrize("dialect", WIRE_DIALECTS[1:] + HOST_DIALECTS, ids=lambda dialect: dialect.__name__)
def test_library_in(dialect, snapshot):
    snapshot(beside("library", through_the_library(dialect)))


def test_fit(snapshot):
    snapshot(fitted(AnthropicDialect))


@pytest.mark.parametrize("dialect", [ChatDialect, ResponsesDialect], ids=lambda each: each.format)
def test_fit_in(dialect, snapshot):
    snapshot(beside("fit", fitted(dialect)))


@pytest.mark.parametrize("dialect", [AnthropicDialect, ChatDialect, ResponsesDialect], ids=lambda each: each.format)
def test_proxy(dialect, sandbox, server, snapshot):
    # The notice names the conversation, whose name is random.
    fixed = sandbox.write(sandbox.root / "sitecustomize.py", "import better_compact.store.ids as i; i.random_id = str")
    env = {"BETTER_COMPACT_HOME": HOME, "PYTHONPATH": str(fixed.parent)}
    proxy = RunningProxy(sandbox, server.url, "--window", WINDOW, env=env)
    talk, server.window = dialect(), 10**6

    def send(history, now):
        post(proxy.url, talk.format, history, model=talk.model, tools=TOOLS[talk.format])
        return server.requests[-1].body[talk.history_key]

    snapshot(beside("library", outline(play(talk, send))))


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
            child.call("compact", history, entries=entries, **facts)
        child.call("prepare", history, **facts)
        entries.append({"role": "assistant", "provider": "anthropic", "model": "m", "timestamp": now * 1000})
        return child.patched(history)

    def stamp(reply, request):
        return reply | entries[-1] | {"usage": {"input": request.tokens + 3_000}}

    text = outline(play(PiDialect(), send, stamp))
    snapshot(text if host == "pi" else beside("extension-pi", text))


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
        tokens = {"input": 3_000, "cache": {"read": request.tokens}}
        return reply | {"info": reply["info"] | {"time": times, "tokens": tokens}}

    snapshot(outline(play(OpenCodeDialect(), send, stamp)))


def test_claude_code_plugin(sandbox, snapshot):
    recorder = recorded(*"abcde")
    rows = [
        {"handle": entry["uuid"], "role": entry["type"], "text": "", "toolUses": [], "toolResults": []}
        for entry in recorder.entries
    ]
    facts = {"session": SESSION, "project": str(sandbox.project), "file": str(saved(recorder, sandbox.project))}
    call = {"v": PROTOCOL, "method": "compact", "model": "claude-sonnet-4-5", "window": 200_000, "rows": rows, **facts}
    lines, quoted = [], []
    for trigger in ("manual", "cold", "auto"):
        question = json.dumps(call | {"trigger": trigger})
        run = sandbox.run("better-compact", "claude", "--hook", stdin=question, env={"BETTER_COMPACT_HOME": HOME})
        answer = json.loads(run.stdout)
        pieces = (f"▸ {piece.label}: {abridged(piece.text)}" for piece in record.read(answer["record"]))
        lines.append(f"{trigger}: {answer.get('text')} {len(answer['rows'])} rows are handed back.")
        quoted.append("\n".join([answer["record"].partition("\n")[0], *pieces]))
    snapshot("\n".join([*lines, "", *dict.fromkeys(quoted)]))


@pytest.mark.parametrize("flag", ["--preset=max", "--aggressive"])
def test_closed_file(flag, tmp_path, snapshot):
    path = saved(recorded(*"ab"), tmp_path)
    report = json.loads(cli("compact", path, "--json", flag).stdout)
    sizes = f"{report['tokens_before']:,} to {report['tokens_after']:,} tokens: {report['stages']}"
    spoken = [line for line in read_session(path).messages if "message" in line]
    snapshot(f"{sizes}\n\n{readable(ClaudeCodeDialect().request(spoken))}")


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

    snapshot(beside("library", outline(play(ChatDialect(), send))))


def test_savings(tmp_path, snapshot):
    path = saved(recorded(*"abcde"), tmp_path)
    totals = json.loads(cli("savings", path, "--json", "--window", 60_000).stdout)["totals"]
    snapshot(
        "\n".join(f"{name}: {total['tokens']} tokens, {total['compactions']} cuts" for name, total in totals.items())
    )


def test_stored_bytes(snapshot):
    """Each stored format is written by a codec of its own, so moving a class changes no byte."""
    agent = Agent(HOME, window=6_000)
    agent.play([Prompt("Run the jobs."), *chores(5)])
    agent.send(force=True)
    files = sorted(path for path in Path(HOME).rglob("*") if path.is_file() and "sqlite" not in path.suffix)
    texts = [f"▸ {path.relative_to(HOME)}\n{stored_text(path)}" for path in files]
    snapshot("\n".join(texts).replace(str(Path.cwd()), "/project"))


def stored_text(path):
    data = path.read_bytes()
    text = (zlib.decompress(data) if path.parent.name == "plans" else data).decode().strip()
    return re.sub(r"(?:job \d+ wrote batch .*\n?)+", "…\n", text) if path.suffix == ".txt" else text
