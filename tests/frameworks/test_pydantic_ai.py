import asyncio
import re

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    Tool,
    ToolDenied,
    UsageLimits,
)
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from better_compact.pydantic_ai import BetterCompactCapability
from support.frameworks import pydantic_model
from support.model_server import LongTask, Reply, ToolCall, Usage, in_order, prefix_changes
from support.reading_task import READING, assert_stayed_within_window, then_recall
from support.steps import log

WINDOW = 12_000
PICTURE = BinaryContent(b"\x89PNG\r\n\x1a\n" + b"ABC" * 50_000, media_type="image/png")
APIS = ("anthropic", "chat", "responses")


@pytest.fixture
def run(server, tmp_path):
    def read_file(path: str):
        """Read a file."""
        if not path.endswith(".png") and not (tmp_path / path).exists():
            raise ModelRetry(f"There is no {path}.")
        return PICTURE if path.endswith(".png") else (tmp_path / path).read_text()

    async def drain(ctx, events):
        async for _ in events:
            pass

    def run(prompt, api="anthropic", *, streamed=False, window=WINDOW, **options):
        capability = BetterCompactCapability(window=window, preset="light")
        agent = Agent(
            pydantic_model(api, server.url), instructions="Be brief.", tools=[read_file], capabilities=[capability]
        )
        options |= {"usage_limits": UsageLimits(request_limit=99), "event_stream_handler": drain if streamed else None}
        return asyncio.run(agent.run(prompt, **options))

    server.anthropic.binds_thinking = True
    return run


def worked(steps, seed=0):
    messages = [ModelRequest([UserPromptPart("Run every job.")])]
    for step in range(seed, seed + steps):
        messages.append(ModelResponse([ToolCallPart("read_file", {"path": f"{step}.log"}, f"call_{step}")]))
        messages.append(ModelRequest([ToolReturnPart("read_file", log(step, 60), f"call_{step}")]))
    return messages


def search(query):
    return Reply(calls=[ToolCall("recall", {"query": query})])


@pytest.mark.parametrize(("api", "streamed"), [("anthropic", True), ("chat", False), ("responses", True)])
def test_agent_runs_twice_its_window_and_recalls(run, server, tmp_path, caplog, api, streamed):
    server.window, task = WINDOW, LongTask(READING, tmp_path, 2 * WINDOW, step_tokens=900)
    server.script = then_recall(task)

    result = run("Read every part.", api, streamed=streamed)

    assert result.output == task.facts[0]
    assert_stayed_within_window(server, task)
    assert bool(server.requests[-1].body.get("stream")) is streamed
    assert server.requests[2].of_kind("thinking") or api == "chat"
    kept = result.all_messages_json().decode()
    assert all(fact in kept for fact in task.facts)
    assert "Archive record" not in kept
    assert all("Be brief." in request.text for request in server.requests)
    assert "better-compact recall" not in server.requests[-1].text
    assert caplog.records == []


@pytest.mark.parametrize("api", APIS)
def test_parallel_calls_retries_and_pictures_are_cut_and_a_picture_comes_back(run, server, tmp_path, api):
    for n in range(1, 8):
        (tmp_path / f"{n}.log").write_text(log(n, 60))
    steps = [[ToolCall("read_file", {"path": f"{n}.{kind}"}) for kind in ("png", "log")] for n in range(8)]

    def recall(request):
        return Reply(calls=[ToolCall("recall", {"ref": re.search(r"bc:\d+", request.results[-1].text)[0]})])

    def pictures(request):
        return sum(block.images for block in request.blocks)

    server.window = WINDOW
    server.script = in_order(*(Reply(calls=calls, thinking="Both.") for calls in steps), search("0.png"), recall)

    run(["Which is like this one?", PICTURE], api)

    last = server.requests[-1]
    assert server.refusals == []
    assert pictures(server.requests[2]) == 3
    assert pictures(server.requests[8]) < 8
    assert "Which is like this one?" in last.user_texts
    assert any(block.images for block in last.blocks[last.blocks.index(last.calls[-1]) :])


def test_conversations_stay_apart_and_their_plans_outlive_the_process(run, server):
    saved = run("Go on.", message_history=worked(20, 100), conversation_id="ann").all_messages_json()
    run("Go on.", message_history=worked(20, 200), conversation_id="bob")
    server.script = in_order(search('"job 201 wrote"'))

    run("And then?", message_history=ModelMessagesTypeAdapter.validate_json(saved))

    assert prefix_changes([server.requests[0], *server.requests[2:]]) == []
    assert "job 201 wrote batch" not in server.requests[-1].results[-1].text
    assert BetterCompactCapability().search("job 201 wrote", session="bob")


def test_reported_usage_moves_the_trigger(run, server):
    server.script = in_order(Reply(calls=search("job").calls, usage=Usage(11_000, cache_read=10_000)))

    run("Go on.", message_history=worked(9))

    assert ["Archive record" in request.text for request in server.agent_requests] == [False, True]


@pytest.mark.parametrize(("api", "streamed"), [("anthropic", False), ("responses", True)])
def test_overflow_is_retried_once_with_a_deeper_cut(run, server, api, streamed):
    server.window = 7_000

    assert run("Go on.", api, message_history=worked(14), window=100_000, streamed=streamed).output == "Done."
    with pytest.raises(ModelContextWindowExceededError):
        run(log(0, 700), api, window=100_000, streamed=streamed)

    assert [bool(request.refusal) for request in server.requests][:2] == [True, False]
    assert len(server.requests) <= 4


def test_window_that_a_refusal_names_is_kept_to(run, server, tmp_path):
    server.window, server.script = WINDOW, LongTask(READING, tmp_path, 3 * WINDOW, step_tokens=1_500)

    run("Read every part.", window=1_000_000)

    assert len(server.refusals) == 1


def test_window_is_the_models_own(run, server, caplog):
    run("Go on.", message_history=worked(2), window=None)

    assert caplog.records == []
    assert log(0, 60) in server.requests[0].text


def test_the_reason_for_denying_a_call_stays_whole(server):
    def drop_table(table: str):
        """Drop a table."""

    def job(number: int):
        """Run a job."""
        return log(number, 60)

    jobs = [Reply(calls=[ToolCall("job", {"number": number})]) for number in range(9)]
    server.script = in_order(Reply(calls=[ToolCall("drop_table", {"table": "old"})]), *jobs, Reply("Done."))
    tools, reason = [Tool(drop_table, requires_approval=True), job], f"Not that one. {log(999, 12)}"
    options = {"output_type": [str, DeferredToolRequests], "capabilities": [BetterCompactCapability(window=5_000)]}
    agent = Agent(pydantic_model("chat", server.url), tools=tools, **options)
    paused = asyncio.run(agent.run("Tidy up."))
    denial = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: ToolDenied(reason)})

    asyncio.run(agent.run(message_history=paused.all_messages(), deferred_tool_results=denial))

    sent = server.requests[-1]
    assert "Archive record of" in sent.text and log(0, 60) not in sent.text
    assert reason in sent.results[0].text


def test_runs_that_start_from_one_saved_history_stay_apart(run, server):
    template = run("Hello.").all_messages()
    run("Go on.", message_history=template + worked(20, 200))
    server.script = in_order(search("job wrote batch 101 201"))

    run("Go on.", message_history=template + worked(20, 100))

    assert "job 101 wrote" in (answer := server.requests[-1].results[-1].text) and "job 2" not in answer
