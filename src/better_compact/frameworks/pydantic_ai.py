"""Compaction and recall for Pydantic AI, at `prepare_model_request`."""

import base64
from collections.abc import AsyncIterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from better_compact.engine import recall
from better_compact.errors import how_to_install
from better_compact.formats import Patches, caching, repeats
from better_compact.frameworks import Answered, Identity, Integration, ModelCall, answer_of
from better_compact.summaries.exchange import SummaryReply

try:
    from pydantic_ai import Agent, FunctionToolset, RetryModelRequest, RunContext, Tool
    from pydantic_ai import messages as native
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ModelContextWindowExceededError
    from pydantic_ai.models import ModelRequestContext

    from better_compact.frameworks.pydantic_ai_format import FORMAT, readable
except ImportError as error:
    raise ImportError(f"The capability needs Pydantic AI. {how_to_install('pydantic-ai')}") from error


class BetterCompactCapability(Integration, AbstractCapability[Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The run's history keeps every message.

    It takes the arguments of `Compactor`.
    """

    def get_toolset(self) -> FunctionToolset[Any]:
        def run(ctx: RunContext[Any], **arguments: Any) -> Any:
            text, pictures = self._answer(_identity_of(ctx), FORMAT, map(readable, ctx.messages), arguments)
            shown = [native.BinaryContent(base64.b64decode(each.data), media_type=each.media_type) for each in pictures]
            return [text, *shown] if shown else text

        about = recall.TOOL_NAME, recall.TOOL_DESCRIPTION, recall.TOOL_PARAMETERS
        return FunctionToolset([Tool.from_schema(run, *about, takes_ctx=True)], id="better-compact")

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        call = _call_of(ctx, request_context)
        patches = await self._apatches(call)
        earlier = _ATTEMPT.get(None) if request_context.attempt > 1 else None
        _ATTEMPT.set(_Attempt(call, patches, was_mended=bool(earlier and earlier.was_mended)))
        return replace(request_context, messages=_patched(request_context.messages, patches))

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> native.ModelResponse:
        attempt = _ATTEMPT.get(None)
        if attempt and not attempt.was_mended:
            refused = attempt.call, attempt.patches, error, isinstance(error, ModelContextWindowExceededError)
            if await self._off_the_loop(self._patches_for_a_retry, *refused) is not None:
                attempt.was_mended = True
                raise RetryModelRequest from error
        raise error

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: native.ModelResponse
    ) -> native.ModelResponse:
        # Tools that run at the provider add each of their rounds to the count.
        if not response.native_tool_calls and (attempt := _ATTEMPT.get(None)):
            await self._off_the_loop(self._observe, attempt.call, _counted(response))
        return response


@dataclass
class _Attempt:
    call: ModelCall
    patches: Patches
    was_mended: bool


_ATTEMPT = ContextVar[_Attempt]("better_compact_attempt")


def _call_of(ctx: RunContext[Any], request: ModelRequestContext) -> ModelCall:
    parameters, retention = (
        request.model_request_parameters,
        request.model.resolve_cache_retention(request.model_settings),
    )
    tools = [*parameters.function_tools, *parameters.output_tools]
    replies = (each for each in reversed(request.messages) if isinstance(each, native.ModelResponse))
    return ModelCall(
        identity=_identity_of(ctx),
        format=FORMAT,
        messages=list(map(readable, request.messages)),
        model=request.model.model_name,
        window=request.model.context_window,
        has_cache=caching.has_cache(request.model.model_name, map(_counted, replies)),
        cache_ttl=retention.total_seconds() if retention else None,
        overhead=(
            [part.content for part in parameters.instruction_parts or ()],
            [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
        ),
        repeat=partial(_repeat, ctx, request),
        why_no_note=_why_no_note(request),
    )


def _why_no_note(request: ModelRequestContext) -> str:
    parameters = request.model_request_parameters
    settings: dict[str, Any] = {**(request.model.settings or {}), **(request.model_settings or {})}
    if not parameters.allow_text_output or parameters.output_mode in ("native", "prompted"):
        return repeats.FIXES_THE_SHAPE
    return repeats.why_not_repeatable(
        {
            "previous_response_id": settings.get("openai_previous_response_id"),
            "conversation": settings.get("openai_conversation_id"),
            "background": settings.get("openai_background"),
            "tool_choice": settings.get("tool_choice"),
            "tools": [{"type": tool.kind} for tool in parameters.native_tools],
        }
    )


def _counted(reply: native.ModelResponse) -> caching.Counted:
    return caching.Counted(reply.usage.input_tokens, reply.usage.cache_read_tokens + reply.usage.cache_write_tokens)


async def _repeat(ctx: RunContext[Any], request: ModelRequestContext, patches: Patches) -> SummaryReply:
    """An agent prepares a request in ways that a direct call does not. This one has none of the caller's tools."""
    messages = _patched(request.messages, patches)

    class Repeating(AbstractCapability[Any]):
        async def prepare_model_request(
            self, ctx: RunContext[Any], request_context: ModelRequestContext
        ) -> ModelRequestContext:
            return replace(
                request_context,
                messages=messages,
                model_settings=request.model_settings,
                model_request_parameters=request.model_request_parameters,
            )

        async def after_model_request(
            self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: native.ModelResponse
        ) -> native.ModelResponse:
            usage, stop = response.usage, "tool_calls" if response.tool_calls else response.finish_reason or "stop"
            counts = usage.input_tokens, usage.output_tokens
            raise Answered(SummaryReply(response.text or "", stop, *counts, cached_tokens=usage.cache_read_tokens))

    async def drain(ctx: RunContext[Any], events: AsyncIterable[object]) -> None:
        async for _ in events:
            pass

    agent = Agent(request.model, deps_type=object, name="hand-over note", capabilities=[Repeating()])
    handler = drain if request.streaming else None
    return await answer_of(
        agent.run("Hand over.", deps=ctx.deps, conversation_id=ctx.conversation_id, event_stream_handler=handler)
    )


def _identity_of(ctx: RunContext[Any]) -> Identity:
    """Runs that start from one saved history all take its `conversation_id`, so their own ids must tell them apart."""
    runs = (*(message.run_id for message in ctx.messages), ctx.run_id)
    return Identity(ctx.conversation_id, list(dict.fromkeys(filter(None, runs))))


def _patched(messages: Sequence[native.ModelMessage], patches: Patches) -> list[native.ModelMessage]:
    outgoing = ([new["message"] for new in patches[at]] if at in patches else [old] for at, old in enumerate(messages))
    return [message for messages in outgoing for message in messages]
