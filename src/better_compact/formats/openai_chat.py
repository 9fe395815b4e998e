"""The `messages` of OpenAI's chat completions, and of the servers that imitate it."""

import json
from collections.abc import Sequence
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Answer, Change, Note
from better_compact.core.rules import PAIRED_CALLS, Rule
from better_compact.core.text import readable
from better_compact.formats import Format, Message, Patches, authorship, blocks, without
from better_compact.formats.anthropic import edit_block, joined, user_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import assistant_text_part
from better_compact.formats.cache_markers import carry_cache_markers
from better_compact.formats.tools import looks_failed

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_SEALS = ("data", "signature")

RAW_INPUT = "input"
"""The name given to arguments that are not a JSON object."""


class OpenAIChatFormat(Format):
    name = "openai-chat"
    rules = PAIRED_CALLS | Rule.UNIQUE_CALL_IDS
    is_wire = True

    def parts(self, message: Message) -> Sequence[Part]:
        if message["role"] == "tool":
            text, attachments = blocks.flatten(message.get("content"))
            # SWE-agent's records have a list of one id.
            named = {"tool_call_id": message["tool_call_ids"][0]} if message.get("tool_call_ids") else {}
            call_id = blocks.text_of(named | message, "tool_call_id")
            return [Part(Kind.RESULT, None, text, attachments, call_id, failed=looks_failed(text))]
        if message["role"] == "function":
            return [Part(Kind.SYSTEM, None, readable(message))]
        calls = [_call_part(call, position) for position, call in enumerate(message.get("tool_calls") or ())]
        # Beside calls, an empty string is how many clients say "no text".
        content = [] if calls and message.get("content") == "" else content_parts(message)
        others = [
            Part(Kind.SPEECH, key, readable({key: message[key]}), pinned=key != "refusal")
            for key in ("refusal", "function_call", "audio")
            if message.get(key)
        ]
        if not (calls or others or any(part.kind is not Kind.BLANK for part in content)):
            return content or [Part(Kind.BLANK)]
        return [*_reasoning_parts(message, beside_calls=bool(calls)), *content, *others, *calls]

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        if message["role"] == "tool":
            ((_, change),) = changes
            result = {**message, "tool_call_id": change.call_id} if change.call_id else dict(message)
            if change.text is not None:
                result["content"] = blocks.replaced_content(message.get("content"), change.text)
            return result
        rewritten = without(message, [part.slot for part, _ in changes if part.kind is Kind.REASONING])
        if in_content := [(part, change) for part, change in changes if isinstance(part.slot, int)]:
            rewritten["content"] = blocks.rewrite_blocks(message["content"], in_content, edit_block) or None
        if new_ids := {part.slot[1]: change.call_id for part, change in changes if change.call_id}:
            calls = enumerate(message["tool_calls"])
            rewritten["tool_calls"] = [{**call, "id": new_ids.get(at, call["id"])} for at, call in calls]
        return rewritten

    def note(self, note: Note, beside: Message) -> Message:
        return {"role": "user", "content": note.text}

    def answer(self, answer: Answer, call: Message) -> Message:
        return {"role": "tool", "tool_call_id": answer.call_id, "content": answer.text}

    def join(self, messages: Sequence[Message]) -> Message:
        return joined(messages)

    def finish(self, messages: Sequence[Message], patches: Patches) -> None:
        carry_cache_markers(messages, patches)


def _reasoning_parts(message: Message, *, beside_calls: bool) -> list[Part]:
    """DeepSeek, under whatever name it is served, needs every reply's `reasoning_content`.

    Kimi refuses a call without its reasoning, and Gemini's signature can sit in the details.
    """
    return [
        _reasoning_part(key, message[key], key == "reasoning_content" or (beside_calls and key != "thinking_blocks"))
        for key in _REASONING_FIELDS
        if message.get(key)
    ]


def _reasoning_part(key: str, value: Any, bound: bool) -> Part:
    if not (isinstance(value, list) and all(isinstance(block, dict) for block in value)):
        return Part(Kind.REASONING, key, readable({key: value}), bound=bound)
    # Signatures and ciphertext are not billed as the random text that they look like.
    text = readable({key: [without(block, _SEALS) for block in value]})
    sealed = tuple(sealed_reasoning(str(block[seal])) for block in value for seal in _SEALS if block.get(seal))
    remarks = (
        authorship.remark_in(block.get("thinking") or block.get("text"), block.get("signature")) for block in value
    )
    signature = next((str(block["signature"]) for block in value if block.get("signature")), "")
    remark = "\n".join(filter(None, remarks))
    return Part(Kind.REASONING, key, text, sealed, bound=bound, remark=remark, signature=signature)


def _call_part(call: Message, position: int) -> Part:
    custom = "custom" in call
    body = call["custom" if custom else "function"]
    arguments = {RAW_INPUT: body["input"]} if custom else parse_arguments(body.get("arguments"))
    call_id, name = blocks.text_of(call, "id"), blocks.text_of(body, "name")
    return Part(Kind.CALL, ("tool_calls", position), call_id=call_id, name=name, arguments=arguments)


def content_parts(message: Message) -> Sequence[Part]:
    content = blocks.blocks_of(message.get("content"))
    match message["role"]:
        case "system" | "developer":
            return [Part(Kind.SYSTEM, 0, blocks.flatten(content)[0])]
        case "user":
            return authorship.in_company([_own_block(user_part(block, slot)) for slot, block in enumerate(content)])
        case "assistant":
            return [_assistant_part(block, slot) for slot, block in enumerate(content)]
    raise ValueError(f"unexpected {message['role']!r} message")


def _own_block(part: Part) -> Part:
    if part.kind is Kind.RESULT:
        raise ValueError("it holds an Anthropic tool_result block")
    return part


def _assistant_part(block: blocks.Block, slot: int) -> Part:
    if block["type"] in blocks.TEXT_TYPES:
        return assistant_text_part(blocks.text_of(block), slot)
    return Part(Kind.SPEECH, slot, blocks.unknown_text(block), pinned=block["type"] != "refusal")


def parse_arguments(encoded: Any) -> dict[str, Any]:
    """Models do emit broken JSON, and a request that holds it is still valid."""
    if isinstance(encoded, dict):
        return encoded
    try:
        arguments = json.loads(encoded or "{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {RAW_INPUT: encoded}


FORMAT = OpenAIChatFormat()
