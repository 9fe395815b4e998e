import asyncio
import copy
import re
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from better_compact import BetterCompactError, Compactor, InvalidInput
from better_compact.langchain import BetterCompactMiddleware
from better_compact.store.folder import FolderStore
from support.frameworks import LANGCHAIN_MODELS as MODELS
from support.model_server import LongTask, Reply, ToolCall, Usage, in_order, prefix_changes
from support.proxy import reachable_from
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.steps import log

WINDOW = 12_000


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
        ("anthropic", {"streaming": True, "output_version": "v1"}),
        ("chat", {}),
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


def test_picture_from_a_tool_comes_back_as_a_picture(agent_on, server):
    messages = worked(20)["messages"]
    messages[2].content = [{"type": "image", "base64": "QUJD" * 500, "mime_type": "image/png"}]

    def recall(request):
        return Reply(calls=[ToolCall("recall", {"ref": re.search(r"bc:\d+", request.results[-1].text)[0]})])

    server.script = in_order(Reply(calls=[ToolCall("recall", {"query": "", "file": "0.log"})]), recall)

    agent_on().invoke({"messages": messages})

    assert [sum(result.images for result in request.results) for request in server.requests] == [0, 0, 1]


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

    assert ["Archive record" in request.text for request in server.agent_requests] == [False, True]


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
    middleware = BetterCompactMiddleware(window=1_000_000, max_tokens=12_000, keep=["5.log"], on_report=reports.append)
    model = MODELS["chat"](server.url, api_key="dummy")
    agent = create_agent(model, middleware=[copy.deepcopy(middleware)], checkpointer=InMemorySaver())
    middleware.pin("3.log", session="ann")

    agent.invoke({"messages": [*worked(20)["messages"], HumanMessage("Go on.")]}, thread)

    assert [report.compacted for report in reports] == [True]
    assert server.requests[0].tokens < 12_000
    assert [f"job {step} wrote batch 30" in server.requests[0].text for step in (2, 3, 5)] == [False, True, True]
    assert middleware.search("job 2 wrote", session="ann")
    middleware.erase("ann")
    assert middleware.search("job 2 wrote") == []


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"window": "large"}, {"preset": "tight"}, {"cache_ttl": -1}, {"keep": "a"}]
)
def test_bad_option_is_refused_at_once(options):
    with pytest.raises(InvalidInput):
        BetterCompactMiddleware(**options)


@pytest.mark.parametrize("decision", ["reject", "respond"])
def test_what_a_person_says_in_place_of_a_result_stays_whole(server, decision):
    def drop_table(table: str) -> str:
        """Drop a table."""

    server.script = in_order(Reply(calls=[ToolCall("drop_table", {"table": "old"})]), Reply("Kept."), Reply("Done."))
    middleware = [HumanInTheLoopMiddleware({"drop_table": True}), BetterCompactMiddleware(window=6_000)]
    model = MODELS["chat"](server.url, api_key="dummy", max_retries=0)
    agent = create_agent(model, [drop_table], middleware=middleware, checkpointer=InMemorySaver())
    # It is longer than what is kept of words that only read like the person's.
    thread, words = {"configurable": {"thread_id": "t"}}, f"Not that one. {log(999, 90)}"
    agent.invoke({"messages": [HumanMessage("Tidy up.")]}, thread)
    agent.invoke(Command(resume={"decisions": [{"type": decision, "message": words}]}), thread)

    agent.invoke(worked(60), thread)

    sent = server.requests[-1]
    assert "Archive record of" in sent.text and log(0, 60) not in sent.text
    assert sent.results[0].text.endswith(words)


def asked_for(agent, server, history, query, config=None):
    server.script = in_order(Reply(calls=[ToolCall("recall", {"query": query})]))
    return agent.invoke({"messages": [*history, HumanMessage("And then?")]}, config)["messages"][-2].text


def test_conversations_with_no_thread_stay_apart_though_their_first_message_and_call_ids_repeat(agent_on, server):
    agent, histories = agent_on(), [worked(20, seed)["messages"] for seed in (100, 200)]
    for history in histories:
        history[0].id = "1"
        history[:] = agent.invoke({"messages": history})["messages"]

    answer = asked_for(agent, server, histories[0], "job wrote batch 101 201")

    assert "job 101 wrote" in answer and "job 2" not in answer
    assert len(list(FolderStore().sessions.all())) == 2
    assert not Compactor().search("job wrote", session="langchain")


def test_recall_works_after_a_fork_has_gone_on_with_the_session(server):
    class Forking(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            server.script = in_order(Reply("Done."))
            more = worked(20, 200)["messages"][1:]
            create_agent(model, middleware=[middleware]).invoke({"messages": request.state["messages"][:-1] + more})
            return handler(request)

    middleware, model = BetterCompactMiddleware(window=WINDOW), MODELS["chat"](server.url, api_key="dummy")
    agent = create_agent(model, middleware=[middleware, Forking()])

    answer = asked_for(agent, server, worked(20, 100)["messages"], "job wrote batch 101 201")

    assert "job 101 wrote" in answer and "job 2" not in answer
    assert middleware.search("job 201 wrote")[0].exact


@pytest.mark.parametrize("name", ["default", "langchain", "ann~0123456789ab", 0])
def test_a_thread_is_searched_and_erased_by_exactly_its_name(agent_on, name):
    agent_on().invoke(worked(20), {"configurable": {"thread_id": name}})
    assert Compactor().search("job 2 wrote", session=name) and not Compactor().search("job 2 wrote", session="ann")
    Compactor().erase(name)
    assert not Compactor().search("job 2 wrote")


class RateLimited(Exception):
    status_code = 429


@pytest.mark.parametrize(
    "error",
    [
        RateLimited("Tokens per minute limit exceeded - too many tokens processed."),
        ValueError("Failed to parse the structured output: 'The context window is 200k.'"),
    ],
)
def test_error_that_only_reads_like_an_overflow_brings_no_cut(server, error):
    class Failing(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            raise error

    reports, model = [], MODELS["anthropic"](server.url, api_key="dummy")
    middleware = BetterCompactMiddleware(window=100_000, preset="light", on_report=reports.append)

    with pytest.raises(type(error)):
        create_agent(model, [], middleware=[middleware, Failing()]).invoke(worked(14))

    assert [report.compacted for report in reports] == [False]
