"""Compaction and recall for Pydantic AI, at `prepare_model_request`."""

import base64
from collections.abc import AsyncIterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.tokens import ATTACHMENT_TOKENS
from better_compact.engine import recall
from better_compact.errors import how_to_install
from better_compact.formats import Format, Message, Patches, authorship, blocks, repeats
from better_compact.formats.blocks import sealed_reasoning, sized
from better_compact.formats.tools import looks_failed
from better_compact.frameworks import Answered, Identity, Integration, ModelCall, answer_of
from better_compact.summaries.exchange import SummaryReply

try:
    from pydantic_ai import Agent, FunctionToolset, RetryModelRequest, RunContext, Tool
    from pydantic_ai import messages as native
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ModelContextWindowExceededError
    from pydantic_ai.models import ModelRequestContext
except ImportError as error:
    raise ImportError(f"The capability needs Pydantic AI. {how_to_install('pydantic-ai')}") from error


class BetterCompactCapability(Integration, AbstractCapability[Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The run's history keeps every message.

    It takes the arguments of `Compactor`.
    """

    def get_toolset(self) -> FunctionToolset[Any]:
        def run(ctx: RunContext[Any], **arguments: Any) -> Any:
            text, pictures = self._answer(_identity_of(ctx), FORMAT, map(_read, ctx.messages), arguments)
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
        _ATTEMPT.set(_Attempt(call, patches, was_cut_deeper=bool(earlier and earlier.was_cut_deeper)))
        return replace(request_context, messages=_patched(request_context.messages, patches))

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> native.ModelResponse:
        attempt = _ATTEMPT.get(None)
        if isinstance(error, ModelContextWindowExceededError) and attempt and not attempt.was_cut_deeper:
            attempt.was_cut_deeper = True
            if await self._off_the_loop(self._deeper_patches, attempt.call, attempt.patches, error) is not None:
                raise RetryModelRequest from error
        raise error

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: native.ModelResponse
    ) -> native.ModelResponse:
        # Tools that run at the provider add each of their rounds to the count.
        if not response.native_tool_calls and (attempt := _ATTEMPT.get(None)):
            await self._off_the_loop(self._observe, attempt.call, response.usage.input_tokens)
        return response


@dataclass
class _Attempt:
    call: ModelCall
    patches: Patches
    was_cut_deeper: bool


_ATTEMPT = ContextVar[_Attempt]("better_compact_attempt")


def _call_of(ctx: RunContext[Any], request: ModelRequestContext) -> ModelCall:
    parameters, retention = (
        request.model_request_parameters,
        request.model.resolve_cache_retention(request.model_settings),
    )
    tools = [*parameters.function_tools, *parameters.output_tools]
    return ModelCall(
        identity=_identity_of(ctx),
        format=FORMAT,
        messages=list(map(_read, request.messages)),
        model=request.model.model_name,
        window=request.model.context_window,
        cache_ttl=retention.total_seconds() if retention else None,
        overhead=(
            [part.content for part in parameters.instruction_parts or ()],
            [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools],
        ),
        repeat=partial(_repeat, ctx, request),
        why_no_note=_why_no_note(request) or _why_not_cached(request),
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


def _why_not_cached(request: ModelRequestContext) -> str:
    replies = (each for each in reversed(request.messages) if isinstance(each, native.ModelResponse))
    if (reply := next(replies, None)) is None:
        return ""
    cached = reply.usage.cache_read_tokens + reply.usage.cache_write_tokens
    return repeats.why_not_cached(request.model.model_name, reply.usage.input_tokens, cached)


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


# Each message is read as {"message": itself, "parts": a copy of their fields}. The copy shows an edit made in place.


def _read(message: native.ModelMessage) -> Message:
    return {"message": message, "parts": list(map(_fields_of, message.parts))}


def _fields_of(part: object) -> Message:
    return {key: value for key, value in vars(part).items() if key in ("content", "args")}


class PydanticAIFormat(Format):
    """A part's slot is its index, with that of an item where it is a prompt of several."""

    name = "pydantic-ai"

    def parts(self, message: Message) -> Sequence[Part]:
        own = message["message"]
        read = _reply_parts if isinstance(own, native.ModelResponse) else _request_parts
        # The provider's adapter drops blank text.
        return [each for at, part in enumerate(own.parts) for each in read(part, at) if each.kind is not Kind.BLANK]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        by_slot = {part.slot: change for part, change in changes}
        parts = (_changed(part, at, by_slot) for at, part in enumerate(message["message"].parts))
        return {"message": replace(message["message"], parts=[part for part in parts if part is not None])}

    def note(self, note: Note, beside: Message) -> Message:
        # A fixed time, so that one plan always gives equal messages.
        time = beside["message"].timestamp
        return {"message": native.ModelRequest([native.UserPromptPart(note.text, timestamp=time)], timestamp=time)}

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        """The SDK's own parts must outlive a message that loses all that the model reads."""
        for at, patch in patches.items():
            own = messages[at]["message"]
            unread = [part for part in own.parts if _is_bookkeeping(part)]
            if unread and not any(part is unread[0] for new in patch for part in new["message"].parts):
                patch.append({"message": replace(own, parts=unread)})


def _is_bookkeeping(part: Any) -> bool:
    return str(part.part_kind).endswith(("-delta", "-baseline"))


def _request_parts(part: Any, at: int) -> list[Part]:
    if isinstance(part, native.UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        return [_prompt_part(item, (at, n)) for n, item in enumerate(items) if not isinstance(item, native.CachePoint)]
    if isinstance(part, native.ToolReturnPart):
        contents = part.content_items(mode="str", wrap_if_error=False)
        links = [_link(each) for each in contents if not isinstance(each, str | native.BinaryContent)]
        text = "\n".join(filter(None, [part.model_response_str(wrap_if_error=False), *links]))
        files = tuple(_attachment(each) for each in contents if isinstance(each, native.BinaryContent))
        failed = part.outcome != "success" or looks_failed(text)
        # The SDK reads a typed result, such as which tools a search loaded, back from the history.
        result = Part(Kind.RESULT, at, text, files, part.tool_call_id, failed=failed, pinned=bool(part.tool_kind))
        return [authorship.from_person(result) if part.outcome == "denied" else result]
    if part.part_kind == "retry-prompt" and part.tool_name:
        return [Part(Kind.RESULT, at, part.model_response(), call_id=part.tool_call_id, failed=True, bound=True)]
    if part.part_kind in ("retry-prompt", "retry-feedback"):
        return [Part(Kind.EVENT, at, part.model_response())]
    return [] if _is_bookkeeping(part) else [Part(Kind.SYSTEM, at, _text_of(part))]


def _prompt_part(item: Any, slot: tuple[int, int]) -> Part:
    if isinstance(item, str | native.TextContent):
        return authorship.prompt(item if isinstance(item, str) else item.content, slot)
    if isinstance(item, native.BinaryContent):
        # Audio may be the person's spoken words, so it stays.
        return Part(Kind.SYSTEM if item.is_audio else Kind.EVENT, slot, attachments=(_attachment(item),))
    return Part(Kind.SYSTEM, slot, attachments=(Attachment("text/uri-list", _link(item), ATTACHMENT_TOKENS),))


def _reply_parts(part: Any, at: int) -> list[Part]:
    if isinstance(part, native.TextPart):
        return [blocks.assistant_text_part(part.content, at)]
    if isinstance(part, native.ToolCallPart):
        id, name, arguments = part.tool_call_id, part.tool_name, part.args_as_dict()
        return [Part(Kind.CALL, at, call_id=id, name=name, arguments=arguments, pinned=bool(part.tool_kind))]
    if isinstance(part, native.ThinkingPart):
        # OpenAI's reasoning has an id, and the calls that follow it are refused without it.
        is_sealed = part.signature and (part.id or not part.content)
        sealed = (sealed_reasoning(part.signature),) if part.signature and is_sealed else ()
        bound, remark = part.id not in (None, "redacted_thinking"), authorship.remark_in(part.content, part.signature)
        return [Part(Kind.REASONING, at, part.content, sealed, bound=bound, remark=remark)]
    if isinstance(part, native.FilePart):
        return [Part(Kind.SPEECH, at, attachments=(_attachment(part.content),))]
    if isinstance(part, native.NativeToolCallPart):
        return [Part(Kind.SPEECH, at, f"{part.tool_name}\n{part.args_as_json_str()}", pinned=bool(part.tool_kind))]
    if isinstance(part, native.NativeToolReturnPart):
        return [Part(Kind.SPEECH, at, part.model_response_str(), pinned=bool(part.tool_kind))]
    return [Part(Kind.SPEECH, at, _text_of(part), pinned=True)]


def _changed(part: Any, at: int, changes: dict[Any, Change]) -> Any:
    """None where it is removed."""
    if isinstance(part, native.UserPromptPart):
        return _changed_prompt(part, {slot[1]: each for slot, each in changes.items() if _is_within(slot, at)})
    change = changes.get(at)
    if change is None or change.remove:
        return None if change else part
    if change.text is None or isinstance(
        part, native.FilePart | native.NativeToolCallPart | native.NativeToolReturnPart
    ):
        return part
    return replace(part, content=change.text)


def _is_within(slot: Any, at: int) -> bool:
    return isinstance(slot, tuple) and slot[0] == at


def _changed_prompt(part: native.UserPromptPart, changes: dict[int, Change]) -> native.UserPromptPart | None:
    if not changes:
        return part
    items = enumerate([part.content] if isinstance(part.content, str) else part.content)
    kept = [changes.get(n, Change()).text or item for n, item in items if not changes.get(n, Change()).remove]
    return replace(part, content=kept) if any(not isinstance(item, native.CachePoint) for item in kept) else None


def _attachment(file: native.BinaryContent) -> Attachment:
    return sized(file.media_type, file.base64)


def _link(file: Any) -> str:
    return str(getattr(file, "url", None) or file.file_id)


def _text_of(part: Any) -> str:
    texts = (getattr(part, key, None) for key in ("content", "summary", "transcript"))
    return next((text for text in texts if isinstance(text, str)), "")


FORMAT = PydanticAIFormat()
