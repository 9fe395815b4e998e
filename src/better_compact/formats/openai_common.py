"""What OpenAI's two APIs share: content parts, and arguments held as a string."""

import json
from collections.abc import Sequence
from typing import Any

from better_compact.formats import blocks
from better_compact.formats.anthropic import user_part
from better_compact.formats.base import Message, without
from better_compact.formats.user_text import assistant_text_part
from better_compact.history.parts import Kind, Part

RAW_INPUT = "input"
"""The name given to arguments that are not a JSON object."""


def content_parts(message: Message) -> list[Part]:
    content = blocks.blocks_of(message.get("content"))
    match message["role"]:
        case "system" | "developer":
            return [Part(Kind.SYSTEM, 0, blocks.flatten(content)[0])]
        case "user":
            return [_own_block(user_part(block, slot)) for slot, block in enumerate(content)]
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


def arguments_without(encoded: Any, omit: Sequence[str]) -> Any:
    if not omit:
        return encoded
    kept = without(parse_arguments(encoded), omit)
    return kept if isinstance(encoded, dict) else json.dumps(kept, ensure_ascii=False, separators=(",", ":"))
