import asyncio
import copy
import json
import re

import agents
import pytest
from agents import Agent, ModelRetrySettings, ModelSettings, RunConfig, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI, BadRequestError, InternalServerError

from better_compact import InvalidInput
from better_compact.openai_agents import BetterCompactRunner
from support.frameworks import AGENTS_MODELS as MODELS
from support.model_server import Fault, LongTask, Reply, ToolCall, Usage, in_order, prefix_changes
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.steps import log

WINDOW = 12_000
PICTURE = "data:image/png;base64," + "QUJD" * 50_000


@pytest.fixture
def agent_on(server, tmp_path):
    @function_tool
    def read_file(path: str):
        """Read a file."""
        return agents.ToolOutputImage(image_url=PICTURE) if path.endswith(".png") else (tmp_path / path).read_text()

    def agent_on(api="responses", name="reader", **options):
        client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="dummy", max_retries=0)
        return Agent(name, model=MODELS[api]("scripted", client), **{"tools": [read_file], **options})

    return agent_on


def run(agent, input, *, streamed=False, window=WINDOW, **options):
    async def to_the_end():
        runner = BetterCompactRunner(window=window, preset="light")
        if not streamed:
            return await runner.run(agent, input, max_turns=99, **options)
        result = runner.run_streamed(agent, input, max_turns=99, **options)
        assert [event async for event in result.stream_events()]
        return result

    return asyncio.run(to_the_end())


def worked(steps, seed=0):
    items = [{"role": "user", "content": "Run every job."}]
    for step in range(seed, seed + steps):
        call = {"type": "function_call", "call_id": f"call_{step}", "name": "read_file"}
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": log(step, 60)}
        items += [{**call, "arguments": json.dumps({"path": f"{step}.log"})}, output]
    return items


def search(query):
    return Reply(calls=[ToolCall("recall", {"query": query})])


@pytest.mark.parametrize(("api", "streamed"), [("responses", False), ("chat", True)])
def test_agent_runs_twice_its_window_and_recalls(agent_on, server, tmp_path, caplog, api, streamed):
    server.window, task = WINDOW, LongTask(READING, tmp_path, 2 * WINDOW, step_tokens=900)
    server.script, session, agent = then_recall(task), SQLiteSession("ann"), agent_on(api)

    result = run(agent, "Read every part.", streamed=streamed, session=session)

    assert result.final_output == task.facts[0]
    assert result.last_agent is agent
    assert_stayed_within_window(server, task)
    for kept in map(json.dumps, (result.to_input_list(), asyncio.run(session.get_items()))):
        assert all(fact in kept for fact in task.facts)
        assert "Archive record" not in kept
    assert "better-compact recall" not in server.requests[-1].text
    assert caplog.records == []


def test_parallel_calls_and_pictures_are_cut_and_a_picture_comes_back(agent_on, server, tmp_path):
    for n in range(8):
        (tmp_path / f"{n}.log").write_text(log(n, 60))
    steps = [[ToolCall("read_file", {"path": f"{n}.{kind}"}) for kind in ("png", "log")] for n in range(8)]

    def recall(request):
        return Reply(calls=[ToolCall("recall", {"ref": re.search(r"bc:\d+", request.results[-1].text)[0]})])

    server.window = WINDOW
    server.script = in_order(*(Reply(calls=calls, thinking="Both.") for calls in steps), search("0.png"), recall)

    run(agent_on(), "Look at them all.")

    assert server.refusals == []
    assert "Archive record" not in server.requests[2].text
    assert sum(result.images for result in server.requests[8].results) < 8
    assert server.requests[-1].results[-1].images == 1


def test_turns_without_a_session_keep_their_plan_and_equal_prompts_stay_apart(agent_on, server):
    first = run(agent_on(), worked(20, 100))
    run(agent_on(), worked(20, 200))
    server.script = in_order(search('"job 201 wrote"'), search('"job 101 wrote"'))

    run(agent_on(), [*first.to_input_list(), {"role": "user", "content": "And then?"}])

    assert prefix_changes([server.requests[0], *server.requests[2:4]]) == []
    assert "job 201 wrote batch" not in server.requests[3].results[-1].text
    assert "job 101 wrote batch" in server.requests[4].results[-1].text


@pytest.mark.parametrize("streamed", [False, True])
def test_reported_usage_moves_the_trigger(agent_on, server, streamed):
    server.script = in_order(Reply(calls=search("job").calls, usage=Usage(11_000, cache_read=10_000)))

    run(agent_on(), worked(9), streamed=streamed)

    assert ["Archive record" in request.text for request in server.agent_requests] == [False, True]


@pytest.mark.parametrize(("api", "streamed"), [("responses", False), ("chat", True)])
def test_overflow_is_retried_once_with_a_deeper_cut(agent_on, server, api, streamed):
    server.window = 7_000

    assert run(agent_on(api), worked(14), window=100_000, streamed=streamed).final_output == "Done."
    with pytest.raises(BadRequestError):
        run(agent_on(api), log(0, 700), window=100_000, streamed=streamed)

    assert [bool(request.refusal) for request in server.requests][:2] == [True, False]
    assert len(server.requests) <= 4


