"""Clients that know nothing of Better Compact, each on a task of twice the window."""

import json
from pathlib import Path

import anthropic
import openai
import pytest

from better_compact import Compactor
from support.model_server import LongTask
from support.proxy import TOOLS, reachable_from
from support.reading_task import READING, assert_stayed_within_window

PROMPT = "Read every part. Ask before you edit."


def assert_nothing_was_lost(server, sandbox, task, proxy):
    assert_stayed_within_window(server, task)
    last = server.agent_requests[-1]
    assert any(PROMPT in text for text in last.user_texts)
    assert task.facts[0] not in last.text
    reachable = reachable_from(last.text, sandbox.state)
    assert all(fact in reachable for fact in task.facts)
    assert len(list((sandbox.state / "transcripts").glob("*.txt"))) == 1
    assert "Warning" not in proxy.output


@pytest.mark.host
@pytest.mark.parametrize("provider", ["custom", "built-in"])
def test_codex(start, codex, server, sandbox, provider):
    proxy = start(window=50_000)
    codex.configure(window=50_000, url=proxy.url)
    built_in = ["-c", "model_provider=openai", "-c", f"openai_base_url={proxy.url}/v1"]
    task = codex.long_task(100_000, step_tokens=2_500)

    result = codex.prompt(PROMPT, *(built_in if provider == "built-in" else []), env={"CODEX_API_KEY": "dummy"})

    assert "Done." in result.stdout
    assert_nothing_was_lost(server, sandbox, task, proxy)
    assert Compactor(home=sandbox.state).search(task.facts[0], session=server.requests[-1].headers["thread-id"])


@pytest.mark.host
@pytest.mark.parametrize("api", ["anthropic-messages", "openai-completions", "openai-responses"])
def test_bare_pi(start, pi, server, sandbox, api):
    proxy = start(window=30_000)
    pi.configure(url=proxy.url, api=api)
    server.window = 30_000
    task = pi.long_task(60_000, step_tokens=2_000)

    assert "Done." in pi.prompt(PROMPT).stdout

    assert_nothing_was_lost(server, sandbox, task, proxy)


@pytest.mark.host
def test_claude_code(start, claude_code, server, sandbox):
    proxy = start(window=60_000)
    claude_code.configure(url=proxy.url)
    server.window = 60_000
    task = claude_code.long_task(120_000)

    assert "Done." in claude_code.prompt(PROMPT).stdout

    assert_nothing_was_lost(server, sandbox, task, proxy)


def anthropic_loop(url, read):
    client, history = anthropic.Anthropic(base_url=url, api_key="dummy"), [{"role": "user", "content": PROMPT}]
    options = {"model": "claude-opus-5-5", "max_tokens": 999, "tools": TOOLS["anthropic"]}
    while True:
        with client.messages.stream(messages=history, **options) as stream:
            content = stream.get_final_message().content
        if (call := content[-1]).type != "tool_use":
            return
        result = {"type": "tool_result", "tool_use_id": call.id, "content": read(call.input)}
        history += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]


def chat_loop(url, read):
    client, history = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"), [{"role": "user", "content": PROMPT}]
    while True:
        reply = client.chat.completions.create(model="gpt-5.5", messages=history, tools=TOOLS["openai-chat"])
        if not (calls := reply.choices[0].message.tool_calls):
            return
        output = read(json.loads(calls[0].function.arguments))
        history += [reply.choices[0].message, {"role": "tool", "tool_call_id": calls[0].id, "content": output}]


def responses_loop(url, read):
    client, history = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy"), [{"role": "user", "content": PROMPT}]
    while True:
        *_, done = client.responses.create(model="gpt-5.5", input=history, tools=TOOLS["openai-responses"], stream=True)
        if (call := done.response.output[-1]).type != "function_call":
            return
        output = read(json.loads(call.arguments))
        history += [*done.response.output, {"type": "function_call_output", "call_id": call.call_id, "output": output}]


@pytest.mark.parametrize("loop", [anthropic_loop, chat_loop, responses_loop])
def test_official_sdk(start, server, sandbox, loop):
    proxy, server.window, server.anthropic.binds_thinking = start(), 10_000, True
    server.script = task = LongTask(READING, sandbox.project, 20_000, step_tokens=700)

    loop(proxy.url, lambda arguments: Path(sandbox.project, arguments["path"]).read_text())

    assert_nothing_was_lost(server, sandbox, task, proxy)
