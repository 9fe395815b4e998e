"""Hangs the turns that came after a compaction on the lines that were there before it."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile

from better_compact.files.claude_code.tree import Tree, is_boundary, is_node
from better_compact.formats.base import Message
from better_compact.formats.claude_code.marks import BOUNDARY, mark_of
from better_compact.formats.claude_code.rebuilt import is_rebuilt
from better_compact.history.parts import NOTICE_OPENING
from better_compact.history.text import to_bytes

_UUID = re.compile(rb'(?<!\\)"([0-9a-f-]{36})"')


def copied_block(tree: Tree, boundary: int, stop: int) -> list[int]:
    """A boundary and what its compaction wrote behind it, if that is copies of earlier lines. Else empty."""
    entries = tree.entries
    behind = [at for at in range(boundary, stop) if is_node(entries[at]) and entries[at]["uuid"] in tree.line_of]
    last = max((at for at in behind if "copyOf" in entries[at]), default=-1)
    # Our plugin's block can end in lines that the host rebuilt, or hold nothing else.
    rebuilt = list(takewhile(lambda at: is_rebuilt(entries[at]), (at for at in behind if at > max(last, boundary))))
    return [at for at in behind if at <= max(rebuilt, default=last)]


def our_blocks(tree: Tree) -> list[list[int]]:
    """Those that we wrote, or that the host wrote for our plugin."""
    entries = tree.entries
    starts = [at for at in sorted(tree.nodes) if is_boundary(entries[at])]
    blocks = (copied_block(tree, start, stop) for start, stop in zip(starts, [*starts[1:], len(entries)], strict=False))
    return [block for block in blocks if any(_is_ours(entries[at]) for at in block)]


def stand_ins(tree: Tree, gone: Collection[int]) -> dict[bytes, bytes]:
    """For each line that is going, the uuid that a later line must name in its place."""
    entries, names = tree.entries, dict[str, str]()
    for at in sorted(gone):
        entry = entries[at]
        parent = tree.before_boundary(at) if is_boundary(entry) else tree.parents[at]
        if older := entry.get("copyOf") or (parent is not None and entries[parent]["uuid"]):
            names[entry["uuid"]] = names.get(older) or older
    # What follows a whole block follows all that its boundary ended, whichever line was copied last.
    for block in our_blocks(tree):
        if block[0] in gone and (ended := tree.before_boundary(block[0])) is not None:
            names[entries[block[-1]]["uuid"]] = names.get(entries[ended]["uuid"]) or entries[ended]["uuid"]
    return {to_bytes(name): to_bytes(older) for name, older in names.items()}


def renamed(lines: Iterable[bytes], names: dict[bytes, bytes]) -> list[bytes]:
    """In their bytes, so that nothing else about a line changes."""
    return [_UUID.sub(lambda found: b'"%s"' % names.get(found[1], found[1]), line) for line in lines]


def _is_ours(entry: Message) -> bool:
    if entry["type"] != "user" or "copyOf" in entry:
        return mark_of(entry).get("role") == BOUNDARY
    content = entry["message"]["content"]
    texts = [content] if isinstance(content, str) else [block.get("text", "") for block in content]
    return any(text.startswith(NOTICE_OPENING) for text in texts)
