"""Each rule is tripped by a request that differs from an accepted one only in that fault."""

import pytest

from support.model_server import ModelServer, Reply, ToolCall
from support.model_server.client import post

MARKER = {"type": "ephemeral"}


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words="Hello", **fields):
    return {"type": "text", "text": words, **fields}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "shell", "input": {}}


def result(call_id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": "ok", **fields}


def thought(**fields):
    return {"type": "thinking", "thinking": "Hm", "signature": "from-elsewhere", **fields}


def chat_calls(*call_ids):
    calls = [{"id": id, "type": "function", "function": {"name": "shell", "arguments": "{}"}} for id in call_ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def chat_result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "ok"}


def call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "shell", "arguments": "{}"}


def output(call_id, kind="function_call_output"):
    return {"type": kind, "call_id": call_id, "output": "ok"}


ASK = {"role": "user", "content": "Hello"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "from-elsewhere"}
MARKED = text(cache_control=MARKER)
SYSTEM = {"role": "system", "content": "Be brief."}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
CITING = text(citations=[{"encrypted_index": "x"}])

CASES = {
    "anthropic": [
        (None, [ASK, assistant(thought(), use("a"), use("b")), user(result("b")), user(result("a"), *[MARKED] * 4)]),
        ("unanswered_call", [ASK, assistant(use("a"), use("b")), user(result("a"))]),
        ("unanswered_call", [ASK, assistant(use("a"))]),
        ("orphan_result", [ASK, assistant(text()), user(result("a"))]),
        ("duplicate_result", [ASK, assistant(use("a")), user(result("a"), result("a"))]),
        ("duplicate_call_id", [ASK, *[assistant(use("a")), user(result("a"))] * 2]),
        ("result_after_text", [ASK, assistant(use("a")), user(text(), result("a"))]),
        ("blank_text", [user(text(""))]),
        ("blank_text", [user(text(" \n"))]),
        ("blank_text", [ASK, assistant(use("a")), user(result("a", content=[text("")]))]),
        ("empty_content", [ASK, assistant(), ASK]),
        ("empty_content", []),
        ("too_many_markers", [user(*[MARKED] * 5)]),
        ("marker_on_thinking", [ASK, assistant(thought(cache_control=MARKER), text()), ASK]),
        ("marker_order", [user(MARKED, text(cache_control=MARKER | {"ttl": "1h"}))]),
        ("unsigned_thinking", [ASK, assistant(thought(signature=""), text()), ASK]),
        (None, [ASK, SYSTEM, assistant(SEARCH, use("a")), user(result("a")), assistant(FOUND, CITING), ASK, SYSTEM]),
        ("system_placement", [ASK, SYSTEM, ASK]),
        ("split_server_tool", [ASK, assistant(FOUND), ASK]),
        ("split_server_tool", [ASK, assistant(SEARCH), ASK]),
        ("dangling_citation", [ASK, assistant(CITING), ASK]),
        ("malformed", [{"role": "user"}]),
    ],
    "openai-chat": [
        (None, [ASK, chat_calls("a", "b"), chat_result("b"), chat_result("a"), ASK]),
        ("unanswered_call", [ASK, chat_calls("a", "b"), chat_result("a")]),
        ("unanswered_call", [ASK, chat_calls("a"), ASK, chat_result("a")]),
        ("orphan_result", [ASK, chat_result("a")]),
        ("duplicate_call_id", [ASK, *[chat_calls("a"), chat_result("a")] * 2]),
        ("empty_content", [ASK, {"role": "assistant", "content": None}, ASK]),
        ("empty_content", [ASK, chat_calls() | {"content": "Hello"}, ASK]),
    ],
    "openai-responses": [
        (None, [ASK, REASONING, call("a"), call("b"), output("a"), output("b")]),
        ("unanswered_call", [ASK, call("a")]),
        ("orphan_result", [ASK, output("a")]),
        ("duplicate_call_id", [ASK, *[call("a"), output("a")] * 2]),
        (None, [ASK, call("a") | {"async": True}, ASK]),
        ("unknown_reference", [ASK, {"type": "item_reference", "id": "rs_1"}]),
        ("reasoning_without_follower", [ASK, REASONING, ASK]),
        ("empty_content", []),
    ],
}


def broken_rule(server, protocol, history, **fields):
    response = post(server.url, protocol, history, **fields)
    refusal = server.requests[-1].refusal
    assert response.status == (400 if refusal else 200)
    if refusal:
        assert response.json["error"]["type"] == "invalid_request_error"
    return refusal and refusal.rule


@pytest.mark.parametrize(
    ("protocol", "rule", "history"), [(protocol, *case) for protocol, cases in CASES.items() for case in cases]
)
def test_rule(server, protocol, rule, history):
    assert broken_rule(server, protocol, history) == rule


