import asyncio
import copy
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from better_compact import BetterCompactError, Compactor, InvalidInput
from better_compact.langchain import BetterCompactMiddleware
from support.model_server import LongTask, Reply, ToolCall, Usage, in_order, prefix_changes
from support.proxy import reachable_from
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.steps import log

WINDOW = 12_000
MODELS = {
    "anthropic": lambda url, **more: ChatAnthropic(model="claude-opus-5-5", base_url=url, max_tokens=999, **more),
    "chat": lambda url, **more: ChatOpenAI(model="scripted", base_url=f"{url}/v1", use_responses_api=False, **more),
    "responses": lambda url, **more: ChatOpenAI(model="scripted", base_url=f"{url}/v1", use_responses_api=True, **more),
}


@pytest.fixture
def agent_on(server, tmp_path):
    def read_file(path: str) -> str:
        """Read a file."""
        return (tmp_path / path).read_text()

    def write_file(path: str, content: str) -> str:
        """Write a file."""
        return f"Wrote {Path(path).name}."

    def agent_on(api="anthropic", *, model_options=None, checkpointer=None, window=WINDOW, **options):
        model = MODELS[api](server.url, api_key="dummy", max_retries=0, **(model_options or {}))
        middleware = [BetterCompactMiddleware(window=window, preset="light", **options)]
        return create_agent(model, [read_file, write_file], middleware=middleware, checkpointer=checkpointer)

    server.anthropic.binds_thinking = True
    return agent_on


def worked(steps, seed=0):
    messages = [HumanMessage("Run every job.")]
    for step in range(steps):
        call = {"name": "read_file", "args": {"path": f"{seed + step}.log"}, "id": f"call_{step}"}
        messages += [AIMessage("", tool_calls=[call]), ToolMessage(log(seed + step, 60), tool_call_id=call["id"])]
    return {"messages": messages}


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("anthropic", {"streaming": True}),
        ("anthropic", {"output_version": "v1"}),
        ("chat", {}),
        ("responses", {}),
        ("responses", {"output_version": "v1"}),
    ],
)
def test_agent_runs_twice_its_window_and_recalls(agent_on, server, tmp_path, caplog, api, options):
    server.window, task = WINDOW, LongTask(READING, tmp_path, 2 * WINDOW, step_tokens=900)
    server.script = then_recall(task)

    state = agent_on(api, model_options=options).invoke({"messages": "Read every part."})

    assert state["messages"][-1].text == task.facts[0]
    assert_stayed_within_window(server, task)
    kept = "\n".join(message.text for message in state["messages"])
    assert all(fact in kept for fact in task.facts)
    assert "Archive record" not in kept
    assert caplog.records == []


def test_async_agent_does_the_same(agent_on, server, tmp_path):
    server.window, task = WINDOW, LongTask(READING, tmp_path, 2 * WINDOW, step_tokens=900)
    server.script = then_recall(task)

    state = asyncio.run(agent_on().ainvoke({"messages": "Read every part."}))

    assert state["messages"][-1].text == task.facts[0]
    assert_stayed_within_window(server, task)


@pytest.mark.parametrize("api", MODELS)
def test_bulky_argument_leaves_every_copy_of_its_call(agent_on, server, throwaway_home, api):
    writes = [ToolCall("write_file", {"path": f"{n}.log", "content": log(n, 100)}) for n in range(12)]
    server.script = in_order(*(Reply(calls=[call], thinking="Next.") for call in writes))

    agent_on(api).invoke({"messages": "Write them all."})

    last = server.requests[-1]
    assert server.refusals == []
    assert max(request.tokens for request in server.requests) < WINDOW
    assert b"job 0 wrote batch 50" not in last.raw
    assert log(0, 100) in reachable_from(last.text, throwaway_home / ".better-compact")


