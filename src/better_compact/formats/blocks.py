"""Helpers for formats whose messages hold a string or a list of typed content blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change
from better_compact.core.text import readable
from better_compact.formats.attachments import sized

Block = dict[str, Any]
TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def blocks_of(content: Any, text_type: str = "text") -> list[Block]:
    if isinstance(content, str):
        return [{"type": text_type, "text": content}]
    if content is None or isinstance(content, list):
        return content or []
    raise TypeError("content must be a string or a list")


def text_of(block: Block, key: str = "text") -> str:
    text = block[key]
    if not isinstance(text, str):
        raise TypeError(f"{key} must be a string")
    return text


def markers_of(block: Block) -> Block:
    return {key: block[key] for key in CACHE_MARKERS if block.get(key)}


def unknown_text(block: Block) -> str:
    return readable({key: value for key, value in block.items() if key not in CACHE_MARKERS})


def attachment_of(block: Block) -> Attachment | None:
    """The embedded bytes of a picture or document, in any provider's spelling."""
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") == "base64":
        return sized(text_of(source, "media_type"), text_of(source, "data"))
    if block.get("type") == "image" and "mimeType" in block:
        return Attachment(text_of(block, "mimeType"), text_of(block, "data"))
    holder = block.get("image_url") or block.get("file") or block
    url = holder.get("url") or holder.get("file_data") if isinstance(holder, dict) else holder
    if isinstance(url, str) and url.startswith("data:") and ";base64," in url:
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
        return sized(media_type, data)
    return None


def flatten(content: Any) -> tuple[str, tuple[Attachment, ...]]:
    """The text and the attachments of a tool result."""
    if isinstance(content, str):
        return content, ()
    texts, attachments = [], []
    for block in blocks_of(content):
        if block.get("type") in TEXT_TYPES:
            texts.append(text_of(block))
        elif attachment := attachment_of(block):
            attachments.append(attachment)
        else:
            texts.append(unknown_text(block))
    return "\n".join(texts), tuple(attachments)


def replaced_text(block: Block, text: str, text_type: str = "text") -> Block:
    if block.get("type") in TEXT_TYPES:
        return {**block, "text": text}
    return {"type": text_type, "text": text, **markers_of(block)}


def replaced_content(content: Any, text: str, text_type: str = "text") -> str | list[Block]:
    """A result's new content, in the shape that the old had, with its last cache marker."""
    if not isinstance(content, list):
        return text
    markers = next(filter(None, map(markers_of, reversed(content))), {})
    return [{"type": text_type, "text": text, **markers}]


def rewrite_blocks(
    content: Any, changes: Sequence[tuple[Part, Change]], edit: Callable[[Block, Change], Block]
) -> str | list[Block] | None:
    """Apply changes whose parts have a block index as their slot. A string stays a string."""
    by_slot = {part.slot: change for part, change in changes}
    blocks = [
        edit(block, by_slot[slot]) if slot in by_slot else block
        for slot, block in enumerate(blocks_of(content))
        if slot not in by_slot or not by_slot[slot].remove
    ]
    if isinstance(content, list):
        return blocks
    return text_of(blocks[0]) if blocks else None


def assistant_text_part(text: str, slot: Any) -> Part:
    return Part(Kind.SPEECH, slot, text) if text.strip() else Part(Kind.BLANK, slot)
