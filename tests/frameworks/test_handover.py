"""The hand-over note in each framework. An agent runs jobs until a cut is due, and then a few more."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from itertools import count, product

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from openai import AsyncOpenAI
from pydantic import BaseModel

from better_compact.engine import handover, planning
from better_compact.engine.workspace import folder_at
from better_compact.langchain import BetterCompactMiddleware
from better_compact.openai_agents import BetterCompactRunner
from better_compact.pydantic_ai import BetterCompactCapability
from support import frameworks
from support.frameworks import AGENTS_MODELS, LANGCHAIN_MODELS, pydantic_model
from support.model_server import NOTE, Hang, Reply, ToolCall, Usage
from support.repeats import FAILURES, assert_handed_over
from support.sandbox import wait_until
from support.steps import log

JOBS = 8
PROMPT = "Run every job."


class Verdict(BaseModel):
    passed: bool


@dataclass
class Program:
    """Each framework's way to run the agent. `seen` gets all that the caller streams, is told or keeps."""

    server: object
    options: dict = field(default_factory=dict)
    reports: list = field(default_factory=list)
    seen: list = field(default_factory=list)
    ran: list = field(default_factory=list)

    def __post_init__(self):
        def job(number: int) -> str:
            """Run a job."""
            self.ran.append(number)
            return log(number, 60)

        def script(request):
            calls = [ToolCall("job", {"number": next(numbers)})]
            return Reply(calls=calls, thinking="Next.") if len(self.ran) < JOBS else Reply('{"passed": true}')

        numbers, self.job = count(), job
        self.server.script, self.server.anthropic.binds_thinking = script, True
        self.options = {"window": 7_000, "preset": "light", "on_report": self.reports.append}

    @property
    def cut(self):
        (report,) = [report for report in self.reports if report.compacted]
        return report

    def langchain(self, api="anthropic", is_async=False, inner=(), caches=True, **more):
        class Listener(BaseCallbackHandler):
            def on_chat_model_start(_, serialized, messages, **rest):
                self.seen.append(messages[0][-1])

            def on_llm_end(_, response, **rest):
                self.seen.append(response)

        async def streamed():
            self.seen += [chunk async for chunk in agent.astream(*arguments, stream_mode=modes)]

        usage = {"stream_usage": True} if api == "chat" else {}
        model = LANGCHAIN_MODELS[api](self.server.url, api_key="dummy", max_retries=0, callbacks=[Listener()], **usage)
        caching = AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore")
        middleware = [BetterCompactMiddleware(**self.options), *[caching] * caches, *inner]
        agent = create_agent(model, [self.job], system_prompt="Be brief.", middleware=middleware, **more)
        arguments, modes = ({"messages": PROMPT}, {"callbacks": [Listener()]}), ["messages", "updates"]
        return streamed() if is_async else self.seen.extend(agent.stream(*arguments, stream_mode=modes))

    def openai_agents(self, api="responses", is_async=False, session=None, name="scripted", **more):
        class Listener(agents.AgentHooks):
            async def on_llm_start(_, context, agent, system_prompt, items):
                self.seen.append(items[-1])

            async def on_llm_end(_, context, agent, response):
                self.seen.append(response)

        async def streamed():
            result = runner.run_streamed(agent, PROMPT, session=session)
            self.seen += [getattr(event, "data", None) async for event in result.stream_events()]
            self.seen += result.to_input_list()

        client = AsyncOpenAI(base_url=f"{self.server.url}/v1", api_key="dummy", max_retries=0)
        model, tools = AGENTS_MODELS[api](name, client), [agents.function_tool(self.job)]
        # It sends a cache key only to OpenAI's own server.
        model._supports_default_prompt_cache_key = lambda: True
        more = {"instructions": "Be brief.", "handoffs": [agents.Agent("other", model=model)], **more}
        agent = agents.Agent("worker", model=model, tools=tools, hooks=Listener(), **more)
        runner = BetterCompactRunner(**self.options)
        return streamed() if is_async else self.seen.extend(runner.run_sync(agent, PROMPT).to_input_list())

    def pydantic_ai(self, api="anthropic", is_async=False, **more):
        async def listen(ctx, events):
            self.seen += [event async for event in events]

        async def streamed():
            self.seen += (await agent.run(PROMPT, event_stream_handler=listen)).all_messages()

        more = {"model_settings": {"anthropic_cache_messages": True}, "instructions": "Be brief.", **more}
        capabilities = [BetterCompactCapability(**self.options)]
        agent = pydantic_ai.Agent(
            pydantic_model(api, self.server.url), tools=[self.job], capabilities=capabilities, **more
        )
        return streamed() if is_async else self.seen.extend(agent.run_sync(PROMPT).all_messages())

    def run(self, framework, *arguments, **more):
        with asyncio.Runner() as runner:
            asyncio.set_event_loop(runner.get_loop())
            if running := getattr(self, framework)(*arguments, **more):
                runner.run(running)


