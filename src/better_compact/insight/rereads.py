"""Edits whose replaced text had left the view. The agent would have had to read the file again."""

import re
from collections import defaultdict
from collections.abc import Sequence

from better_compact.history.actions import Verb
from better_compact.history.items import Item
from better_compact.history.text import strings_in
from better_compact.plan.model import Plan

_SHORTEST_ANCHOR = 20
_LINE_PREFIX = re.compile(r"^(?: *\d+[→\t:]|\+)", re.MULTILINE)
_REMOVED_BY_PATCH = re.compile(r"^-(.*)", re.MULTILINE)
_OUTPUT = ""


class Anchors:
    """Each edit's longest replaced line, and the earlier places that showed it."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.lines = {index: line for index, item in enumerate(items) if (line := _anchor_of(item))}
        wanted = set(self.lines.values())
        self._places: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for index, item in enumerate(items if wanted else ()):
            texts = {key: "\n".join(strings_in(value)) for key, value in item.part.arguments.items()}
            for key, text in {**texts, _OUTPUT: item.body.text}.items():
                for line in wanted.intersection(map(str.strip, _LINE_PREFIX.sub("", text).split("\n"))):
                    self._places[line].append((index, key))

    def missed(self, plan: Plan, edits: range) -> int:
        """How many of the edits among these items needed a line that `plan` had archived."""
        changes = {edit.item: edit for edit in plan.edits}
        folded = {index for fold in plan.folds for index in fold.items}

        def shows(line: str, index: int, key: str) -> bool:
            if (change := changes.get(index)) is None:
                return index not in folded
            return change.text is not None and (line in change.text if key == _OUTPUT else key not in change.omitted)

        count = 0
        for edit in filter(self.lines.__contains__, edits):
            line = self.lines[edit]
            earlier = [(index, key) for index, key in self._places[line] if index < edit]
            count += bool(earlier) and not any(shows(line, index, key) for index, key in earlier)
        return count


def _anchor_of(item: Item) -> str:
    if item.action.verb is not Verb.EDIT:
        return ""
    arguments = item.part.arguments
    if item.action.spent:
        lines = "\n".join(strings_in([arguments[key] for key in item.action.spent])).split("\n")
    else:
        text = "\n".join(strings_in(arguments))
        lines = _REMOVED_BY_PATCH.findall(text) if "*** Update File:" in text else []
    longest = max(map(str.strip, lines), key=len, default="")
    return longest if len(longest) >= _SHORTEST_ANCHOR else ""
