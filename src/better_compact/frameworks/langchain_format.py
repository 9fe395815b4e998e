"""LangChain's messages, as dictionaries of `FIELDS` with their type as `role`. They hold providers' blocks too."""

from collections.abc import Sequence
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Change, Note
from better_compact.formats import Format, Message, Patches, authorship, blocks
from better_compact.formats.anthropic import assistant_part, user_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import Block
from better_compact.formats.cache_markers import carry_cache_markers
from better_compact.formats.openai_chat import RAW_INPUT
from better_compact.formats.tools import looks_failed

_HUMAN_DECISION = "hitl_interrupt_decision"
"""LangChain's mark on a result with which a person rejected a call, or answered it in the tool's place."""

FIELDS = ("content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status", "additional_kwargs")

_CALL_BLOCKS = frozenset({"tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call"})
"""Each repeats one of `tool_calls`."""


class LangChainFormat(Format):
    name = "langchain"

    def parts(self, message: Message) -> Sequence[Part]:
        content = _blocks_in(message["content"])
        if message["role"] == "tool":
            text, attachments = blocks.flatten(content)
            failed = message.get("status") == "error" or looks_failed(text)
            result = Part(Kind.RESULT, None, text, attachments, message["tool_call_id"], failed=failed)
            is_decision = (message.get("additional_kwargs") or {}).get("lc_source") == _HUMAN_DECISION
            return [authorship.from_person(result) if is_decision else result]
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
        return {**message, "content": content}

    def note(self, note: Note, beside: Message) -> Message:
        return {"role": "human", "content": note.text}

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        carry_cache_markers(messages, patches)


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
    signature = str(block.get("signature") or (block.get("extras") or {}).get("signature") or "")
    attachments, remark = (sealed_reasoning(sealed),) if sealed else (), authorship.remark_in(text, signature)
    # OpenAI's reasoning has an id, and the calls that follow it are refused without it.
    return Part(Kind.REASONING, slot, text, attachments, bound="id" in block, remark=remark, signature=signature)


def _edit_block(block: Block, change: Change) -> Block:
    return block if change.text is None else blocks.replaced_text(block, change.text)


FORMAT = LangChainFormat()