@pytest.fixture
def program(server):
    return Program(server)


FRAMEWORKS = ("langchain", "openai_agents", "pydantic_ai")


@pytest.mark.parametrize(
    ("framework", "api", "is_async", "more"),
    [
        ("langchain", "anthropic", False, {}),
        ("langchain", "responses", True, {}),
        ("openai_agents", "responses", False, {"model_settings": agents.ModelSettings(tool_choice="required")}),
        ("openai_agents", "chat", True, {"session": agents.SQLiteSession("ann")}),
        ("pydantic_ai", "responses", False, {}),
        ("pydantic_ai", "anthropic", True, {}),
    ],
)
def test_note_is_asked_from_the_cache_out_of_the_callers_sight(program, server, caplog, framework, api, is_async, more):
    if framework == "openai_agents" and api == "chat":
        more |= {"model_settings": agents.ModelSettings(include_usage=True)}
    with caplog.at_level(logging.INFO, "better_compact"):
        program.run(framework, api, is_async, **more)

    assert_handed_over(server)
    assert (program.cut.note, program.ran) == (NOTE, list(range(JOBS)))
    assert program.cut.note_spending.input_tokens == server.note_requests[0].tokens
    assert "job 0 wrote" in (seen := repr(program.seen))
    assert "Scripted" not in seen and "[Hand-over request" not in seen
    ours = [record.message for record in caplog.records if record.name == "better_compact"]
    assert [line.split()[-1] for line in ours] == ["note.", "(trigger)."]


@pytest.mark.parametrize(
    ("framework", "failure"),
    [*product(FRAMEWORKS, ["call", "cut off"]), *zip(FRAMEWORKS, ["hang", "refusal", "refusal"], strict=True)],
)
def test_failure_gives_the_cut_without_a_note(program, server, monkeypatch, framework, failure):
    server.note, words = FAILURES[failure]
    if failure == "hang":
        monkeypatch.setattr(handover, "TIMEOUT", 0.5)
    if failure == "call":
        server.note = Reply(NOTE, [ToolCall("job", {"number": 99})])
    more = {}
    if (framework, failure) == ("openai_agents", "cut off"):
        server.note = Reply(NOTE, cut_off=True, usage=Usage(5_000, 999))
        more = {"model_settings": agents.ModelSettings(max_tokens=999)}

    program.run(framework, "chat", True, **more)

    assert words in program.cut.without_note
    assert (len(server.note_requests), server.refusals, program.ran) == (1, [], list(range(JOBS)))
    assert "Archive record" in (last := server.requests[-1].text) and NOTE not in last


