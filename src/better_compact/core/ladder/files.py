"""The files in work: the parts of files that an agent is likeliest to need after a cut, as they stand.

An edit needs the text that it replaces, and an agent mostly goes back to what it has just read or written.
`_worth` alone decides which parts are shown.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from math import inf, sqrt
from typing import NamedTuple

from better_compact.core import markup, refs
from better_compact.core.handover import latest_reply
from better_compact.core.history import Kind
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.followed_files import FollowedFiles, Standing
from better_compact.core.ladder.known_file import KnownFile, Text
from better_compact.core.paths import is_pinned, located, may_be_one_file
from better_compact.core.tokens import estimate_tokens

_HALF_WORTH = 45
"""Steps that halve a part's worth. As many since its file was last touched halve it again.

Worth then falls ever more slowly, since an agent comes back to its own changes after a review, however late.
"""
_WRITTEN, _READ_OF_CHANGED, _READ = 3.0, 1.5, 0.4
_WANTED = 1.0
"""The task, and what `keep` lists, do not fade. No other part is worth as much."""
_NOTED = 0.9
_LEAST_WORTH = 0.011
_READ_ONLY_SHARE = 0.4
"""Most files that are read are never changed, and each can be read again, so they get only this share of the room."""
_PART_LINES = 30
_PART_TOKENS, _FILE_TOKENS = 8, 30
_MOST_NAMED = 20


class Excerpt(NamedTuple):
    path: str
    start: int
    lines: list[str]
    source: int
    tokens: int


class FilesInWork:
    """Keeps the likeliest parts of the files within `room`."""

    def __init__(self, draft: Draft, room: int) -> None:
        self._draft = draft
        originals, around = list(map(draft.original, range(len(draft.items)))), draft.surroundings
        self._followed = FollowedFiles(originals, draft.tail, around.workspace, self._is_wanted, around.recalled)
        files = self._followed.files
        wanted = [path for path, file in files.items() if self._may_be_shown(path, file)]
        wanted.sort(key=lambda path: -files[path].touched)
        self._standing = {path: self._followed.check(path) for path in wanted}
        self.excerpts = self._choose(room - estimate_tokens(self._news()))

    @property
    def tokens_by_item(self) -> Counter[int]:
        tokens = Counter[int]()
        for excerpt in self.excerpts:
            tokens[excerpt.source] += excerpt.tokens
        return tokens

    def text(self) -> str:
        """It leaves out what the ladder has left in view."""
        gone = sorted(excerpt for excerpt in self.excerpts if not self._draft.shows_file(excerpt.source))
        views = [self._view(path, excerpts) for path, excerpts in groupby(gone, key=lambda excerpt: excerpt.path)]
        is_checked = self._draft.surroundings.workspace is not None
        pinned = markup.pinned_files(pin for pin in self._draft.goal.pins if not refs.is_ref(pin))
        return "\n".join(filter(None, [pinned, markup.files_in_work(views, is_checked=is_checked), self._news()]))

    def _is_wanted(self, path: str) -> bool:
        return is_pinned(path, self._draft.goal.pins) or self._draft.ranks.results.wants_file(path)

    def _may_be_shown(self, path: str, file: KnownFile) -> bool:
        """No other file is compared with the disk."""
        weight = _WRITTEN if file.is_changed else _READ
        return (newest := file.newest) >= 0 and self._worth(path, file, newest, 0, weight) >= _LEAST_WORTH

    def _view(self, path: str, excerpts: Iterable[Excerpt]) -> markup.FileView:
        parts = _joined((excerpt.start, excerpt.lines) for excerpt in excerpts)
        file = self._followed.files[path]
        idle = max(self._followed.steps[self._draft.tail] - file.touched, 0)
        attributes = {"last_used": f"{idle} steps earlier"} | ({} if file.is_changed else {"read_only": ""})
        if self._standing[path] is Standing.UNCONFIRMED:
            attributes |= markup.UNCONFIRMED
        return markup.FileView(path, parts, attributes)

    def _news(self) -> str:
        changed, gone = (
            [path for path, standing in self._standing.items() if standing is wanted][:_MOST_NAMED]
            for wanted in (Standing.CHANGED, Standing.GONE)
        )
        return markup.news_of_files(changed, gone)

    def _choose(self, room: int) -> list[Excerpt]:
        files, results, candidates = self._followed.files, self._draft.ranks.results, []
        for path in self._standing:
            text = files[path].shown()
            shown = Counter(text.sources)
            for source, start, stop in _parts(text):
                worth = self._worth(
                    path,
                    files[path],
                    source,
                    shown[source],
                    self._weight(files[path], source),
                    range(start + 1, stop + 1),
                )
                is_blank = not any(map(str.strip, text.lines[start:stop])) and _stands_alone(text, start, stop)
                if worth >= _LEAST_WORTH and not is_blank and source < self._draft.tail and source not in results.kept:
                    candidates.append((-worth, path, start, text.lines[start:stop], source))
        chosen, paths, read_only_room = [], set(), room * _READ_ONLY_SHARE
        wanted = (lines for worth, _, _, lines, _ in candidates if worth == -_WANTED)
        room += min(sum(estimate_tokens("\n".join(lines)) + _FILE_TOKENS for lines in wanted), results.room_for_files)
        for worth, path, start, lines, source in sorted(candidates):
            if room < 20 and worth > -inf:
                break
            is_read_only = not (files[path].is_changed or results.wants_file(path) or -worth == _NOTED)
            its_room = min(room, read_only_room) if is_read_only else room
            framing = _PART_TOKENS + (0 if path in paths else estimate_tokens(path) + _FILE_TOKENS)
            # Each line break is a token, and most candidates come when the room is spent.
            if framing + len(lines) - 1 > its_room and worth > -inf:
                continue
            tokens = framing + estimate_tokens("\n".join(lines))
            if tokens <= its_room or (worth == -inf and tokens - room < self._draft.goal.limit // 4):
                room, read_only_room = room - tokens, read_only_room - tokens * is_read_only
                paths.add(path)
                chosen.append(Excerpt(path, start, lines, source, tokens))
        return chosen

    @cached_property
    def _changed_in_this_turn(self) -> set[str]:
        """That is the turn of the latest reply, even if a new prompt has come since."""
        items = self._draft.items
        before_reply = range(latest_reply(self._draft.history) or 0)
        start = next((at for at in reversed(before_reply) if items[at].kind is Kind.PROMPT), 0)
        changed = {path for at, action in located(items) if at >= start for path in action.changes}
        return {path for path in self._followed.files if any(may_be_one_file(path, each) for each in changed)}

    def _weight(self, file: KnownFile, source: int) -> float:
        if self._draft.items[source].action.edits:
            return _WRITTEN
        return _READ_OF_CHANGED if file.is_changed else _READ

    def _worth(
        self, path: str, file: KnownFile, source: int, lines: int, weight: float, part: range | None = None
    ) -> float:
        """What each of the `lines` that one item showed is worth. Twice the text is not needed twice as often."""
        if is_pinned(path, self._draft.goal.pins):
            return inf
        if self._draft.ranks.results.wants_file(path):
            return _WANTED
        note = self._draft.goal.note
        if note and note.names(path, part):
            return _NOTED
        if note and note.is_new and path not in self._changed_in_this_turn:
            return 0
        steps = self._followed.steps
        is_call = self._draft.items[source].kind is Kind.CALL
        shown_at = steps[source] if is_call else self._followed.carried.get(path, 0)
        fading = (1 + (steps[-1] - shown_at) / _HALF_WORTH) * (1 + (steps[-1] - file.touched) / _HALF_WORTH)
        return weight / fading / sqrt(lines + 10)


def whole_views(followed: FollowedFiles, paths: Iterable[str], room: int) -> Iterator[markup.FileView]:
    """All that is known of these files, from the top, as far as `room` goes."""
    for path in paths:
        is_unconfirmed = followed.check(path) is Standing.UNCONFIRMED
        text, parts = followed.files[path].shown(), []
        for _, start, stop in _parts(text):
            if (room := room - estimate_tokens("\n".join(text.lines[start:stop]))) >= 0:
                parts.append((start, text.lines[start:stop]))
        if parts:
            yield markup.FileView(path, _joined(parts), markup.UNCONFIRMED if is_unconfirmed else {})


def _joined(parts: Iterable[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """From parts with their indexes to runs with their line numbers."""
    runs: list[tuple[int, list[str]]] = []
    for start, lines in parts:
        if runs and runs[-1][0] + len(runs[-1][1]) == start + 1:
            runs[-1][1].extend(lines)
        else:
            runs.append((start + 1, list(lines)))
    return runs


def _stands_alone(text: Text, start: int, stop: int) -> bool:
    return all(source < 0 for source in (*text.sources[max(start - 1, 0) : start], *text.sources[stop : stop + 1]))


def _parts(text: Text) -> Iterator[tuple[int, int, int]]:
    """Runs of lines from one item. A long one is split, at a blank line where there is one."""
    start = 0
    for source, run in groupby(text.sources):
        stop = start + len(list(run))
        while source >= 0 and start < stop:
            ends = range(start + _PART_LINES, min(start + 2 * _PART_LINES, stop))
            end = next((at for at in ends if not text.lines[at].strip()), min(ends.stop, stop))
            yield source, start, end
            start = end
        start = stop
