"""Compaction and recall for the OpenAI Agents SDK, at `call_model_input_filter`."""

import asyncio
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import takewhile
from typing import Any
from uuid import uuid4

from better_compact.core.history import Part
from better_compact.core.layout import Change
from better_compact.engine import recall
from better_compact.errors import InvalidInput, how_to_install
from better_compact.formats import Message, Patches, authorship, caching, repeats, without
from better_compact.formats.openai_chat import parse_arguments
from better_compact.formats.openai_responses import OpenAIResponsesFormat
from better_compact.formats.refusals import TooLong, refusal_quoted_in
from better_compact.frameworks import Answered, Identity, Integration, ModelCall, answer_of
from better_compact.summaries.exchange import SummaryReply, reply_from
from better_compact.summaries.transports import answer_in

try:
    import agents
    from agents import (
        Agent,
        FunctionTool,
        ModelRetrySettings,
        ModelSettings,
        RetryDecision,
        RunConfig,
        Runner,
        SQLiteSession,
    )
    from agents.models import get_default_model
    from agents.run import CallModelData, ModelInputData

    from better_compact.frameworks.openai_agents_packs import UnpackedInput
except ImportError as error:
    raise ImportError(f"The runner needs the Agents SDK. {how_to_install('openai-agents')}") from error

_SERVER_STATE = ("previous_response_id", "auto_previous_response_id", "conversation_id")
_SAID = ("role", "content", "name", "arguments", "call_id", "output")
"""The fields of an item that stay the same from one run to the next."""
_MOST_ATTEMPTS = 100
"""Only so that our policy is asked. It holds the caller's policy to the caller's limit."""
_REFUSED = "better_compact_refused"


class _AgentsFormat(OpenAIResponsesFormat):
    """The SDK gives a person's reason for refusing a call as plain output. The runner marks that item for reading."""

    def parts(self, message: Message) -> Sequence[Part]:
        parts = super().parts(message)
        return list(map(authorship.from_person, parts)) if _REFUSED in message else parts

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        return super().rewrite(without(message, [_REFUSED]), changes)


_FORMAT = _AgentsFormat()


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
        name = getattr(options.get("session"), "session_id", None)
        run = _Run(self, config, config.group_id if name is None else name, name)
        settings = config.model_settings or ModelSettings()
        if run.retry_settings(agent).max_retries != 0:
            retry = replace(settings.retry or ModelRetrySettings(), max_retries=_MOST_ATTEMPTS, policy=run.retry)
            settings = replace(settings, retry=retry)
        run.ours = replace(config, call_model_input_filter=run.filter, model_settings=settings)
        _add_recall(agent)
        token = _IS_OURS.set(True)
        try:
            yield {**options, "run_config": run.ours, "hooks": _with_our_hooks(options.get("hooks"))}
        finally:
            _IS_OURS.reset(token)

    def _with_refusals_marked(self, identity: Identity, items: Sequence[Message]) -> Sequence[Message]:
        with self._surviving():
            refused = set(self._found(identity, _FORMAT).controls.refusals)
            return [{**item, _REFUSED: True} if _answered_call(item) in refused else item for item in items]
        return items

    def _note_refusals(self, identity: Identity, call_ids: Sequence[str]) -> None:
        with self._surviving():
            self._found(identity, _FORMAT).controls.note_refusals(call_ids)


@dataclass
class _Request:
    runner: BetterCompactRunner
    agent: Agent[Any]
    call: ModelCall
    history: UnpackedInput
    patches: Patches
    data: ModelInputData
    """The SDK reads it again for each attempt."""
    was_mended: bool = False


_IS_OURS = ContextVar("better_compact_run", default=False)
_REQUEST = ContextVar[_Request]("better_compact_request")
"""The latest of this task. Its hooks, retries and tools see it, and an agent that runs as a tool has its own."""


