"""Compaction and recall for LangChain's `create_agent`. It needs the extra `langchain`."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from better_compact.engine import recall
from better_compact.engine.own_model import OwnAnswer
from better_compact.errors import how_to_install
from better_compact.formats import Message, Patches, caching, repeats
from better_compact.formats.blocks import Block
from better_compact.frameworks import Identity, Integration, ModelCall
from better_compact.frameworks.langchain_format import FIELDS, FORMAT
from better_compact.summaries.exchange import SummaryError, SummaryReply

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.tools import ToolRuntime
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
    from langchain_core.runnables.config import var_child_runnable_config
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise ImportError(f"The middleware needs LangChain. {how_to_install('langchain')}") from error

_PLACE = "place"
_MADE_UP_ID = re.compile("lc_(?!run)")


class BetterCompactMiddleware(Integration, AgentMiddleware[Any, Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The agent's state keeps every message.

    It takes the arguments of `Compactor`.
    """

    @cached_property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str | list[Block]:
            messages = runtime.state["messages"]
            fields = [_fields_of(at, message) for at, message in enumerate(messages)]
            text, pictures = self._answer(_identity_of(runtime, messages), FORMAT, fields, arguments)
            # Some APIs refuse a picture in a tool's result. One that has taken one before does not.
            results = (part for each in fields if each["role"] == "tool" for part in FORMAT.parts(each))
            if not (pictures and any(part.attachments for part in results)):
                return text
            shown = [{"type": "image", "base64": each.data, "mime_type": each.media_type} for each in pictures]
            return [{"type": "text", "text": text}, *shown]

        schema = recall.TOOL_PARAMETERS
        return [
            StructuredTool(name=recall.TOOL_NAME, description=recall.TOOL_DESCRIPTION, args_schema=schema, func=run)
        ]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        def repeat(patches: Patches) -> SummaryReply:
            return _reply_in(handler(_unobserved(_patched(request, patches))))

        call = _call_of(request, repeat)
        patches = self._patches(call)
        try:
            response = handler(_patched(request, patches))
        except Exception as error:
            refused = call, patches, error, isinstance(error, ContextOverflowError)
            if (mended := self._patches_for_a_retry(*refused)) is None:
                raise
            response = handler(_patched(request, mended))
        self._observe(call, _counted(response))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        async def repeat(patches: Patches) -> SummaryReply:
            return _reply_in(await handler(_unobserved(_patched(request, patches))))

        call = _call_of(request, repeat)
        patches = await self._apatches(call)
        try:
            response = await handler(_patched(request, patches))
        except Exception as error:
            refused = call, patches, error, isinstance(error, ContextOverflowError)
            if (mended := await self._off_the_loop(self._patches_for_a_retry, *refused)) is None:
                raise
            response = await handler(_patched(request, mended))
        await self._off_the_loop(self._observe, call, _counted(response))
        return response


def _call_of(request: ModelRequest[Any], repeat: Callable[[Patches], OwnAnswer]) -> ModelCall:
    names = (getattr(request.model, key, None) for key in ("model_name", "model", "model_id"))
    model = next((name for name in names if isinstance(name, str)), None)
    tools = [convert_to_openai_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools]
    return ModelCall(
        identity=_identity_of(request.runtime, request.state.get("messages") or request.messages),
        format=FORMAT,
        messages=[_fields_of(at, message) for at, message in enumerate(request.messages)],
        model=model,
        window=(getattr(request.model, "profile", None) or {}).get("max_input_tokens"),
        # Middleware after ours may add the cache markers, so only the replies' usage tells.
        has_cache=caching.has_cache(model, _counts_in(request.messages)),
        cache_ttl=next(_counts_in(request.messages), caching.Counted()).lifetime,
        overhead=(request.system_prompt, tools),
        repeat=repeat,
        why_no_note=repeats.why_not_repeatable(_wire_fields(request, tools)),
    )


def _counts_in(messages: Sequence[object]) -> Iterator[caching.Counted]:
    """Newest first."""
    for message in reversed(messages):
        if isinstance(message, AIMessage) and (usage := message.usage_metadata):
            details: dict[str, Any] = {**usage.get("input_token_details", {})}
            cached = sum(count or 0 for name, count in details.items() if name.startswith(("cache_", "ephemeral_")))
            yield caching.Counted(usage["input_tokens"], cached, caching.lifetime_in(details))


def _wire_fields(request: ModelRequest[Any], tools: list[Any]) -> dict[str, Any]:
    model = request.model
    return {
        "previous_response_id": getattr(model, "use_previous_response_id", None),
        "mcp_servers": getattr(model, "mcp_servers", None),
        "tool_choice": request.tool_choice,
        "response_format": request.response_format,
        "tools": tools,
        **(getattr(model, "model_kwargs", None) or {}),
        **request.model_settings,
    }


def _unobserved(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Streams are fed by callbacks too. The context that this changes is the note's own copy."""
    var_child_runnable_config.set({**(var_child_runnable_config.get() or {}), "callbacks": None})
    return request.override(model=request.model.model_copy(update={"callbacks": None}))


def _reply_in(response: ModelResponse[Any]) -> SummaryReply:
    message = next(each for each in response.result if isinstance(each, AIMessage))
    # Middleware that retries can answer with its own words for a failure. Every model's run gives its message an id.
    if message.id is None or _MADE_UP_ID.match(message.id):
        raise SummaryError("a middleware answered in the model's place")
    stops = map(message.response_metadata.get, ("stop_reason", "finish_reason", "stopReason", "status"))
    stop = "tool_calls" if message.tool_calls or message.invalid_tool_calls else next(filter(None, stops), "stop")
    if not (usage := message.usage_metadata):
        return SummaryReply(message.text, str(stop))
    cached = usage.get("input_token_details", {}).get("cache_read")
    return SummaryReply(message.text, str(stop), usage["input_tokens"], usage["output_tokens"], cached_tokens=cached)


def _identity_of(runtime: Any, messages: Sequence[AnyMessage]) -> Identity:
    """Within a thread, the first message tells a subagent from its parent. With none, only the whole history tells."""
    thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None)
    if thread is None:
        return Identity(None, [f"{each.type} {each.content} {getattr(each, 'tool_calls', '')}" for each in messages])
    return Identity(thread, [message.id or message.text for message in messages[:1]], is_fixed=True)


def _counted(response: ModelResponse[Any]) -> caching.Counted:
    return next(_counts_in(response.result), caching.Counted())


def _fields_of(place: int, message: AnyMessage) -> Message:
    return {_PLACE: place, "role": message.type, **{key: value for key, value in message if key in FIELDS}}


def _patched(request: ModelRequest[Any], patches: Patches) -> ModelRequest[Any]:
    def revived(fields: Message) -> AnyMessage:
        if _PLACE not in fields:
            return HumanMessage(fields["content"])
        return request.messages[fields[_PLACE]].model_copy(update={"content": fields["content"]})

    outgoing = (map(revived, patches[at]) if at in patches else [old] for at, old in enumerate(request.messages))
    return request.override(messages=[message for messages in outgoing for message in messages])
