"""Splits a prompt's tokens into cache reads and writes. Nothing expires by itself, and no prompt is too short."""

from .request import Block, Json, Request, as_parts, prefix_hashes

LOOK_BACK = 20


def markers(block: Block) -> list[Json]:
    nested = as_parts(block.raw.get("content")) if block.kind == "result" else []
    return [part["cache_control"] for part in [*nested, block.raw] if part.get("cache_control")]


class PromptCache:
    def __init__(self) -> None:
        self._entries: set[tuple[str, str]] = set()

    def clear(self) -> None:
        self._entries.clear()

    def use(self, request: Request) -> tuple[int, int]:
        """Return the tokens read and written, and keep the new entries."""
        blocks = request.blocks
        keys = [(request.body.get("model", ""), prefix) for prefix in prefix_hashes(blocks)]
        if request.protocol == "anthropic":
            stored = [index for index, block in enumerate(blocks) if markers(block)]
            if request.body.get("cache_control"):
                stored.append(len(blocks) - 1)
            searched = [index for end in stored for index in _look_back(blocks, end)]
        elif "claude" in request.body.get("model", "") and b'"cache_control"' not in request.raw:
            stored = searched = []
        else:
            stored = searched = list(range(len(blocks)))
        hit = max((index + 1 for index in searched if keys[index] in self._entries), default=0)
        end = max(stored, default=-1) + 1
        self._entries.update(keys[index] for index in stored)
        return sum(block.tokens for block in blocks[:hit]), sum(block.tokens for block in blocks[hit:end])


def _look_back(blocks: list[Block], end: int) -> range:
    """The blocks that a marker can find an entry at. A run of calls, or of results, is one position."""
    start, positions = end, 1
    while start > 0 and positions < LOOK_BACK:
        in_run = blocks[start].kind == blocks[start - 1].kind and blocks[start].kind in ("call", "result")
        positions += not in_run
        start -= 1
    return range(start, end + 1)
