"""With `nest_handoff_history` the Agents SDK packs the history into one assistant message."""

import json
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import Any

import agents

from better_compact.formats import Message, Patches, apply_patches, without

_PACKED = "better_compact_packed"
_PACK_OPENING = "For context, here is the conversation so far"


class UnpackedInput:
    """The input with each pack opened, so that its prompts stay and its work can go."""

    def __init__(self, input: Sequence[Any]) -> None:
        self._input = input
        self._opened = [_unpacked(item) for item in input]
        self.items: list[Message] = [
            each for item, opened in zip(input, self._opened, strict=True) for each in opened or [item]
        ]

    def patched(self, patches: Patches) -> list[Any]:
        by_input: Patches = {}
        start = 0
        for at, opened in enumerate(self._opened):
            places = range(start, start := start + (len(opened) or 1))
            if inner := {place - places.start: patches[place] for place in places if place in patches}:
                by_input[at] = _packed(apply_patches(opened, inner)) if opened else inner[0]
        return apply_patches(self._input, by_input)


def _unpacked(item: Message) -> Sequence[Message]:
    content = item.get("content") if item.get("role") == "assistant" else None
    # A run that was saved and resumed has the text in a block.
    text = content[0].get("text") if isinstance(content, list) and len(content) == 1 else content
    return _items_in(text) if isinstance(text, str) and text.startswith(_PACK_OPENING) else ()


@lru_cache(maxsize=16)
def _items_in(text: str) -> Sequence[Message]:
    pack: Any = {"role": "assistant", "content": text}
    opened = agents.nest_handoff_history(agents.HandoffInputData((pack,), (), ()), history_mapper=copy).input_history
    items: list[Any] = list(opened)
    return () if items == [pack] else [{**_as_text(item), _PACKED: True} for item in items]


def _as_text(item: Message) -> Message:
    """In a pack a picture is its base64, and costs as much."""
    output = item.get("output")
    return {**item, "output": json.dumps(output, ensure_ascii=False)} if isinstance(output, list) else item


def _packed(items: Sequence[Message]) -> list[Message]:
    """Our own notes stay outside, in the user's role."""
    outgoing: list[Any] = []
    for is_note, run in groupby(items, key=lambda item: _PACKED not in item and "role" in item):
        plain: list[Any] = [without(item, [_PACKED]) for item in run]
        outgoing += plain if is_note else agents.default_handoff_history_mapper(plain)
    return outgoing
