"""The `messages` of Anthropic's Messages API."""

from collections.abc import Sequence

from msgspec.structs import replace

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.rules import PAIRED_CALLS, Rule
from better_compact.formats import Format, Message, Patches, authorship, blocks, without
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import Block, assistant_text_part, text_of
from better_compact.formats.cache_markers import carry_cache_markers

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_LOADS_TOOLS = "tool_search_tool"


class AnthropicFormat(Format):
    name = "anthropic"
    joins_replies = True
    rules = PAIRED_CALLS | Rule.UNIQUE_CALL_IDS
    is_wire = True

    def parts(self, message: Message) -> Sequence[Part]:
        role = message["role"]
        if role not in ("user", "assistant", "system", "developer") or "tool_calls" in message:
            raise ValueError(f"unexpected {role!r} message")
        content = blocks.blocks_of(message["content"])
        if role in ("system", "developer"):
            return [_system_part(message, content)]
        read = assistant_part if role == "assistant" else user_part
        return authorship.in_company([read(block, slot) for slot, block in enumerate(content)]) or [Part(Kind.BLANK)]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        if changes[0][0].leads_reply:
            return {**message, "content": blocks.replaced_content(message["content"], changes[0][1].text or "")}
        content = blocks.rewrite_blocks(message["content"], changes, edit_block)
        if isinstance(content, list) and any(part.served and change.remove for part, change in changes):
            # A citation is refused without the search result that it points into.
            content = [without(block, ["citations"]) for block in content]
        return {**message, "content": content}

    def note(self, note: Note, beside: Message) -> Message:
        return {"role": "user", "content": [{"type": "text", "text": note.text}]}

    def answer(self, answer: Answer, call: Message) -> Message:
        result = {"type": "tool_result", "tool_use_id": answer.call_id, "content": answer.text, "is_error": True}
        return {"role": "user", "content": [result]}

    def join(self, messages: Sequence[Message]) -> Message:
        if messages[0]["role"] == "user":
            return joined(messages)
        # The newest alone may still be shown, and the last copy of each block says it all.
        shown = [each for each in messages[:-1] if not _is_passing(each)] + [messages[-1]]
        message = joined(shown)
        message["content"] = list({blocks.unknown_text(block): block for block in message["content"]}.values())
        if settings := {key: value for each in messages for key, value in (each.get("output_config") or {}).items()}:
            message["output_config"] = settings
        return without(message, ["clear_at"]) if len(shown) > 1 else message

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        carry_cache_markers(messages, patches)


def joined(messages: Sequence[Message], text_type: str = "text") -> Message:
    """Without cache markers: `finish` carries each to its nearest block."""
    content = [block for each in messages for block in blocks.blocks_of(each["content"] or None, text_type)]
    fields = {key: value for each in messages for key, value in each.items()}
    return {**fields, "content": [without(block, blocks.CACHE_MARKERS) for block in content]}


def _is_passing(message: Message) -> bool:
    """Whether the model sees the system message for one turn only."""
    return message.get("clear_at") == "next_user_message"


def _system_part(message: Message, content: list[Block]) -> Part:
    """Reminders come every few steps, and only the newest matter. Any other system message is an instruction."""
    text = blocks.flatten(content)[0]
    part = Part(Kind.SYSTEM, 0, text, leads_reply=True)
    if not text.strip() or message.get("output_config") or any(block["type"] != "text" for block in content):
        return part
    topic = "passing" if _is_passing(message) else authorship.system_topic(part)
    return replace(part, kind=Kind.REMINDER, name=topic) if topic else part


def assistant_part(block: Block, slot: int) -> Part:
    match block["type"]:
        case "text":
            return assistant_text_part(text_of(block), slot)
        case "thinking":
            return reasoning_part(slot, text_of(block, "thinking"), block.get("signature"))
        case "redacted_thinking":
            return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(text_of(block, "data")),))
        case "tool_use":
            arguments = block["input"]
            if not isinstance(arguments, dict):
                raise TypeError("a call's input must be an object")
            call = Part(Kind.CALL, slot, call_id=text_of(block, "id"), name=text_of(block, "name"), arguments=arguments)
            # Code that runs on the server can call the client's tools.
            return replace(call, tie=str(block["caller"].get("tool_id", ""))) if block.get("caller") else call
        case "compaction" if block.get("content"):
            return Part(Kind.SPEECH, slot, text_of(block, "content"), pinned=True, checkpoint=True)
    kind, text = text_of(block, "type"), blocks.unknown_text(block)
    if kind not in _SERVER_CALLS and not kind.endswith("_tool_result"):
        return Part(Kind.SPEECH, slot, text, pinned=True)
    is_call = kind in _SERVER_CALLS
    tie, loads_tools = str(block.get("id" if is_call else "tool_use_id")), kind.startswith(_LOADS_TOOLS)
    return Part(Kind.SPEECH, slot, text, pinned=loads_tools, bound=True, served=True, tie=tie, awaits=is_call)


def reasoning_part(slot: object, text: str, seal: object, *, bound: bool = False) -> Part:
    """Where the text is omitted, its signature or id stands for it, so that each has a ref of its own."""
    signature = seal if isinstance(seal, str) else ""
    if text or not signature:
        remark = authorship.remark_in(text, signature)
        return Part(Kind.REASONING, slot, text, bound=bound, remark=remark, signature=signature)
    return Part(Kind.REASONING, slot, attachments=(sealed_reasoning(signature),), bound=bound, signature=signature)


def user_part(block: Block, slot: int) -> Part:
    if block["type"] in blocks.TEXT_TYPES:
        return authorship.prompt(text_of(block), slot)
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


def edit_block(block: Block, change: Change) -> Block:
    match block["type"]:
        case "tool_use":
            return {**block, "id": change.call_id or block["id"]}
        case "tool_result":
            result = {**block, "tool_use_id": change.call_id or block["tool_use_id"]}
            if change.text is not None:
                result["content"] = blocks.replaced_content(block.get("content"), change.text)
            return result
    return block if change.text is None else blocks.replaced_text(block, change.text)


FORMAT = AnthropicFormat()