def test_picture_counts_as_a_picture(agent_on, server):
    picture = {"type": "image", "base64": "QUJD" * 50_000, "mime_type": "image/png"}

    agent_on().invoke({"messages": [HumanMessage(["What is this?", picture]), *worked(2)["messages"][1:]]})

    assert "Archive record" not in server.requests[0].text
    assert len(server.requests[0].of_kind("image")) == 1


def test_threads_stay_apart_and_their_plans_outlive_the_middleware(agent_on, server):
    saver, threads = InMemorySaver(), [{"configurable": {"thread_id": name}} for name in ("ann", "bob")]
    for seed, thread in zip((100, 200), threads, strict=True):
        agent_on(checkpointer=saver).invoke(worked(20, seed), thread)
    server.script = in_order(Reply(calls=[ToolCall("recall", {"query": '"job 201 wrote"'})]))

    agent_on(checkpointer=saver).invoke({"messages": "And then?"}, threads[0])

    assert prefix_changes([server.requests[0], *server.requests[2:]]) == []
    assert "job 201" not in server.requests[-1].results[-1].text.replace('"job 201', "")
    assert Compactor().search("job 201 wrote", session="bob")


def test_reported_usage_moves_the_trigger(agent_on, server):
    call = ToolCall("write_file", {"path": "a", "content": "b"})
    server.script = in_order(Reply(calls=[call], usage=Usage(11_000, cache_read=10_000)))

    agent_on().invoke(worked(9))

    assert ["Archive record" in request.text for request in server.requests] == [False, True]


def test_overflow_is_retried_once_with_a_deeper_cut(agent_on, server):
    server.window = 7_000

    assert agent_on(window=100_000).invoke(worked(14))["messages"][-1].text == "Done."
    with pytest.raises(ContextOverflowError):
        agent_on(window=100_000).invoke({"messages": log(0, 700)})

    assert [bool(request.refusal) for request in server.requests][:2] == [True, False]
    assert len(server.requests) <= 4


@pytest.mark.parametrize(
    ("options", "logged"),
    [
        ({"home": "/dev/null/store"}, ["Cannot use the store", "over the window", "over the window"]),
        ({"window": None}, ["not known"]),
        ({"window": 50}, ["too large", "too large"]),
    ],
)
def test_failure_is_logged_once_and_each_request_that_is_too_large(agent_on, server, caplog, options, logged):
    agent = agent_on("chat", **options)

    for _ in range(2):
        agent.invoke(worked(20))

    assert log(0, 60) in server.requests[-1].text
    assert all(words in record.message for words, record in zip(logged, caplog.records, strict=True))
    with pytest.raises(BetterCompactError):
        agent_on("chat", strict=True, **options).invoke(worked(20))
    assert len(server.requests) == 2


def test_cap_reports_pins_and_erasure_go_by_the_threads_name(server):
    reports, thread = [], {"configurable": {"thread_id": "ann"}}
    middleware = BetterCompactMiddleware(window=1_000_000, max_tokens=12_000, on_report=reports.append)
    model = MODELS["chat"](server.url, api_key="dummy")
    agent = create_agent(model, middleware=[copy.deepcopy(middleware)], checkpointer=InMemorySaver())
    middleware.pin("3.log", session="ann")

    agent.invoke({"messages": [*worked(20)["messages"], HumanMessage("Go on.")]}, thread)

    assert [report.compacted for report in reports] == [True]
    assert server.requests[0].tokens < 12_000
    assert [f"job {step} wrote batch 30" in server.requests[0].text for step in (2, 3)] == [False, True]
    assert middleware.search("job 2 wrote", session="ann")
    middleware.erase("ann")
    assert middleware.search("job 2 wrote") == []


@pytest.mark.parametrize("options", [{"window": 0}, {"window": "large"}, {"preset": "tight"}, {"cache_ttl": -1}])
def test_bad_option_is_refused_at_once(options):
    with pytest.raises(InvalidInput):
        BetterCompactMiddleware(**options)
