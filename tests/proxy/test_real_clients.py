"""Clients that know nothing of Better Compact, each on a task of twice the window."""

import json
import re
from dataclasses import replace
from pathlib import Path

import anthropic
import openai
import pytest

from support.model_server import NOTE, LongTask, Usage, prefix_changes
from support.proxy import TOOLS, reachable_from
from support.reading_task import READING, assert_stayed_within_window
from support.sandbox import REPO

PROMPT = "Read every part. Ask before you edit."


def assert_nothing_was_lost(server, sandbox, task, proxy):
    assert_stayed_within_window(server, task)
    last = server.agent_requests[-1]
    assert last.text.count(NOTE) == 1 and "[Hand-over request" not in last.text
    assert any(PROMPT in text for text in last.user_texts)
    assert task.facts[0] not in last.text
    reachable = reachable_from(last.text, sandbox.state)
    assert all(fact in reachable for fact in task.facts)
    assert len(list((sandbox.state / "transcripts").glob("*.txt"))) == 1
    assert "Warning" not in proxy.output


@pytest.mark.host
def test_bare_pi(start, pi, server, sandbox):
    proxy = start(window=30_000)
    pi.configure(url=proxy.url, api="openai-completions")
    server.window = 30_000
    task = pi.long_task(60_000, step_tokens=2_000)

    assert "Done." in pi.prompt(PROMPT).stdout

    assert_nothing_was_lost(server, sandbox, task, proxy)


@pytest.mark.host
def test_claude_code_for_100_steps_with_system_messages_between_them(start, claude_code, server, sandbox):
    proxy = start(window=50_000)
    claude_code.configure(url=proxy.url, model="claude-opus-5-5")
    server.window, server.anthropic.binds_thinking = 50_000, True
    task = claude_code.long_task(150_000, step_tokens=1_100)
    # Claude Code reminds a model that has said nothing for some steps.
    server.script = lambda request: replace(reply, text="") if (reply := task(request)).calls else reply

    result = claude_code.prompt(PROMPT, timeout=500)

    assert "Done." in result.stdout
    assert len(task.calls) >= 100
    assert_nothing_was_lost(server, sandbox, task, proxy)
    reminders = [request.text.count("The user hasn't heard") for request in server.agent_requests]
    assert max(reminders) > 1 and reminders[-1] < max(reminders)
    assert "Primary working directory" in server.agent_requests[-1].text


def documented_line(program, proxy):
    (line,) = re.findall(rf"^(?:\w+=\S+ )?{program}(?: -.*)?$", (REPO / "docs/proxy.md").read_text(), re.MULTILINE)
    return line.replace("http://127.0.0.1:8787", proxy.url)


def long_task_after(host, unseen):
    """The provider counts `unseen` tokens more than it is sent, so a short task gets to where the host summarizes."""
    task = host.long_task(115_000, step_tokens=6_000)
    host.server.window = None
    host.server.script = lambda request: replace(task(request), usage=Usage(unseen + request.tokens))


def assert_we_cut_first(server, proxy):
    assert server.refusals == server.summary_requests == []
    assert 1 <= len(prefix_changes(server.agent_requests)) == proxy.output.count("(trigger)") <= 3
    assert "Warning" not in proxy.output


@pytest.mark.host
def test_documented_line_cuts_before_codex_would(start, codex, server, sandbox):
    proxy, config = start("--preset", "light", window=None), codex.config_dir / "config.toml"
    usual = re.sub(r"(?m)^model_(provider|context_window) = .*", "", config.read_text())
    config.write_text(f'openai_base_url = "{server.url}/v1"\n{usual}')
    long_task_after(codex, 150_000)

    sandbox.run(
        "sh", "-c", f"{documented_line('codex', proxy)} exec Read.", env={"CODEX_API_KEY": "dummy"}, timeout=300
    )

    assert_we_cut_first(server, proxy)


@pytest.mark.host
@pytest.mark.parametrize(("model", "unseen"), [("claude-sonnet-4-6", 80_000), ("claude-opus-5-5", 270_000)])
def test_documented_line_cuts_before_claude_code_would(start, claude_code, server, sandbox, model, unseen):
    proxy = start("--preset", "light", window=None)
    claude_code.configure(model=model)
    del sandbox.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"]
    long_task_after(claude_code, unseen)

    sandbox.run("sh", "-c", f"{documented_line('claude', proxy)} -p Read.", timeout=300)

    assert_we_cut_first(server, proxy)


def anthropic_loop(url, read):
    client, history = anthropic.Anthropic(base_url=url, api_key="dummy"), [{"role": "user", "content": PROMPT}]
    options = {"model": "claude-opus-5-5", "max_tokens": 999, "tools": TOOLS["anthropic"]}
    options["cache_control"] = {"type": "ephemeral"}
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
