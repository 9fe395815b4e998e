"""Keeps a request's cache markers when the blocks that held them are removed."""

from collections.abc import Iterator, Sequence

from better_compact.formats import Message, Patches
from better_compact.formats.blocks import Block, blocks_of, markers_of

_UNMARKABLE = frozenset({"thinking", "redacted_thinking"})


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