@pytest.mark.parametrize(
    ("model", "rule", "history"),
    [
        ("devstral-small", "user_after_tool", [ASK, chat_calls("a"), chat_result("a"), ASK]),
        ("devstral-small", "user_after_user", [ASK, ASK]),
        ("deepseek-v4-pro", "missing_reasoning", [ASK, assistant(text()), ASK]),
        ("claude-opus-5.5", "foreign_thinking", [ASK, assistant(text()) | {"thinking_blocks": [thought()]}, ASK]),
        ("gpt-5.2", "too_long", [user(text("word " * 272_000))]),
    ],
)
def test_rule_of_one_family(server, model, rule, history):
    tools = [{"type": "function", "function": {"name": "shell"}}]

    assert broken_rule(server, "openai-chat", history, model=model, tools=tools) == rule
    assert broken_rule(server, "openai-chat", history, tools=tools) is None


def test_the_automatic_cache_marker_counts(server):
    assert broken_rule(server, "anthropic", [user(*[MARKED] * 4)], cache_control=MARKER) == "too_many_markers"


@pytest.mark.parametrize(
    ("protocol", "words"),
    [
        ("anthropic", "prompt is too long"),
        ("openai-chat", "context_length_exceeded"),
        ("openai-responses", "context_length_exceeded"),
    ],
)
def test_one_token_over_the_window_is_too_long(server, protocol, words):
    post(server.url, protocol, [ASK])
    server.window = server.requests[0].tokens
    assert broken_rule(server, protocol, [ASK]) is None
    server.window -= 1
    assert words in post(server.url, protocol, [ASK]).text


def three_thoughts(server):
    server.script = lambda request: Reply("Yes", thinking=f"Thought {len(server.requests)}")
    history = [ASK]
    for _ in range(3):
        history += [assistant(*post(server.url, "anthropic", history).json["content"]), ASK]
    return history


def without_thinking(history, *indexes):
    return [assistant(*turn["content"][1:]) if index in indexes else turn for index, turn in enumerate(history)]


def test_modified_thinking_is_refused_even_without_binding(server):
    history = three_thoughts(server)
    assert broken_rule(server, "anthropic", [user(text("Edited")), *history[1:]]) is None
    history[1]["content"][0]["thinking"] = "Edited"
    assert broken_rule(server, "anthropic", history) == "modified_thinking"


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        (None, lambda history: [user(MARKED), *history[1:]]),
        (None, lambda history: without_thinking(history, 1)),
        (None, lambda history: without_thinking(history, 5)),
        (None, lambda history: [user(text("Edited")), *without_thinking(history, 1, 3, 5)[1:]]),
        ("thinking_prefix", lambda history: [user(text("Edited")), *history[1:]]),
        ("thinking_run", lambda history: without_thinking(history, 3)),
        ("foreign_thinking", lambda history: [*history, assistant(thought(), text()), ASK]),
    ],
)
def test_bound_thinking(rule, edit):
    with ModelServer(binds_thinking=True) as server:
        assert broken_rule(server, "anthropic", edit(three_thoughts(server))) == rule


def test_a_reasoning_group_is_kept_or_dropped_whole(server):
    server.script = lambda _: Reply(calls=[ToolCall("exec", "run()")], thinking="Hm")
    reasoning, custom_call = post(server.url, "openai-responses", [ASK]).json["output"]
    answer = output(custom_call["call_id"], "custom_tool_call_output")

    def rule(*items):
        return broken_rule(server, "openai-responses", [ASK, *items])

    assert rule(reasoning, custom_call, answer) is None
    assert rule(custom_call, answer) == "call_without_reasoning"
    assert rule(reasoning, call("other"), output("other")) == "reasoning_without_follower"
    cut = reasoning | {"encrypted_content": reasoning["encrypted_content"][:-1]}
    assert rule(cut, custom_call, answer) == "modified_thinking"


def test_gemini_wants_a_signature_on_each_step_of_the_current_turn():
    reply = Reply(calls=[ToolCall("shell", {}, "a"), ToolCall("shell", {}, "b")])
    with ModelServer(lambda _: reply, gemini_signatures=True) as server:
        signed = post(server.url, "openai-chat", [ASK]).json["choices"][0]["message"]
        first, second = (signed | {"tool_calls": [call]} for call in signed["tool_calls"])
        a, b = chat_result("a"), chat_result("b")

        assert broken_rule(server, "openai-chat", [ASK, signed, a, b]) is None
        assert broken_rule(server, "openai-chat", [ASK, chat_calls("a", "b"), a, b, ASK]) is None
        assert broken_rule(server, "openai-chat", [ASK, chat_calls("a", "b"), a, b]) == "thought_signature"
        assert broken_rule(server, "openai-chat", [ASK, first, a, second, b]) == "thought_signature"