class _Run:
    ours: RunConfig
    """What the SDK runs with."""

    def __init__(self, runner: BetterCompactRunner, config: RunConfig, name: str | None, session: str | None) -> None:
        """`config` is the caller's."""
        self._runner, self._config, self._name, self._session = runner, config, name, session
        self._opening: Sequence[str] | None = None
        """The marks of the run's first message. An agent that runs as a tool has another, and no session."""

    async def filter(self, data: CallModelData[Any]) -> ModelInputData:
        agent, given = data.agent, data.model_data
        # The caller's filter may add something new to every request, so this comes before it.
        identity = self._identity_of(UnpackedInput(given.input).items)
        self._opening = self._opening or identity.marks[:1]
        session = self._session if identity.marks[:1] == self._opening else None
        if theirs := self._config.call_model_input_filter:
            given = await _awaited(theirs(data))
        # For the agents that no hook is told of.
        _add_recall(agent)
        model, history = self._config.model or agent.model or get_default_model(), UnpackedInput(given.input)
        name = model if isinstance(model, str) else getattr(model, "model", None)
        name = name if isinstance(name, str) else None
        tools = [tool for tool in agent.tools if isinstance(tool, FunctionTool)]
        call = ModelCall(
            identity=identity,
            format=_FORMAT,
            messages=await asyncio.to_thread(self._runner._with_refusals_marked, identity, history.items),
            model=name,
            has_cache=not caching.caches_only_on_request(name) or self._asks_for_a_cache(agent),
            overhead=(given.instructions, [(tool.name, tool.description, tool.params_json_schema) for tool in tools]),
            repeat=lambda patches: self._repeat(
                data, ModelInputData(history.patched(patches), given.instructions), session
            ),
            why_no_note=self._why_no_note(agent),
        )
        # The SDK makes its cache key from the group, after this filter. With none, each run would have a new key.
        self.ours.group_id = self.ours.group_id or identity.session or uuid4().hex
        patches = await self._runner._apatches(call)
        outgoing = ModelInputData(history.patched(patches), given.instructions)
        _REQUEST.set(_Request(self._runner, agent, call, history, patches, outgoing))
        return outgoing

    def _asks_for_a_cache(self, agent: Agent[Any]) -> bool:
        """The SDK sets no cache marker itself. LiteLLM and gateways are asked for one through these settings."""
        settings = agent.model_settings.resolve(self._config.model_settings)
        return "cache_control" in repr((settings.extra_args, settings.extra_body))

    def _why_no_note(self, agent: Agent[Any]) -> str:
        settings = agent.model_settings.resolve(self._config.model_settings)
        if self._config.sandbox:
            return "asking would start a second sandbox"
        return repeats.why_not_repeatable(
            {
                "tool_choice": None if agent.reset_tool_choice else settings.tool_choice,
                "response_format": agent.output_type not in (None, str),
                "tools": [getattr(tool, "tool_config", vars(tool)) for tool in agent.tools],
                **(settings.extra_args or {}),
            }
        )

    async def _repeat(self, data: CallModelData[Any], request: ModelInputData, session: str | None) -> SummaryReply:
        """Only a run knows all the tools and settings that the SDK sends. It has none of the caller's hooks."""
        agent = data.agent.clone(hooks=None, input_guardrails=[], instructions=request.instructions)
        settings = replace(self._config.model_settings or ModelSettings(), retry=ModelRetrySettings(max_retries=0))
        resolved = agent.model_settings.resolve(settings)
        if resolved.tool_choice not in (None, "auto", "none"):
            # The SDK has dropped it since the agent's first call.
            agent.model_settings = replace(agent.model_settings, tool_choice=None)
            settings = replace(settings, tool_choice=None)
        unset: dict[str, Any] = {
            name: None for name in ("input_guardrails", "input_queue") if name in vars(self._config)
        }
        config = replace(self.ours, call_model_input_filter=lambda _: request, model_settings=settings, **unset)
        # The SDK makes its cache key from the session's id.
        with closing(SQLiteSession(session or "")) as empty, agents.custom_span("hand-over note", disabled=True):
            hooks = _StopAtTheAnswer(resolved.max_tokens)
            options: dict[str, Any] = {"run_config": config, "hooks": hooks, "session": empty}
            return await answer_of(Runner.run(agent, "Hand over.", context=data.context, max_turns=1, **options))

    async def retry(self, context: agents.RetryPolicyContext) -> bool | RetryDecision:
        request, runner = _REQUEST.get(), self._runner
        if not request.was_mended:
            refused = request.call, request.patches, context.error, _is_too_long(context.error)
            if (mended := await runner._off_the_loop(runner._patches_for_a_retry, *refused)) is not None:
                request.data.input, request.was_mended = request.history.patched(mended), True
                return RetryDecision(retry=True, delay=0, reason="The context was compacted.")
        theirs, attempt = self.retry_settings(request.agent), context.attempt - request.was_mended
        if not (theirs.policy and theirs.max_retries and attempt <= theirs.max_retries):
            return False
        decision: bool | RetryDecision = await _awaited(
            theirs.policy(replace(context, attempt=attempt, max_retries=theirs.max_retries))
        )
        return decision

    def retry_settings(self, agent: Agent[Any]) -> ModelRetrySettings:
        """The caller's own."""
        return agent.model_settings.resolve(self._config.model_settings).retry or ModelRetrySettings()

    def _identity_of(self, items: Sequence[Message]) -> Identity:
        """With no name only the whole history tells: two people can type the same prompt, and a server's ids repeat."""
        is_named = self._name is not None
        telling = items[:1] if is_named else items
        marks = [json.dumps([item.get(key) for key in _SAID], sort_keys=True, default=str) for item in telling]
        return Identity(self._name, marks, is_fixed=is_named)


