"""JSON with comments and trailing commas, read with the place of each value so that edits can leave the rest alone."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from better_compact.errors import InvalidInput

DEEPEST = 100

_GAP = re.compile(r"(?:[\s\ufeff]++|//[^\r\n]*+|/\*.*?\*/)*+", re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}
_DECODER = json.JSONDecoder()


@dataclass
class Node:
    value: Any
    start: int
    end: int
    members: list["Member"] = field(default_factory=list)


@dataclass
class Member:
    key: str | None
    """None in an array."""
    start: int
    node: Node
    comma: int | None
    """Where the comma after it is."""


def loads(text: str) -> Any:
    root = parse(text)
    return root.value if root else {}


def parse(text: str) -> Node | None:
    """None where the text holds only space and comments."""
    start = _skip(text, 0)
    if start == len(text):
        return None
    root = _node(text, start, 0)
    if (rest := _skip(text, root.end)) < len(text):
        raise _fault(text, rest, "Expecting the end of the file")
    return root


def _node(text: str, start: int, depth: int) -> Node:
    closer = _CLOSERS.get(text[start : start + 1])
    if closer is None:
        return _scalar(text, start)
    if depth >= DEEPEST:
        raise _fault(text, start, f"Nested more than {DEEPEST} deep")
    members = list(_members(text, start, closer, depth))
    last = start + 1 if not members else members[-1].node.end if members[-1].comma is None else members[-1].comma + 1
    value = {each.key: each.node.value for each in members} if closer == "}" else [each.node.value for each in members]
    return Node(value, start, _skip(text, last) + 1, members)


def _members(text: str, opening: int, closer: str, depth: int) -> Iterator[Member]:
    at = _skip(text, opening + 1)
    while not text.startswith(closer, at):
        key, value_at = _key(text, at) if closer == "}" else (None, at)
        node = _node(text, value_at, depth + 1)
        after = _skip(text, node.end)
        if not text.startswith((",", closer), after):
            raise _fault(text, after, f"Expecting ',' or '{closer}'")
        comma = after if text[after] == "," else None
        yield Member(key, at, node, comma)
        at = after if comma is None else _skip(text, comma + 1)


def _key(text: str, at: int) -> tuple[str, int]:
    if not text.startswith('"', at):
        raise _fault(text, at, "Expecting a key in straight double quotes, or '}'")
    key = _scalar(text, at)
    colon = _skip(text, key.end)
    if not text.startswith(":", colon):
        raise _fault(text, colon, "Expecting ':'")
    return key.value, _skip(text, colon + 1)


def _scalar(text: str, start: int) -> Node:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise _fault(text, error.pos, error.msg.removesuffix(" at")) from None
    except ValueError:
        raise _fault(text, start, "Too long a number") from None
    return Node(value, start, end)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _fault(text: str, at: int, what: str) -> InvalidInput:
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    return InvalidInput(f"{what} at line {line}, column {column}")
