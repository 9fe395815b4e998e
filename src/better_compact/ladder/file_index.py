"""Which archived files, and which names in them, the work is most likely to come back to."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from better_compact.history.items import Item
from better_compact.history.names import names_in
from better_compact.history.text import strings_in
from better_compact.ladder.draft import Draft
from better_compact.ladder.excerpts import base_name

_HALF_LIFE = 60_000
"""Tokens of later work that halve the weight of a mention."""
_HORIZON = 4 * _HALF_LIFE
_USED, _SAID, _READ, _SEEN = 3.0, 1.0, 0.8, 0.4
"""The weight of a mention in a call, in conversation, in a file that was read, and in other output."""
_USUAL_EXTENSIONS = frozenset({"md", "json", "yaml", "yml", "toml", "txt", "sh", "py", "js", "ts"})


class Entry(NamedTuple):
    merit: float
    name: str
    """Empty for a file by itself."""
    files: list[str]
    """Those that hold it, latest first. Failing that, those named by a command in which it came up."""


class FileIndex:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._archived = sorted({*draft.folded, *draft.edits})
        self.changed: set[str] = set()
        self.touched: dict[str, float] = {}
        """The files that archived calls read or changed, each with how much and how lately."""
        for index in self._archived:
            item = draft.items[index]
            if not item.failed:
                self.changed.update(item.action.changes)
                for path in item.action.paths:
                    self.touched[path] = self.touched.get(path, 0) + _USED * self._fading(index)
        self._by_base_name = {base_name(path): path for path in self.touched}
        self._extensions = _USUAL_EXTENSIONS.union(path.rpartition(".")[2] for path in self.touched)

    def entries(self) -> list[Entry]:
        """Most useful for its length first. Names that are still in view need no entry."""
        weights: defaultdict[str, float] = defaultdict(float)
        homes: defaultdict[str, list[str]] = defaultdict(list)
        neighbours: defaultdict[str, list[str]] = defaultdict(list)
        for item, names, weight in self._mentions():
            paths = item.action.paths
            home = paths[0] if paths else self._file_named_by(item)
            for name in names:
                weights[name] += weight
                if home:
                    (homes if paths else neighbours)[name].append(home)
        files, entries = dict(self.touched), []
        for name, weight in weights.items():
            if path := self._as_file(name):
                files[path] = files.get(path, 0) + weight
            elif used_with := homes.get(name) or neighbours.get(name):
                entries.append(Entry(weight / (len(name) + 4), name, used_with))
        entries += (Entry(weight / (len(base_name(path)) + 8), "", [path]) for path, weight in files.items())
        return sorted(entries, reverse=True)

    def _mentions(self) -> Iterator[tuple[Item, frozenset[str], float]]:
        in_view = _names_in_view(self._draft)
        for index in reversed(self._archived):
            if self._draft.ages[index] > _HORIZON:
                return
            item, fading = self._draft.items[index], self._fading(index)
            if item.result:
                yield item, item.part.names - in_view, _USED * fading
                yield item, item.result.names - in_view, (_READ if item.action.reads else _SEEN) * fading
            else:
                yield item, item.part.names - in_view, _SAID * fading

    def _file_named_by(self, item: Item) -> str | None:
        return next(filter(None, map(self._as_file, sorted(item.part.names))), None) if item.result else None

    def _as_file(self, name: str) -> str | None:
        stem, _, extension = name.rpartition(".")
        is_file = stem[:1].isalnum() and extension in self._extensions
        return self._by_base_name.get(name, name if is_file else None)

    def _fading(self, index: int) -> float:
        return float(0.5 ** (self._draft.ages[index] / _HALF_LIFE))


def _names_in_view(draft: Draft) -> set[str]:
    names: set[str] = set()
    written = [fold.text for fold in draft.folds]
    for index, item in enumerate(draft.items):
        if not draft.sizes[index]:
            continue
        if edit := draft.edits.get(index):
            kept = [value for key, value in item.part.arguments.items() if key not in edit.omitted]
            written += [edit.text or "", *strings_in(kept)]
        else:
            names.update(item.part.names, item.body.names)
    return names.union(names_in("\n".join(written)))