@dataclass
class _StopAtTheAnswer(agents.RunHooks[Any]):
    max_tokens: int | None
    """Through Chat Completions, only the count tells that an answer was cut off."""

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: agents.ModelResponse) -> None:
        usage = response.usage
        status = "length" if self.max_tokens and usage.output_tokens >= self.max_tokens else "completed"
        body = {"output": [item.model_dump() for item in response.output], "status": status}
        counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        cached = {"cached_tokens": usage.input_tokens_details.cached_tokens}
        raise Answered(reply_from(answer_in([body]) | counts | cached))


def _is_too_long(error: Exception) -> bool:
    """The SDK has no error for that, and a refusal inside a stream has no status."""
    is_rate_limit = getattr(error, "status_code", None) == HTTPStatus.TOO_MANY_REQUESTS
    return not is_rate_limit and isinstance(refusal_quoted_in(str(error)), TooLong)


def _with_our_hooks(theirs: Any) -> Any:
    """The caller's hooks are called on the caller's own object."""
    theirs, ours = theirs or agents.RunHooks(), agents.RunHooks()

    async def on_agent_start(context: Any, agent: Agent[Any]) -> None:
        _add_recall(agent)
        await theirs.on_agent_start(context, agent)

    async def on_llm_start(context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]) -> None:
        request = _REQUEST.get(None)
        if request and (refused := _just_refused(context, request.history.items)):
            await asyncio.to_thread(request.runner._note_refusals, request.call.identity, refused)
        await theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(context: Any, agent: Agent[Any], response: agents.ModelResponse) -> None:
        if request := _REQUEST.get(None):
            counted = caching.Counted(response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens)
            await asyncio.to_thread(request.runner._observe, request.call, counted)
        await theirs.on_llm_end(context, agent, response)

    vars(ours).update({name: getattr(theirs, name) for name in dir(ours) if name.startswith("on_")})
    vars(ours).update(on_agent_start=on_agent_start, on_llm_start=on_llm_start, on_llm_end=on_llm_end)
    return ours


def _just_refused(context: agents.RunContextWrapper[Any], items: Sequence[Message]) -> list[str]:
    """The newest step's calls that the person refused with a reason. Only the run that they resumed knows that."""
    since_reply = takewhile(lambda item: _answered_call(item) or item.get("role") == "user", reversed(items))
    answered = set(map(_answered_call, since_reply))
    calls = (item for item in items if "name" in item and item.get("call_id", "") in answered)
    return [call["call_id"] for call in calls if context.get_rejection_message(call["name"], call["call_id"])]


def _answered_call(item: Message) -> str | None:
    return item.get("call_id") if str(item.get("type")).endswith("_output") else None


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _recall(context: Any, arguments: str) -> Any:
    runner, call = _REQUEST.get().runner, _REQUEST.get().call
    asked = call.identity, _FORMAT, call.messages, parse_arguments(arguments)
    text, pictures = await asyncio.to_thread(runner._answer, *asked)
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
    """A run cannot bring tools of its own, and a clone would not be the caller's `last_agent`.

    So the tool joins the agent's list, and is off in any run that is not ours.
    """
    namesake = next((tool for tool in agent.tools if tool.name == _RECALL.name), None)
    if namesake is None:
        # Not `append`: other agents may share the list.
        agent.tools = [*agent.tools, _RECALL]
        for inner in filter(None, (getattr(tool, "_agent_instance", None) for tool in agent.tools)):
            _add_recall(inner)
    elif getattr(namesake, "is_enabled", None) is not _is_on:
        raise InvalidInput(f"Agent {agent.name!r} has a tool named {_RECALL.name!r}, as ours is. Rename it.")
