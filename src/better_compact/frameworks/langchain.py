"""Compaction and recall for LangChain's `create_agent`. Needs the extra: pip install 'better-compact[langchain]'."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from better_compact.core.policy import HostState
from better_compact.engine.compactor import options_from
from better_compact.errors import Warnings
from better_compact.store.folder import FolderStore

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain.tools import ToolRuntime
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import AnyMessage, HumanMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise ImportError("The middleware needs LangChain: pip install -U 'better-compact[langchain]'") from error
import json

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.core.policy import TOOL_WAY_BACK, Preset, Reason
from better_compact.core.text import ref_of, to_bytes
from better_compact.core.tokens import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.session import Session, Sessions
from better_compact.formats import blocks
from better_compact.formats.anthropic import assistant_part, sealed_reasoning, user_part
from better_compact.formats.base import Format, Message, Patches, without
from better_compact.formats.blocks import Block
from better_compact.formats.models import window_of
from better_compact.formats.openai_chat import RAW_INPUT
from better_compact.formats.tools import looks_failed
from better_compact.store import BRANCH_MARK, Store
from better_compact.summaries.exchange import Transport
from better_compact.summaries.summarizer import Summarizer, as_summarizer

_PLACE = "place"
_log = logging.getLogger("better_compact")

FIELDS = ("content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status", "additional_kwargs")

_CALL_BLOCKS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call"})
"""Each repeats one of `tool_calls`."""


class BetterCompactMiddleware(AgentMiddleware[Any, Any]):
    """Compacts what is sent to the model, and adds the `recall` tool. The agent's state keeps every message.

    A failure to compact never fails the agent: it is logged once, and the last valid plan is used, or none.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        preset: str | Preset = "auto",
        cache_ttl: float | None = None,
        home: str | os.PathLike[str] | None = None,
        summarizer: Summarizer | Transport | None = None,
    ) -> None:
        """The options are those of `Compactor`. Without a `window`, that of each request's model is used."""
        super().__init__()
        self._options, self._window = options_from(window, preset, cache_ttl), window
        self._store, self._summarizer = FolderStore(home), as_summarizer(summarizer)
        self._sessions, self._warnings = Sessions[Session](), Warnings()
        self.tools = [_recall_tool(self._store)]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        outgoing = self._prepared(request)
        try:
            response = handler(outgoing)
        except ContextOverflowError:
            deeper = self._prepared(request, Reason.OVERFLOW)
            if deeper.messages == outgoing.messages:
                raise
            response = handler(deeper)
        return self._observed(request, response)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        outgoing = await asyncio.to_thread(self._prepared, request)
        try:
            response = await handler(outgoing)
        except ContextOverflowError:
            deeper = await asyncio.to_thread(self._prepared, request, Reason.OVERFLOW)
            if deeper.messages == outgoing.messages:
                raise
            response = await handler(deeper)
        return self._observed(request, response)

    def _prepared(self, request: ModelRequest[Any], reason: Reason | None = None) -> ModelRequest[Any]:
        outgoing, told = request, tuple[str, ...]()
        with self._warnings.surviving():
            session = self._session(request)
            with session.lock:
                session.update([_fields_of(at, message) for at, message in enumerate(request.messages)])
                with self._warnings.surviving():
                    told = session.prepare(self._state(request), reason).report.warnings
                outgoing = request.override(messages=_patched(request.messages, session.patches()))
        for warning in (*told, *self._warnings.take()):
            _log.warning(warning)
        return outgoing

    def _observed(self, request: ModelRequest[Any], response: ModelResponse[Any]) -> ModelResponse[Any]:
        with self._warnings.surviving():
            counts = (getattr(message, "usage_metadata", None) for message in response.result)
            self._session(request).observe(next((each["input_tokens"] for each in counts if each), None))
        return response

    def _state(self, request: ModelRequest[Any]) -> HostState:
        names = (getattr(request.model, key, None) for key in ("model_name", "model", "model_id"))
        model = next((name for name in names if isinstance(name, str)), None)
        profile = getattr(request.model, "profile", None) or {}
        tools = [convert_to_openai_tool(tool) if isinstance(tool, BaseTool) else tool for tool in request.tools]
        return HostState(
            window=self._window or profile.get("max_input_tokens") or window_of(model),
            model=model,
            now=time.time(),
            overhead=overhead_tokens(request.system_prompt, tools),
            way_back=TOOL_WAY_BACK,
        )

    def _session(self, request: ModelRequest[Any]) -> Session:
        id = _session_of(request.runtime, request.state.get("messages") or request.messages)
        shared: dict[str, Any] = {"options": self._options, "summarizer": self._summarizer, "warnings": self._warnings}
        return self._sessions.get(id, lambda: Session(self._store, id, FORMAT, **shared))


def _session_of(runtime: Any, messages: Sequence[AnyMessage]) -> str:
    """A subagent shares its parent's thread, and an agent with no checkpointer has none. Each has a first message."""
    thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None) or "langchain"
    opening = "".join(message.id or message.text for message in messages[:1])
    return f"{thread}{BRANCH_MARK}{ref_of(to_bytes(opening)).removeprefix('bc:')}"


def _fields_of(place: int, message: AnyMessage) -> Message:
    return {_PLACE: place, "role": message.type, **{key: value for key, value in message if key in FIELDS}}


def _patched(messages: Sequence[AnyMessage], patches: Patches) -> list[AnyMessage]:
    def revived(fields: Message) -> AnyMessage:
        if _PLACE not in fields:
            return HumanMessage(fields["content"])
        changed: Message = {key: fields[key] for key in ("content", "tool_calls") if key in fields}
        return messages[fields[_PLACE]].model_copy(update=changed)

    return [new for at, old in enumerate(messages) for new in (map(revived, patches[at]) if at in patches else [old])]


def _recall_tool(store: Store) -> BaseTool:
    def run(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        session = _session_of(runtime, runtime.state["messages"])
        return recall.answer_tool_call(store, arguments, session=session)[0]

    return StructuredTool(
        name=recall.TOOL_NAME, description=recall.TOOL_DESCRIPTION, args_schema=recall.TOOL_PARAMETERS, func=run
    )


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
