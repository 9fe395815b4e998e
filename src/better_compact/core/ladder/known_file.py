"""What a session knows of one file: the lines that it has read or written, with its later edits applied.

A line has a number only while that is certain. Lines that lose theirs are kept aside, and only the disk can place them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

from better_compact.core.actions import FileEdit, Passage
from better_compact.core.workspace import Comparison, Run, length_of

_UNKNOWN = "\0"
_DISTINCTIVE = 20
"""A line of this many characters is seldom in a file twice."""
_LONGEST_FILE = 200_000
_MOST_UNPLACED = 100
_MOST_REPLACED = 1_000
_MOST_TRIED = 50
_MOSTLY = 0.9


@dataclass
class Text:
    """Lines, with `_UNKNOWN` for those never seen, and the item that last showed each."""

    lines: list[str] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    def put(self, start: int, stop: int, lines: Sequence[str], source: int) -> None:
        if (gap := start - len(self.lines)) > 0:
            self.lines += [_UNKNOWN] * gap
            self.sources += [-1] * gap
        # A line of which only a part is known is not known.
        known = [_UNKNOWN if _UNKNOWN in line else line for line in lines]
        self.lines[start:stop] = known
        self.sources[start:stop] = [-1 if line == _UNKNOWN else source for line in known]

    def replace(self, old: str, new: str, source: int) -> None:
        """Every occurrence, from the last to the first, so that one does not move the next."""
        text, places = "\n".join(self.lines), list[int]()
        while (at := text.find(old, places[-1] + len(old) if places else 0)) >= 0:
            places.append(at)
        for at in reversed(places):
            start, column = text.count("\n", 0, at), at - text.rfind("\n", 0, at) - 1
            stop = start + old.count("\n") + 1
            whole = "\n".join(self.lines[start:stop])
            self.put(start, stop, (whole[:column] + new + whole[column + len(old) :]).split("\n"), source)

    def runs(self, start: int = 0) -> Iterator[tuple[int, "Text"]]:
        """Each stretch of known lines from `start` on, with its index."""
        for is_unknown, group in groupby(self.lines[start:], key=_UNKNOWN.__eq__):
            stop = start + len(list(group))
            if not is_unknown:
                yield start, Text(self.lines[start:stop], self.sources[start:stop])
            start = stop

    @property
    def first_gap(self) -> int:
        return self.lines.index(_UNKNOWN) if _UNKNOWN in self.lines else len(self.lines)


@dataclass
class KnownFile:
    text: Text = field(default_factory=Text)
    unplaced: list[tuple[int | None, Text]] = field(default_factory=list)
    """Each with the index that it last had, if any."""
    is_complete: bool = False
    """Whether `text` is all of the file. It then ends in an empty line, which stands for the last line break."""
    confirmed: int = -1
    """The step at which all of `text` was last known to be true. -1 if something has cast doubt on it."""
    touched: int = 0
    """The last step that named the file."""
    is_changed: bool = False
    """Whether the agent has changed it."""
    _after_hunk: tuple[int, int | None] = (-1, 0)
    """The item of the last patch, and the index after its last hunk if that was placed."""

    @property
    def newest(self) -> int:
        """The last item that showed any of it."""
        return max((max(text.sources, default=-1) for _, text in self._pieces()), default=-1)

    def read(self, passage: Passage, source: int, step: int) -> None:
        lines = [line.removesuffix("\r") for line in passage.lines]
        if lines:
            lines[0] = lines[0].removeprefix("\ufeff")
        if passage.first is None or passage.first > _LONGEST_FILE:
            self._set_aside(None, lines, source)
            return
        start = passage.first - 1
        if passage.is_whole:
            self.text, self.unplaced, self.is_complete = Text(), [], True
            lines += [""]
        elif self._contradicts(start, lines):
            self._realign(start, lines)
        holds_only_these = all(
            line == _UNKNOWN for line in self.text.lines[:start] + self.text.lines[start + len(lines) :]
        )
        self.text.put(start, start + len(lines), lines, source)
        if not passage.is_exact:
            self.confirmed = -1
        elif holds_only_these:
            self.confirmed = step

    def edit(self, edit: FileEdit, source: int, step: int) -> None:
        self.is_changed = True
        if edit.new is None:
            self.drop()
            return
        new = edit.new.replace("\r\n", "\n")
        if not edit.is_certain:
            self.drop()
            self._set_aside(None, new.split("\n"), source)
        elif edit.appends:
            self._append(new, source)
        elif edit.lines is not None:
            self._replace_numbered(edit.lines, new, source, step)
        elif edit.old is None:
            self.read(
                Passage(edit.path, 1, new.removesuffix("\n").split("\n") if new else [], is_whole=True), source, step
            )
        elif edit.below is not None:
            self._replace_hunk(edit.old.replace("\r\n", "\n").split("\n"), new, edit.below, source)
        else:
            self._replace_text(edit.old.replace("\r\n", "\n"), new, source, everywhere=edit.everywhere)

    def drop(self, start: int = 0) -> None:
        """The lines from `start` on may have moved or changed, so they are no longer shown unless the disk has them."""
        self.unplaced = [*self.unplaced, *self.text.runs(start)][-_MOST_UNPLACED:]
        del self.text.lines[start:], self.text.sources[start:]
        self.is_complete = False

    def forget(self, lines: set[str]) -> None:
        """From the first of these lines to the last."""
        if found := [at for at, line in enumerate(self.text.lines) if line in lines]:
            self.text.put(found[0], found[-1] + 1, [_UNKNOWN] * (found[-1] + 1 - found[0]), -1)

    def runs(self) -> list[Run]:
        """What to compare with the disk."""
        return [Run(text.lines, start) for start, text in self._pieces()]

    def settle(self, comparison: Comparison) -> bool:
        """Keep the lines that stand, at their present places. Returns whether the file is other than was known."""
        numbered = len(list(self._numbered()))
        differs = self.is_complete and self._length() != comparison.length
        standing: dict[int, tuple[int, str]] = {}
        for position, ((_, text), places) in enumerate(zip(self._pieces(), comparison.places, strict=True)):
            for offset, place in enumerate(places):
                if place is not None:
                    seen = text.sources[offset], text.lines[offset]
                    standing[place] = max(standing.get(place, seen), seen)
                # Lines that have only moved need no remark, since their new numbers are shown.
                differs |= place is None and position < numbered and bool(text.lines[offset].strip())
        self.text, self.unplaced, self.is_complete = Text(), [], False
        for place, (source, line) in sorted(standing.items()):
            self.text.put(place, place + 1, [line], source)
        return differs

    def shown(self) -> Text:
        """The numbered lines, without the blank ones at the file's end."""
        stop = self._length() if self.is_complete else len(self.text.lines)
        return Text(self.text.lines[:stop], self.text.sources[:stop])

    def _length(self) -> int:
        return length_of(self.text.lines)

    def _numbered(self) -> Iterator[tuple[int, Text]]:
        return self.shown().runs()

    def _pieces(self) -> list[tuple[int | None, Text]]:
        return [*self._numbered(), *self.unplaced]

    def _set_aside(self, start: int | None, lines: list[str], source: int) -> None:
        self.unplaced = [*self.unplaced, (start, Text(lines, [source] * len(lines)))][-_MOST_UNPLACED:]

    def _contradicts(self, start: int, lines: list[str]) -> bool:
        if self.is_complete and start + len(lines) > len(self.text.lines):
            return True
        pairs = zip(self.text.lines[start : start + len(lines)], lines, strict=False)
        return any(known not in (line, _UNKNOWN) for known, line in pairs) or bool(self._shift(start, lines))

    def _shift(self, start: int, lines: list[str]) -> int:
        """How far lines that are read again have moved."""
        places = {line: at for at, line in enumerate(lines, start) if len(line.strip()) >= _DISTINCTIVE}
        known = self.text.lines
        shifts = Counter(places[line] - at for at, line in enumerate(known) if line in places)
        shift, count = max(shifts.items(), key=lambda each: (each[1], each[0] == 0), default=(0, 0))
        # Files repeat themselves, so nearly all that would then overlap has to match.
        moved = [(known[at - shift], line) for at, line in enumerate(lines, start) if 0 <= at - shift < len(known)]
        matches = [was == line for was, line in moved if was != _UNKNOWN]
        return shift if count > 2 and sum(matches) >= _MOSTLY * len(matches) else 0

    def _realign(self, start: int, lines: list[str]) -> None:
        """A change that we did not see has been made, and the lines after it have moved."""
        self.is_complete, self.confirmed = False, -1
        if shift := self._shift(start, lines):
            start = max(min(start, start - shift), 0)
            self.text.put(start, start - min(shift, 0), [_UNKNOWN] * shift, -1)

    def _append(self, new: str, source: int) -> None:
        if self.is_complete:
            last = len(self.text.lines) - 1
            self.text.put(last, last + 1, (self.text.lines[last] + new).split("\n"), source)
            # A read does not show whether the last line had a line break.
            self.confirmed = -1
        else:
            self._set_aside(None, new.split("\n"), source)

    def _replace_numbered(self, lines: range, new: str, source: int, step: int) -> None:
        if set(self.text.lines) <= {_UNKNOWN}:
            self.confirmed = step
        self.text.put(lines.start - 1, lines.stop - 1, new.split("\n")[:-1], source)

    def _replace_text(self, old: str, new: str, source: int, *, everywhere: bool) -> None:
        count = "\n".join(self.text.lines).count(old)
        was_aside = False
        for _, piece in self.unplaced if everywhere or not count else ():
            if 0 < "\n".join(piece.lines).count(old) <= (_MOST_REPLACED if everywhere else 1):
                piece.replace(old, new, source)
                was_aside = True
        if count == 1 and not everywhere:
            self.text.replace(old, new, source)
        elif everywhere and 0 < count <= _MOST_REPLACED:
            self.text.replace(old, new, source)
            if not self.is_complete and "\n" in old + new:
                self._unseen_edit(old, new)
        elif not (count or everywhere or self.is_complete) and self._complete_around(old):
            self.text.replace(old, new, source)
        else:
            if count or self.is_complete:
                self.drop()
            else:
                self._unseen_edit(old, new)
            if not was_aside:
                self._set_aside(None, new.split("\n"), source)

    def _complete_around(self, old: str) -> bool:
        """Where `old` overlaps the known lines and runs on into unknown ones, fill those in from it."""
        wanted, known = old.split("\n"), self.text.lines
        if len(wanted) < 2:
            return False
        offsets = {line: at for at, line in enumerate(wanted) if len(line.strip()) >= _DISTINCTIVE}
        starts = {at - offsets[line] for at, line in enumerate(known) if line in offsets}
        # It may begin and end in the middle of a line.
        guesses = [_UNKNOWN + wanted[0], *wanted[1:-1], wanted[-1] + _UNKNOWN]
        fitting = {}
        for start in sorted(start for start in starts if start >= 0)[:_MOST_TRIED]:
            pairs = zip_longest(known[start : start + len(wanted)], guesses, fillvalue=_UNKNOWN)
            filled = [guess if line == _UNKNOWN else line for line, guess in pairs]
            if "\n".join(filled).count(old) == 1:
                fitting[start] = filled
        if len(fitting) != 1 or len(starts) > _MOST_TRIED:
            return False
        start, filled = fitting.popitem()
        self.text.put(start, start + len(filled), filled, -1)
        # The edit that follows takes the guessed lines, parts and all.
        self.text.lines[start : start + len(filled)] = filled
        return True

    def _unseen_edit(self, old: str, new: str) -> None:
        """It was made, at least in part, in lines that are not known. Only those above them all cannot have moved."""
        self.confirmed = -1
        replaced = {line for line in old.split("\n") if len(line.strip()) >= _DISTINCTIVE}
        if replaced.difference(new.split("\n")).intersection(self.text.lines):
            self.drop()
        elif old.count("\n") != new.count("\n"):
            self.drop(self.text.first_gap)

    def _replace_hunk(self, old: list[str], new: str, below: Sequence[str], source: int) -> None:
        """It goes to the first place that has its lines, after its patch's last hunk and each line of `below`."""
        last_source, start = self._after_hunk
        start = start if last_source == source else 0
        for landmark in below:
            lines = [line.strip() for line in self.text.lines[start:]] if start is not None else []
            start = (start or 0) + lines.index(landmark.strip()) + 1 if landmark.strip() in lines else None
        known, added = self.text.lines, new.split("\n") if new else []
        places = [at for at, line in enumerate(known) if line == old[0] and known[at : at + len(old)] == old]
        later = [at for at in places if at >= (start or 0)]
        is_certain = later and start is not None and _UNKNOWN not in known[start : later[0]]
        # Unread lines may hold an earlier match, which is unlikely only for a long hunk.
        is_likely = len(later) == 1 and not self.is_complete and len("".join(old).replace(" ", "")) >= _DISTINCTIVE
        self._after_hunk = source, None
        if is_certain or is_likely:
            self.text.put(later[0], later[0] + len(old), added, source)
            self._after_hunk = source, later[0] + len(added)
            self.confirmed = self.confirmed if is_certain else -1
        elif not (places or self.is_complete or "\n".join(old) in "\n".join(known)):
            self._replace_text("\n".join(old), new, source, everywhere=False)
        else:
            self.drop()
            self._set_aside(None, added, source)
