"""Helpers for formats whose messages hold a string or a list of typed content blocks."""

import base64
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from better_compact.core.history import Attachment, Kind, Part
from better_compact.core.layout import Change
from better_compact.core.text import readable
from better_compact.formats import Message, Patches

# The sizes of content that is not text.

SEALED = "application/x-encrypted-reasoning"

_PAGE_TOKENS = 2_300
"""A page is billed as its text and as a picture."""
_USUAL_PAGE_BYTES = 50_000
_MOST_UNPACKED = 32 * 2**20
_PAGE = re.compile(rb"/Type\s{0,9}/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,500}?stream\r?\n", re.DOTALL)
_MOST_CHECKPOINT_TOKENS = 4_000


def sized(media_type: str, data: str) -> Attachment:
    if media_type != "application/pdf":
        return Attachment(media_type, data)
    pages = _pages_in(data)
    return Attachment(media_type, data, pages * _PAGE_TOKENS, pages)


def sealed_reasoning(data: str) -> Attachment:
    """Encrypted reasoning. It is billed as the text inside, which takes about a token to six characters."""
    return Attachment(SEALED, data, tokens=len(data) // 6)


def sealed_checkpoint(data: str) -> Attachment:
    """It is billed as a summary, however long its ciphertext. Reported usage corrects the guess."""
    return Attachment(SEALED, data, tokens=min(len(data) // 6, _MOST_CHECKPOINT_TOKENS))


def _pages_in(data: str) -> int:
    """Page objects lie in the open or, since PDF 1.5, in compressed streams. An encrypted file goes by its size."""
    try:
        pdf = base64.b64decode(data)
    except ValueError:
        pdf = b""
    pages, room = len(_PAGE.findall(pdf)), _MOST_UNPACKED
    starts = [found.end() for found in _OBJECT_STREAM.finditer(pdf)]
    for start, stop in zip(starts, [*starts[1:], len(pdf)], strict=False):
        with suppress(zlib.error):
            objects = zlib.decompressobj().decompress(pdf[start:stop], room) if room else b""
            pages, room = pages + len(_PAGE.findall(objects)), room - len(objects)
    return pages or len(pdf) // _USUAL_PAGE_BYTES + 1


# Reading and rewriting blocks.

Block = dict[str, Any]
TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_UNMARKABLE = frozenset({"thinking", "redacted_thinking"})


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


def carry_cache_markers(messages: Sequence[Message], patches: Patches, text_type: str = "text") -> None:
    """Move each marker whose block was removed to the nearest block that survives, an earlier one if possible."""
    for at in [at for at in patches if _may_be_marked(messages[at].get("content"))]:
        had = _markers_in([messages[at]])
        if len(_markers_in(patches[at])) >= len(had):
            continue
        for home, position, slot in _markable_blocks(messages, patches, at):
            outgoing = list(patches.get(home, [messages[home]]))
            blocks = list(blocks_of(outgoing[position]["content"], text_type))
            blocks[slot] = {**had[-1], **blocks[slot]}
            outgoing[position] = {**outgoing[position], "content": blocks}
            patches[home] = outgoing
            break


def _may_be_marked(content: object) -> bool:
    """Asked of every removed message on every request, and nearly always false."""
    for block in content if type(content) is list else ():
        if "cache_control" in block or "prompt_cache_breakpoint" in block or type(block.get("content")) is list:
            return True
    return False


def _markers_in(messages: Sequence[Message]) -> list[Block]:
    found = []
    for message in messages:
        content = message.get("content")
        for block in content if isinstance(content, list) else ():
            if "cache_control" in block or "prompt_cache_breakpoint" in block:
                found.append(markers_of(block))
            if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
                found += _markers_in([block])
    return found


def _markable_blocks(messages: Sequence[Message], patches: Patches, near: int) -> Iterator[tuple[int, int, int]]:
    for at in [*range(near, -1, -1), *range(near + 1, len(messages))]:
        for position, message in reversed(list(enumerate(patches.get(at, [messages[at]])))):
            if "role" in message:
                for slot, block in reversed(list(enumerate(blocks_of(message.get("content"))))):
                    if block.get("type") not in _UNMARKABLE:
                        yield at, position, slot


def assistant_text_part(text: str, slot: Any) -> Part:
    return Part(Kind.SPEECH, slot, text) if text.strip() else Part(Kind.BLANK, slot)
