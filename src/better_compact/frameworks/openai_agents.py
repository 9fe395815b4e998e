"""Compaction and recall for the OpenAI Agents SDK, at `call_model_input_filter`."""

import asyncio
import inspect
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from better_compact.engine import recall
from better_compact.errors import InvalidInput
from better_compact.formats import Message, Patches, apply_patches, format_named, without
from better_compact.formats.openai_chat import parse_arguments
from better_compact.frameworks import Integration, ModelCall, branch_of, too_long

try:
    import agents
    from agents import Agent, FunctionTool, ModelRetrySettings, ModelSettings, RetryDecision, RunConfig, Runner
    from agents.models import get_default_model
    from agents.models.fake_id import FAKE_RESPONSES_ID
    from agents.run import CallModelData, ModelInputData
except ImportError as error:
    raise ImportError("The runner needs the Agents SDK: pip install -U 'better-compact[openai-agents]'") from error

_FORMAT = format_named("openai-responses")
_SERVER_STATE = ("previous_response_id", "auto_previous_response_id", "conversation_id")
_MOST_ATTEMPTS = 100
"""Only so that our policy is asked. It holds the caller's policy to the caller's limit."""
_PACKED = "better_compact_packed"
_PACK_OPENING = "For context, here is the conversation so far"


class BetterCompactRunner(Integration):
    """Stands in for `agents.Runner`. It compacts what is sent to the model, and adds the `recall` tool.

    Results and sessions keep every item. It takes the arguments of `Compactor`.
    """

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        with self._running(starting_agent, options) as ours:
            return await Runner.run(starting_agent, input, **ours)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        with self._running(starting_agent, options) as ours:
            return Runner.run_sync(starting_agent, input, **ours)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> agents.RunResultStreaming:
        with self._running(starting_agent, options) as ours:
            return Runner.run_streamed(starting_agent, input, **ours)

    @contextmanager
    def _running(self, agent: Agent[Any], options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if held := next(filter(options.get, _SERVER_STATE), None):
            raise InvalidInput(
                f"With {held} the provider holds the history, so nothing can be compacted. "
                "Keep the history in a session, or use agents.Runner."
            )
        given = options.get("run_config") or {}
        config = given if isinstance(given, RunConfig) else RunConfig(**given)
        run = _Run(self, config, getattr(options.get("session"), "session_id", None) or config.group_id)
        settings = config.model_settings or ModelSettings()
        if run.retry_settings(agent).max_retries != 0:
            retry = replace(settings.retry or ModelRetrySettings(), max_retries=_MOST_ATTEMPTS, policy=run.retry)
            settings = replace(settings, retry=retry)
        ours = replace(config, call_model_input_filter=run.filter, model_settings=settings)
        _add_recall(agent)
        token = _IS_OURS.set(True)
        try:
            yield {**options, "run_config": ours, "hooks": _with_our_hooks(options.get("hooks"))}
        finally:
            _IS_OURS.reset(token)


@dataclass
class _Request:
    runner: BetterCompactRunner
    agent: Agent[Any]
    call: ModelCall
    history: "_History"
    patches: Patches
    data: ModelInputData
    """The SDK reads it again for each attempt."""
    was_cut_deeper: bool = False


_IS_OURS = ContextVar("better_compact_run", default=False)
_REQUEST = ContextVar[_Request]("better_compact_request")
"""The latest of this task. Its hooks, retries and tools see it, and an agent that runs as a tool has its own."""


class _Run:
    def __init__(self, runner: BetterCompactRunner, config: RunConfig, name: str | None) -> None:
        """`config` is the caller's."""
        self._runner, self._config, self._name = runner, config, name
        self._id = uuid.uuid4().hex

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        agent, given = data.agent, data.model_data
        if theirs := self._config.call_model_input_filter:
            given = await _awaited(theirs(data))
        # For the agents that no hook is told of.
        _add_recall(agent)
        model, history = self._config.model or agent.model or get_default_model(), _History(given.input)
        name = model if isinstance(model, str) else getattr(model, "model", None)
        tools = [tool for tool in agent.tools if isinstance(tool, FunctionTool)]
        call = ModelCall(
            session=self._session_of(history.items),
            format=_FORMAT,
            messages=history.items,
            model=name if isinstance(name, str) else None,
            overhead=(given.instructions, [(tool.name, tool.description, tool.params_json_schema) for tool in tools]),
        )
        patches = await self._runner._off_the_loop(self._runner._patches, call)
        outgoing = ModelInputData(history.patched(patches), given.instructions)
        _REQUEST.set(_Request(self._runner, agent, call, history, patches, outgoing))
        return outgoing

    async def retry(self, context: agents.RetryPolicyContext) -> bool | RetryDecision:
        request, runner = _REQUEST.get(), self._runner
        if too_long(context.error) and not request.was_cut_deeper:
            deeper = await runner._off_the_loop(runner._deeper_patches, request.call, request.patches, context.error)
            if deeper is not None:
                request.data.input, request.was_cut_deeper = request.history.patched(deeper), True
                return RetryDecision(retry=True, delay=0, reason="The context was compacted.")
        theirs, attempt = self.retry_settings(request.agent), context.attempt - request.was_cut_deeper
        if not (theirs.policy and theirs.max_retries and attempt <= theirs.max_retries):
            return False
        decision: bool | RetryDecision = await _awaited(
            theirs.policy(replace(context, attempt=attempt, max_retries=theirs.max_retries))
        )
        return decision

    def retry_settings(self, agent: Agent[Any]) -> ModelRetrySettings:
        """The caller's own."""
        return agent.model_settings.resolve(self._config.model_settings).retry or ModelRetrySettings()

    def _session_of(self, items: Sequence[Message]) -> str:
        if self._name:
            return branch_of(self._name, json.dumps(items[:1], sort_keys=True, default=str))
        # Two people can type the same prompt. The first id that the provider made tells their conversations apart.
        ids = (item.get("call_id") or item.get("id") for item in items)
        made = next((id for id in ids if id and id != FAKE_RESPONSES_ID), self._id)
        return branch_of("openai-agents", json.dumps([items[:1], made], sort_keys=True, default=str))


def _with_our_hooks(theirs: Any) -> Any:
    """The caller's hooks are called on the caller's own object."""
    theirs, ours = theirs or agents.RunHooks(), agents.RunHooks()

    async def on_agent_start(context: Any, agent: Agent[Any]) -> None:
        _add_recall(agent)
        await theirs.on_agent_start(context, agent)

    async def on_llm_end(context: Any, agent: Agent[Any], response: agents.ModelResponse) -> None:
        if request := _REQUEST.get(None):
            await asyncio.to_thread(request.runner._observe, request.call.session, _FORMAT, response.usage.input_tokens)
        await theirs.on_llm_end(context, agent, response)

    vars(ours).update({name: getattr(theirs, name) for name in dir(ours) if name.startswith("on_")})
    vars(ours).update(on_agent_start=on_agent_start, on_llm_end=on_llm_end)
    return ours


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


# The recall tool. A run cannot bring tools of its own, and a clone would not be the caller's `last_agent`.
# So it joins the agent's list, and is off in any run that is not ours.


async def _recall(context: Any, arguments: str) -> Any:
    request = _REQUEST.get()
    text, pictures = await asyncio.to_thread(request.runner._answer, request.call.session, parse_arguments(arguments))
    shown = [agents.ToolOutputImage(image_url=f"data:{each.media_type};base64,{each.data}") for each in pictures]
    return [agents.ToolOutputText(text=text), *shown] if shown else text


def _is_on(context: Any, agent: Any) -> bool:
    return _IS_OURS.get()


_RECALL = FunctionTool(
    recall.TOOL_NAME,
    recall.TOOL_DESCRIPTION,
    recall.TOOL_PARAMETERS,
    _recall,
    strict_json_schema=False,
    is_enabled=_is_on,
)


def _add_recall(agent: Agent[Any]) -> None:
    namesake = next((tool for tool in agent.tools if tool.name == _RECALL.name), None)
    if namesake is None:
        # Not `append`: other agents may share the list.
        agent.tools = [*agent.tools, _RECALL]
        for inner in filter(None, (getattr(tool, "_agent_instance", None) for tool in agent.tools)):
            _add_recall(inner)
    elif getattr(namesake, "is_enabled", None) is not _is_on:
        raise InvalidInput(f"Agent {agent.name!r} has a tool named {_RECALL.name!r}, as ours is. Rename it.")


# With `nest_handoff_history` the SDK packs the history into one assistant message.


class _History:
    """The input with each pack opened, so that its prompts stay and its work can go."""

    def __init__(self, input: Sequence[Any]) -> None:
        self._input = input
        self._opened = [_unpacked(item) for item in input]
        self.items: list[Message] = [
            each for item, opened in zip(input, self._opened, strict=True) for each in opened or [item]
        ]

    def patched(self, patches: Patches) -> list[Any]:
        by_input: Patches = {}
        start = 0
        for at, opened in enumerate(self._opened):
            places = range(start, start := start + (len(opened) or 1))
            if inner := {place - places.start: patches[place] for place in places if place in patches}:
                by_input[at] = _packed(apply_patches(opened, inner)) if opened else inner[0]
        return apply_patches(self._input, by_input)


def _unpacked(item: Message) -> Sequence[Message]:
    content = item.get("content") if item.get("role") == "assistant" else None
    # A run that was saved and resumed has the text in a block.
    text = content[0].get("text") if isinstance(content, list) and len(content) == 1 else content
    return _items_in(text) if isinstance(text, str) and text.startswith(_PACK_OPENING) else ()


@lru_cache(maxsize=16)
def _items_in(text: str) -> Sequence[Message]:
    pack: Any = {"role": "assistant", "content": text}
    opened = agents.nest_handoff_history(agents.HandoffInputData((pack,), (), ()), history_mapper=copy).input_history
    items: list[Any] = list(opened)
    return () if items == [pack] else [{**_as_text(item), _PACKED: True} for item in items]


def _as_text(item: Message) -> Message:
    """In a pack a picture is its base64, and costs as much."""
    output = item.get("output")
    return {**item, "output": json.dumps(output, ensure_ascii=False)} if isinstance(output, list) else item


def _packed(items: Sequence[Message]) -> list[Message]:
    """Our own notes stay outside, in the user's role."""
    outgoing: list[Any] = []
    for is_note, run in groupby(items, key=lambda item: _PACKED not in item and "role" in item):
        plain: list[Any] = [without(item, [_PACKED]) for item in run]
        outgoing += plain if is_note else agents.default_handoff_history_mapper(plain)
    return outgoing
