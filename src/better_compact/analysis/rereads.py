"""Edits in a replay whose replaced text had left the view. The agent would have had to read the file again."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from better_compact.core.actions import Verb
from better_compact.core.history import Item
from better_compact.core.text import strings_in

_SHORTEST_ANCHOR = 20
_LINE_PREFIX = re.compile(r"^(?: *\d+[→\t:]|\+)", re.MULTILINE)


class View(NamedTuple):
    """What a cut left of the items before `stop`."""

    stop: int = 0
    whole: frozenset[int] = frozenset()
    text: str = ""
    """All else that is shown: stubs and their calls, records, and the files as they stand."""


class Anchors:
    """Each edit's longest replaced line, and the earlier items that showed it."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.lines = {index: line for index, item in enumerate(items) if (line := _anchor_of(item))}
        wanted = set(self.lines.values())
        self._places: defaultdict[str, list[int]] = defaultdict(list)
        for index, item in enumerate(items if wanted else ()):
            text = "\n".join([*strings_in(item.part.arguments), item.body.text])
            for line in wanted.intersection(map(str.strip, _LINE_PREFIX.sub("", text).split("\n"))):
                self._places[line].append(index)

    def missed(self, view: View, start: int, stop: int) -> int:
        """How many of the edits in this step needed a line that they had seen, and could no longer."""
        count = 0
        for line in filter(None, map(self.lines.get, range(start, stop))):
            places = self._places[line]
            earlier = (index for index in reversed(places) if index < start)
            is_shown = any(index >= view.stop or index in view.whole for index in earlier) or line in view.text
            count += bool(places) and places[0] < start and not is_shown
        return count


def _anchor_of(item: Item) -> str:
    if item.action.verb is not Verb.EDIT:
        return ""
    arguments = item.part.arguments
    if any(edit.old for edit in item.action.edits):
        lines = "\n".join(edit.old or "" for edit in item.action.edits).split("\n")
    else:
        text = "\n".join(strings_in(arguments))
        lines = re.findall(r"(?m)^-(.*)", text) if "*** Update File:" in text else []
    longest = max(map(str.strip, lines), key=len, default="")
    return longest if len(longest) >= _SHORTEST_ANCHOR else ""