def test_nested_handoff_history_is_archived_and_its_prompt_stays(agent_on, server, caplog):
    second = agent_on(name="second")
    server.script = in_order(Reply(calls=[ToolCall("transfer_to_second", {})]), search("3.log"))
    server.window = WINDOW

    result = run(agent_on(handoffs=[second]), worked(40), run_config=RunConfig(nest_handoff_history=True))

    _, nested, last = server.requests
    assert result.last_agent is second
    assert server.refusals == caplog.records == []
    assert "<CONVERSATION HISTORY>\n1. user: Run every job." in nested.text
    assert "recall" in nested.tool_names
    assert nested.calls == []
    assert not any("Archive record" in block.text for block in nested.blocks if block.role == "assistant")
    assert prefix_changes([nested, last]) == []
    assert "3.log" in last.results[-1].text.partition("bc:")[2]


def test_agent_that_runs_as_a_tool_has_its_own_plan_and_recall(agent_on, server, tmp_path):
    server.window, task = WINDOW, LongTask(READING, tmp_path, 2 * WINDOW, step_tokens=900)
    inner, outer = then_recall(task), in_order(Reply(calls=[ToolCall("ask", {"input": "Read every part."})]))
    server.script = lambda request: (outer if "ask" in request.tool_names else inner)(request)

    run(agent_on(tools=[agent_on(name="inner").as_tool("ask", "Ask.", max_turns=99)]), "Have it read.")

    assert server.refusals == []
    assert all("recall" in request.tool_names for request in server.requests)
    assert server.requests[-1].results[-1].text == task.facts[0]


def test_callers_filter_hooks_and_retries_still_work(agent_on, server):
    class Hooks(agents.RunHooks):
        ends = 0

        async def on_llm_end(self, context, agent, response):
            self.ends += 1

        async def on_agent_end(self, context, agent, output):
            self.ends += 1

    retry = ModelRetrySettings(max_retries=1, policy=lambda context: agents.RetryDecision(retry=True, delay=0))
    agent, hooks = agent_on(model_settings=ModelSettings(retry=retry)), Hooks()
    config = {"call_model_input_filter": lambda data: agents.run.ModelInputData(data.model_data.input, "Be brief.")}
    server.script = in_order(Fault(), Reply("Second try."), Fault(), Fault())

    assert run(agent, "Hello.", hooks=hooks, run_config=config).final_output == "Second try."
    with pytest.raises(InternalServerError):
        run(agent, "Hello.")

    assert (hooks.ends, len(server.requests)) == (2, 4)
    assert "Be brief." in server.requests[0].text


def test_plain_runner_is_not_offered_the_tool(agent_on, server):
    agent = agent_on()
    run(agent, "Hello.")

    asyncio.run(Runner.run(agent, "Hello."))

    assert [request.tool_names for request in server.requests] == [["read_file", "recall"], ["read_file"]]


def test_what_cannot_work_is_refused_at_once(agent_on, server):
    with pytest.raises(InvalidInput, match="provider holds the history"):
        run(agent_on(), "Hello.", previous_response_id="resp_1")
    with pytest.raises(InvalidInput, match="Rename it"):
        run(agent_on(tools=[function_tool(lambda: "", name_override="recall")]), "Hello.")

    assert server.requests == []


def test_runner_survives_a_deep_copy():
    runner = BetterCompactRunner(window=WINDOW)

    assert copy.deepcopy({"runner": runner})["runner"] is runner


def test_the_reason_for_refusing_a_call_stays_whole_in_later_runs(agent_on, server):
    @function_tool(needs_approval=True)
    def drop_table(table: str):
        """Drop a table."""

    server.script = in_order(Reply(calls=[ToolCall("drop_table", {"table": "old"})]), Reply("Kept."), Reply("Done."))
    agent, reason = agent_on(tools=[drop_table]), f"Not that one. {log(999, 12)}"
    paused = run(agent, "Tidy up.")
    state = asyncio.run(agents.RunState.from_string(agent, paused.to_state().to_string()))
    state.reject(state.get_interruptions()[0], rejection_message=reason)
    history = run(agent, state).to_input_list()

    run(agent, history + worked(60), window=6_000)

    sent = server.requests[-1]
    assert "Archive record of" in sent.text and log(0, 60) not in sent.text
    assert reason in [block.text for block in sent.results]
    assert "better_compact_refused" not in json.dumps(sent.body)


def test_conversations_with_no_name_stay_apart_though_the_servers_ids_repeat(agent_on, server):
    def with_ids_from_zero(items):
        return [
            item | {"call_id": f"call_{(at + 1) // 2}"} if "call_id" in item else item for at, item in enumerate(items)
        ]

    run(agent_on(), with_ids_from_zero(worked(20, 200)))
    server.script = in_order(search("job wrote batch 101 201"))

    run(agent_on(), with_ids_from_zero(worked(20, 100)))

    assert "job 101 wrote" in (answer := server.requests[-1].results[-1].text) and "job 2" not in answer
