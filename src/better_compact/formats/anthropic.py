"""The `messages` of Anthropic's Messages API."""

from collections.abc import Sequence

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.formats import blocks
from better_compact.formats.base import Format, Message, Patches, without
from better_compact.formats.blocks import Block, assistant_text_part, text_of, user_text_part

_SERVER_TOOL_BLOCKS = frozenset({"server_tool_use", "web_search_tool_result", "web_fetch_tool_result"})


class AnthropicFormat(Format):
    name = "anthropic"
    joins_replies = True
    unique_call_ids = True
    repairs = True

    def parts(self, message: Message) -> Sequence[Part]:
        role = message["role"]
        if role not in ("user", "assistant", "system", "developer") or "tool_calls" in message:
            raise ValueError(f"unexpected {role!r} message")
        content = blocks.blocks_of(message["content"])
        if role in ("system", "developer"):
            return [Part(Kind.SYSTEM, 0, blocks.flatten(content)[0])]
        read = assistant_part if role == "assistant" else user_part
        return [read(block, slot) for slot, block in enumerate(content)] or [Part(Kind.BLANK)]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        return {**message, "content": blocks.rewrite_blocks(message["content"], changes, edit_block)}

    def note(self, note: Note, beside: Message) -> Message:
        return {"role": "user", "content": [{"type": "text", "text": note.text}]}

    def answer(self, answer: Answer, call: Message) -> Message:
        result = {"type": "tool_result", "tool_use_id": answer.call_id, "content": answer.text, "is_error": True}
        return {"role": "user", "content": [result]}

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        blocks.carry_cache_markers(messages, patches)


def assistant_part(block: Block, slot: int) -> Part:
    match block["type"]:
        case "text":
            return assistant_text_part(text_of(block), slot)
        case "thinking":
            return Part(Kind.REASONING, slot, text_of(block, "thinking"))
        case "redacted_thinking":
            return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(text_of(block, "data")),))
        case "tool_use":
            arguments = block["input"]
            if not isinstance(arguments, dict):
                raise TypeError("a call's input must be an object")
            return Part(Kind.CALL, slot, call_id=text_of(block, "id"), name=text_of(block, "name"), arguments=arguments)
    return Part(Kind.SPEECH, slot, blocks.unknown_text(block), pinned=block["type"] not in _SERVER_TOOL_BLOCKS)


def user_part(block: Block, slot: int) -> Part:
    if block["type"] in blocks.TEXT_TYPES:
        return user_text_part(text_of(block), slot)
    if block["type"] == "tool_result":
        content = block.get("content")
        text, attachments = blocks.flatten(content)
        # Without its reference a deferred tool is unloaded.
        loads_tools = isinstance(content, list) and any(inner.get("type") == "tool_reference" for inner in content)
        failed = bool(block.get("is_error"))
        return Part(
            Kind.RESULT, slot, text, attachments, text_of(block, "tool_use_id"), failed=failed, pinned=loads_tools
        )
    if attachment := blocks.attachment_of(block):
        return Part(Kind.EVENT, slot, attachments=(attachment,))
    if block["type"] == "input_audio":
        # The person's spoken words, so they stay.
        return Part(Kind.SYSTEM, slot, attachments=(Attachment("audio/*", text_of(block["input_audio"], "data")),))
    return Part(Kind.SYSTEM, slot, blocks.unknown_text(block))


def sealed_reasoning(data: str) -> Attachment:
    """Encrypted reasoning. It is billed as the text inside, which takes about a token to six characters."""
    return Attachment("application/x-encrypted-reasoning", data, tokens=len(data) // 6)


def edit_block(block: Block, change: Change) -> Block:
    match block["type"]:
        case "tool_use":
            return {**block, "id": change.call_id or block["id"], "input": without(block["input"], change.omit)}
        case "tool_result":
            result = {**block, "tool_use_id": change.call_id or block["tool_use_id"]}
            if change.text is not None:
                result["content"] = blocks.replaced_content(block.get("content"), change.text)
            return result
    return block if change.text is None else blocks.replaced_text(block, change.text)


FORMAT = AnthropicFormat()
