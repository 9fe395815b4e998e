"""Hangs the turns that came after a compaction on the lines that were there before it."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path

from better_compact.core.markup import NOTICE_OPENING
from better_compact.core.text import to_bytes
from better_compact.files.source import Source
from better_compact.formats import Message
from better_compact.hosts.claude_code.own_lines import BOUNDARY, is_rebuilt, mark_of
from better_compact.hosts.claude_code.record import is_our_recall, quoted_in
from better_compact.hosts.claude_code.sessions import holds
from better_compact.hosts.claude_code.tree import Tree, ended_by, is_boundary, is_node

_UUID = re.compile(rb'(?<!\\)"([0-9a-f-]{36})"')


def copied_block(tree: Tree, boundary: int, stop: int) -> list[int]:
    """A boundary and what its compaction wrote behind it, if that repeats earlier lines. Else empty."""
    entries = tree.entries
    behind = [at for at in range(boundary, stop) if is_node(entries[at]) and entries[at]["uuid"] in tree.line_of]
    last = max((at for at in behind if "copyOf" in entries[at] or quoted_in(entries[at]) is not None), default=-1)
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


def lines_before(boundary: Message, path: Path) -> list[Message]:
    """The lines of another session that `boundary` ended. That session may since have been restored."""
    ends = ended_by(boundary)
    if not holds(path, ends[0]):
        return []
    nodes = list(takewhile(lambda entry: entry["uuid"] != boundary["uuid"], filter(is_node, Source.read(path).entries)))
    stops = (at + 1 for uuid in ends for at, entry in enumerate(nodes) if entry["uuid"] == uuid)
    return nodes[: next(stops, 0)]


def _is_ours(entry: Message) -> bool:
    if entry["type"] != "user" or "copyOf" in entry:
        return mark_of(entry).get("role") == BOUNDARY
    content = entry["message"]["content"]
    texts = [content] if isinstance(content, str) else [block.get("text", "") for block in content]
    return (
        quoted_in(entry) is not None or is_our_recall(entry) or any(text.startswith(NOTICE_OPENING) for text in texts)
    )
