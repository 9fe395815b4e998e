"""Reads a block of reasoning with its provider's notes, which both versions of OpenCode keep alike."""

from collections.abc import Mapping
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.formats.anthropic import reasoning_part
from better_compact.formats.attachments import sealed_reasoning
from better_compact.formats.blocks import text_of

_SEALED_KEYS = ("reasoningEncryptedContent", "redactedData")
_TYING_KEYS = ("itemId", "reasoningOpaque", "reasoningEncryptedContent")


def reasoning_with(slot: object, text: str, notes_by_provider: Mapping[str, Any] | None) -> Part:
    notes = [each for each in (notes_by_provider or {}).values() if isinstance(each, dict)]
    sealed = [sealed_reasoning(text_of(each, key)) for each in notes for key in _SEALED_KEYS if each.get(key)]
    bound = any(each.get(key) for each in notes for key in _TYING_KEYS)
    if sealed:
        return Part(Kind.REASONING, slot, text, tuple(sealed), bound=bound)
    seal = next((each[key] for each in notes for key in ("signature", *_TYING_KEYS) if each.get(key)), None)
    return reasoning_part(slot, text, seal, bound=bound)
