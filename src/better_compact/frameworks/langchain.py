"""Compaction and recall for LangChain's `create_agent`. Needs the extra: pip install 'better-compact[langchain]'."""

import json
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.engine import recall
from better_compact.formats import Format, Message, Patches, blocks, without
from better_compact.formats.anthropic import assistant_part, user_part
from better_compact.formats.blocks import Block, sealed_reasoning
from better_compact.formats.openai_chat import RAW_INPUT
from better_compact.formats.tools import looks_failed
from better_compact.frameworks import Integration, ModelCall, branch_of

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.tools import ToolRuntime
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import AnyMessage, HumanMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise ImportError("The middleware needs LangChain: pip install -U 'better-compact[langchain]'") from error

_PLACE = "place"

FIELDS = ("content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status", "additional_kwargs")

_CALL_BLOCKS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call"})
"""Each repeats one of `tool_calls`."""


class BetterCompactMiddleware(Integration, AgentMiddleware[Any, Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The agent's state keeps every message.

    It takes the arguments of `Compactor`.
    """

    @cached_property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            return self._answer(_session_of(runtime, runtime.state["messages"]), arguments)[0]

        schema = recall.TOOL_PARAMETERS
        return [
            StructuredTool(name=recall.TOOL_NAME, description=recall.TOOL_DESCRIPTION, args_schema=schema, func=run)
        ]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        call = _call_of(request)
        patches = self._patches(call)
        try:
            response = handler(_patched(request, patches))
        except ContextOverflowError as error:
            if (deeper := self._deeper_patches(call, patches, error)) is None:
                raise
            response = handler(_patched(request, deeper))
        self._observe(call.session, FORMAT, _input_tokens(response))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        call = _call_of(request)
        patches = await self._off_the_loop(self._patches, call)
        try:
            response = await handler(_patched(request, patches))
        except ContextOverflowError as error:
            if (deeper := await self._off_the_loop(self._deeper_patches, call, patches, error)) is None:
                raise
            response = await handler(_patched(request, deeper))
        await self._off_the_loop(self._observe, call.session, FORMAT, _input_tokens(response))
        return response


def _call_of(request: ModelRequest[Any]) -> ModelCall:
    names = (getattr(request.model, key, None) for key in ("model_name", "model", "model_id"))
    tools = [convert_to_openai_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools]
    return ModelCall(
        session=_session_of(request.runtime, request.state.get("messages") or request.messages),
        format=FORMAT,
        messages=[_fields_of(at, message) for at, message in enumerate(request.messages)],
        model=next((name for name in names if isinstance(name, str)), None),
        window=(getattr(request.model, "profile", None) or {}).get("max_input_tokens"),
        overhead=(request.system_prompt, tools),
    )


def _session_of(runtime: Any, messages: Sequence[AnyMessage]) -> str:
    """An agent with no checkpointer has no thread, but its first message has an id."""
    thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None) or "langchain"
    return branch_of(thread, "".join(message.id or message.text for message in messages[:1]))


def _input_tokens(response: ModelResponse[Any]) -> int | None:
    counts = (getattr(message, "usage_metadata", None) for message in response.result)
    return next((each["input_tokens"] for each in counts if each), None)


def _fields_of(place: int, message: AnyMessage) -> Message:
    return {_PLACE: place, "role": message.type, **{key: value for key, value in message if key in FIELDS}}


def _patched(request: ModelRequest[Any], patches: Patches) -> ModelRequest[Any]:
    def revived(fields: Message) -> AnyMessage:
        if _PLACE not in fields:
            return HumanMessage(fields["content"])
        changed: Message = {key: fields[key] for key in ("content", "tool_calls") if key in fields}
        return request.messages[fields[_PLACE]].model_copy(update=changed)

    outgoing = (map(revived, patches[at]) if at in patches else [old] for at, old in enumerate(request.messages))
    return request.override(messages=[message for messages in outgoing for message in messages])


# LangChain's messages, as dictionaries of `FIELDS` with their type as `role`. They hold providers' blocks too.


class LangChainFormat(Format):
    name = "langchain"

    def parts(self, message: Message) -> Sequence[Part]:
        content = _blocks_in(message["content"])
        if message["role"] == "tool":
            text, attachments = blocks.flatten(content)
            failed = message.get("status") == "error" or looks_failed(text)
            return [Part(Kind.RESULT, None, text, attachments, message["tool_call_id"], failed=failed)]
        if message["role"] == "human":
            parts = [user_part(block, slot) for slot, block in enumerate(content)]
        elif message["role"] in ("ai", "AIMessageChunk"):
            parts = _reply_parts(message, content)
        else:
            parts = [Part(Kind.SYSTEM, None, blocks.flatten(content)[0])]
        # The provider's adapter drops blank text.
        return [part for part in parts if part.kind is not Kind.BLANK]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        content = message["content"]
        if message["role"] == "tool":
            text = changes[0][1].text or ""
            return {**message, "content": blocks.replaced_content(_with_text_blocks(content), text)}
        if in_content := [(part, change) for part, change in changes if isinstance(part.slot, int)]:
            content = blocks.rewrite_blocks(_with_text_blocks(content), in_content, _edit_block) or ""
        omitted = {part.call_id: change.omit for part, change in changes if change.omit}
        if not omitted:
            return {**message, "content": content}
        calls = [{**call, "args": without(call["args"], omitted.get(call["id"], ()))} for call in message["tool_calls"]]
        arguments = {call["id"]: call["args"] for call in calls if call["id"] in omitted}
        if isinstance(content, list):
            content = [_with_arguments(block, arguments) for block in content]
        return {**message, "content": content, "tool_calls": calls}

    def note(self, note: Note, beside: Message) -> Message:
        return {"role": "human", "content": note.text}

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        blocks.carry_cache_markers(messages, patches)


def _with_text_blocks(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]


def _blocks_in(content: Any) -> list[Block]:
    """With embedded bytes in a spelling that `blocks` knows."""
    return [
        {"type": "file", "url": f"data:{block.get('mime_type')};base64,{block['base64']}"}
        if "base64" in block
        else {"type": "unknown", **block}
        for block in blocks.blocks_of(_with_text_blocks(content))
    ]


def _reply_parts(message: Message, content: list[Block]) -> list[Part]:
    thought = (message.get("additional_kwargs") or {}).get("reasoning_content")
    parts = [Part(Kind.REASONING, None, thought, bound=True)] if thought and isinstance(thought, str) else []
    parts += [_reply_part(block, slot) for slot, block in enumerate(content) if block["type"] not in _CALL_BLOCKS]
    for call in message.get("tool_calls") or ():
        parts.append(Part(Kind.CALL, call_id=call["id"] or "", name=call["name"], arguments=call["args"]))
    for call in message.get("invalid_tool_calls") or ():
        arguments = {RAW_INPUT: call["args"]}
        parts.append(
            Part(Kind.CALL, call_id=call["id"] or "", name=call["name"] or "", arguments=arguments, pinned=True)
        )
    return parts


def _reply_part(block: Block, slot: int) -> Part:
    if block["type"] != "reasoning":
        return assistant_part(block, slot)
    text = block.get("reasoning") or "\n".join(each["text"] for each in block.get("summary") or ())
    sealed = block.get("encrypted_content") or (block.get("extras") or {}).get("encrypted_content")
    # OpenAI's reasoning has an id, and the calls that follow it are refused without it.
    return Part(Kind.REASONING, slot, text, (sealed_reasoning(sealed),) if sealed else (), bound="id" in block)


def _edit_block(block: Block, change: Change) -> Block:
    return block if change.text is None else blocks.replaced_text(block, change.text)


def _with_arguments(block: Any, arguments: dict[str, dict[str, Any]]) -> Any:
    if not (isinstance(block, dict) and block.get("type") in _CALL_BLOCKS):
        return block
    kept = arguments.get(block.get("call_id") or block.get("id") or "")
    if kept is None:
        return block
    fields = {
        "args": kept,
        "input": "" if block["type"] == "custom_tool_call" else kept,
        "arguments": json.dumps(kept, ensure_ascii=False),
    }
    return without(block, ["partial_json"]) | {key: value for key, value in fields.items() if key in block}


FORMAT = LangChainFormat()