def test_runs_of_one_conversation_with_no_name_have_one_cache_key(program, server):
    async def converse():
        history = [{"role": "user", "content": PROMPT}]
        for number in range(JOBS):
            history = (await BetterCompactRunner(**program.options).run(agent, history)).to_input_list()
            history.append({"role": "user", "content": f"Go on after job {number}."})

    def script(request):
        has_answer = request.blocks[-1].kind == "result"
        return Reply("Done.") if has_answer else Reply(calls=[ToolCall("job", {"number": len(program.ran)})])

    client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="dummy", max_retries=0)
    model, server.script = AGENTS_MODELS["responses"]("scripted", client), script
    model._supports_default_prompt_cache_key = lambda: True
    agent = agents.Agent("worker", model=model, tools=[agents.function_tool(program.job)])

    asyncio.run(converse())

    assert_handed_over(server)
    assert len({request.body["prompt_cache_key"] for request in server.requests}) == 1


def test_a_middlewares_words_for_a_failure_are_no_note(program, server):
    server.note = FAILURES["refusal"][0]

    program.run("langchain", "chat", inner=[ModelRetryMiddleware(max_retries=0, retry_on=(Exception,))])

    assert program.cut.note is None and "Scripted fault" not in repr(program.seen)
    assert "a middleware answered" in program.cut.without_note


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_cancelling_the_run_hangs_up_on_the_note(program, server, framework):
    async def cancelled():
        running = asyncio.ensure_future(getattr(program, framework)("chat", True))
        await asyncio.to_thread(wait_until, lambda: server.note_requests, 60)
        running.cancel()
        await asyncio.to_thread(
            wait_until, lambda: server.note_requests[0].hung_up and program.reports[-1].compacted, 30
        )

    server.note = Hang()

    asyncio.run(cancelled())

    assert program.cut.without_note == "it was cancelled"


@pytest.mark.parametrize(
    ("framework", "more", "why"),
    [
        ("langchain", {"options": {"handover": False}}, "setting is off"),
        ("langchain", {"response_format": {"type": "object", "title": "Verdict", "properties": {}}}, "shape"),
        ("openai_agents", {"output_type": Verdict}, "shape"),
        (
            "openai_agents",
            {"instructions": lambda _, agent: f"It is {time.time()}."},
            "instructions or the tools have changed",
        ),
        ("pydantic_ai", {"output_type": pydantic_ai.NativeOutput(Verdict)}, "shape"),
    ],
)
def test_report_says_why_no_note_is_asked_for(program, server, framework, more, why):
    program.options |= more.pop("options", {})

    program.run(framework, "chat", **more)

    assert server.note_requests == []
    assert why in program.cut.without_note


@pytest.mark.parametrize(
    ("framework", "api", "more"),
    [
        ("langchain", "anthropic", {"caches": False}),
        ("openai_agents", "chat", {"name": "anthropic/claude-sonnet-4-5"}),
        ("pydantic_ai", "anthropic", {"model_settings": {"anthropic_cache_instructions": True}}),
    ],
)
def test_claude_is_asked_for_no_note_where_the_conversation_is_not_cached(program, server, framework, api, more):
    program.run(framework, api, **more)

    assert server.note_requests == []
    assert "not marked for the prompt cache" in program.cut.without_note


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_keep_the_workspace_and_the_read_weight_reach_the_cut(program, server, tmp_path, monkeypatch, framework):
    given, make = [], planning.Planning.propose
    monkeypatch.setattr(planning.Planning, "propose", lambda self, *rest: given.append(self) or make(self, *rest))
    program.options |= {"keep": ["rules/*"], "workspace": tmp_path, "cache_read_weight": 0.025}

    program.run(framework, "chat")

    options = given[0].policy.options
    assert (options.keep, options.cache_read_weight) == (("rules/*",), 0.025)
    assert given[0].workspace == folder_at(tmp_path, is_confined=True)


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_claude_under_another_name_is_refused_once_and_the_run_goes_on(program, server, monkeypatch, framework):
    monkeypatch.setattr(frameworks, "CLAUDE", "our-gateways-best")

    program.run(framework, "anthropic")

    assert len(program.ran) == JOBS and len(server.refusals) == 1
