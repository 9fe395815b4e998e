"""The files in work, as they stand: what the agent has read and written of each, with its later edits applied.

A shown edit needs the text that it replaces, and an agent mostly goes back to what it has just read or written.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from math import inf, sqrt
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from better_compact.core.history import NOTICE_TOPIC, WHOLE_FILE, Action, FileEdit, Item, Kind, Verb
from better_compact.core.ladder.draft import Draft, is_pinned
from better_compact.core.text import base_name, estimate_tokens, one_line, without_elements

HEADING = "The files in work, as they stood after the last archived step, with your edits applied. Lines are left out."

_HORIZON = 400
"""Steps. A file that has not been touched for longer is not in work."""
_HALF_WORTH = 45
"""Steps that halve a part's worth. As many since its file was last touched halve it again.

Worth then falls ever more slowly, since an agent comes back to its own changes after a review, however late.
"""
_WRITTEN, _READ_OF_CHANGED, _READ = 3.0, 1.5, 0.4
_LEAST_WORTH = 0.009
_READ_ONLY_SHARE = 0.4
"""Of the room. Most files that are read are never changed, and each can be read again."""
_PART_LINES = 30
_LONGEST_FILE = 200_000
_DISTINCTIVE = 20
_UNKNOWN = "\0"
_NUMBERED = re.compile(r"^ *(\d{1,6})(?:→|\t|: ?|\| ?)(.*)", re.MULTILINE)
_TAGGED = re.compile(r"\[[^\n]+#[0-9A-F]{4}\]\n")
_NUMBERED_TIGHTLY = re.compile(r"^(\d{1,6}):(.*)", re.MULTILINE)
"""Oh My Pi's reads, which may skip lines."""
_READ_MORE = re.compile(r"\n+\[[^\n]*(?:[Uu]se offset|more lines)[^\n]*\]\s*\Z")
_SHELL_FRAME = re.compile(
    r"\A(?:(?:Chunk ID|Wall time|Process exited|Original token|Exit code|Script completed).*\n)+Output:\n+"
    r"|\n\n+Wall time: [\d.]+ seconds\Z"
)
_REWRITES_FILES = re.compile(
    r"fmt\b|(?<!--)\b(?:format|prettier|black|isort|patch)\b|--(?:fix|write)\b"
    r"|\bgit (?:checkout(?! -b)|switch(?! -c)|reset|restore|stash|pull|merge|rebase|apply|revert|cherry-pick)\b"
)
_REWRITES_NAMED = re.compile(r"\b(?:sed|perl) .*-\w*i|\b(?:mv|rm|cp|tee|python3?|node|ruby)\b|>(?!&| ?/dev/)")
_COMMIT_MESSAGE = re.compile(r"""(git commit)(?: -\w+)* -a?m (?:"[^"]*"?|'[^']*'?)""")
"""It names files and tools, and touches none."""
_FILE_OPENING = re.compile(r'<file path="(.*)" last_used="(\d{1,9}) steps earlier"( read_only)?(?: note="(.*)")?>')
_PART_OPENING = re.compile(r"@@ (?:lines (\d{1,6})-(\d{1,6})|(\d{1,6}) line\(s\) somewhere)")


@dataclass
class _Text:
    """Lines, with `_UNKNOWN` for those never seen, and the item that last showed each."""

    lines: list[str] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    def put(self, start: int, stop: int, lines: list[str], source: int) -> None:
        if (gap := start - len(self.lines)) > 0:
            self.put(len(self.lines), len(self.lines), [_UNKNOWN] * gap, -1)
        self.lines[start:stop], self.sources[start:stop] = lines, [source] * len(lines)

    def replace(self, old: str, new: str, source: int, *, everywhere: bool) -> bool:
        text = "\n".join(self.lines)
        at = text.rfind(old) if everywhere else text.find(old)
        was_found = at >= 0
        while at >= 0:
            start = text.count("\n", 0, at)
            stop, opening = start + old.count("\n") + 1, text.rfind("\n", 0, at) + 1
            whole = "\n".join(self.lines[start:stop])
            self.put(start, stop, (whole[: at - opening] + new + whole[at - opening + len(old) :]).split("\n"), source)
            at = text.rfind(old, 0, at) if everywhere else -1
        return was_found

    def forget(self, lines: set[str]) -> None:
        """From the first of these lines to the last."""
        if found := [at for at, line in enumerate(self.lines) if line in lines]:
            self.put(found[0], found[-1] + 1, [_UNKNOWN] * (found[-1] + 1 - found[0]), -1)


@dataclass
class _File:
    text: _Text = field(default_factory=_Text)
    loose: list[_Text] = field(default_factory=list)
    """What edits wrote in places that were never read."""
    touched: int = 0
    """The step."""
    is_changed: bool = False
    note: str = ""
    """Why it may not stand so any more."""

    def read(self, first: int, lines: list[str], source: int, *, is_whole: bool) -> None:
        if is_whole:
            self.text, self.loose, self.note = _Text(), [], ""
        distinctive = {line: at for at, line in enumerate(lines, first - 1) if len(line.strip()) >= _DISTINCTIVE}
        self.loose = [piece for piece in self.loose if distinctive.keys().isdisjoint(piece.lines)]
        known = self.text
        shifts = Counter(distinctive[line] - at for at, line in enumerate(known.lines) if line in distinctive)
        # Lines that we did not see come or go have moved the rest.
        if shifts and (shift := shifts.most_common(1)[0][0]) and shifts[shift] > 2:
            start = max(min(first - 1, first - 1 - shift), 0)
            known.put(start, start - min(shift, 0), [_UNKNOWN] * shift, -1)
        for is_skipped, group in groupby(lines, key=_UNKNOWN.__eq__):
            run = list(group)
            if not is_skipped:
                known.put(first - 1, first - 1 + len(run), run, source)
            first += len(run)

    def edit(self, edit: FileEdit, source: int) -> None:
        self.is_changed = True
        if edit.new is None:
            self.note = "this is from before a later change of yours"
        elif edit.lines is not None:
            if self.note:
                # Its numbers are those of a file that we have not seen.
                self.text, self.loose, self.note = _Text(), [], ""
            self.text.put(edit.lines.start - 1, edit.lines.stop - 1, edit.new.split("\n")[:-1], source)
        elif edit.old is None:
            self.read(1, edit.new.removesuffix("\n").split("\n") if edit.new else [], source, is_whole=True)
        else:
            pieces = (self.text, *self.loose)
            done = (piece.replace(edit.old, edit.new, source, everywhere=edit.everywhere) for piece in pieces)
            if not (any(list(done)) if edit.everywhere else any(done)):
                for piece in pieces:
                    piece.forget({line for line in edit.old.split("\n") if len(line.strip()) >= _DISTINCTIVE})
                self.loose.append(_Text(lines := edit.new.split("\n"), [source] * len(lines)))


class Excerpt(NamedTuple):
    path: str
    piece: int
    """0 for the numbered text, else which loose piece."""
    start: int
    lines: list[str]
    source: int
    tokens: int


class FilesInWork:
    """Follows the files through the steps before the tail, and keeps their likeliest parts within `room`."""

    def __init__(self, draft: Draft, room: int) -> None:
        self._draft = draft
        self._files: dict[str, _File] = {}
        self._steps = list(accumulate(item.step == index for index, item in enumerate(draft.items)))
        self._carried: dict[str, int] = {}
        self._follow()
        self.excerpts = self._choose(room)

    @property
    def tokens_by_item(self) -> Counter[int]:
        tokens = Counter[int]()
        for excerpt in self.excerpts:
            tokens[excerpt.source] += excerpt.tokens
        return tokens

    def text(self) -> str:
        """Without what the ladder has left in view."""
        gone = sorted(excerpt for excerpt in self.excerpts if not self._draft.shows_file(excerpt.source))
        lines = []
        for path, excerpts in groupby(gone, key=lambda excerpt: excerpt.path):
            file = self._files[path]
            idle, note = max(self._steps[self._draft.tail] - file.touched, 0), file.note or _LOOSE * bool(file.loose)
            marks = ("" if file.is_changed else " read_only") + (f' note="{note}"' if note else "")
            lines.append(f'<file path="{one_line(path, 500)}" last_used="{idle} steps earlier"{marks}>')
            for piece, start, text in _joined(excerpts):
                where = f"{len(text)} line(s) somewhere" if piece else f"lines {start + 1}-{start + len(text)}"
                lines += [f"@@ {where}", *text]
            lines.append("</file>")
        return "\n".join([HEADING, *lines]) if lines else ""

    def _follow(self) -> None:
        draft, steps = self._draft, self._steps
        actions = list(located([draft.original(index) for index in range(len(draft.items))]))
        wanted = {path for index, action in actions if steps[-1] - steps[index] < _HORIZON for path in action.paths}
        for index, item in enumerate(draft.items):
            if item.kind is Kind.REMINDER and item.part.name == NOTICE_TOPIC:
                self._take_over(item.part.text, index)
        for index, action in actions:
            item = draft.original(index)
            if item.failed and action.verb in (Verb.READ, Verb.EDIT):
                continue
            for path in action.paths:
                if path in wanted or path in self._files or is_pinned(path, draft.goal.pins):
                    file = self._files.setdefault(path, _File())
                    file.touched, file.is_changed = steps[index], file.is_changed or path in action.changes
            if index < draft.tail:
                self._apply(index, item, action)
            elif (shown := _lines_read(item)) and (file_read := self._files.get(action.reads[0].path)):
                file_read.text.forget({line for line in shown[1] if len(line.strip()) >= 2 * _DISTINCTIVE})

    def _apply(self, index: int, item: Item, action: Action) -> None:
        if action.verb in (Verb.RUN, Verb.TEST, Verb.DELEGATE):
            self._note_unseen_changes(action)
        if (shown := _lines_read(item)) and (file := self._files.get(action.reads[0].path)):
            file.read(*shown, index, is_whole=action.reads[0].lines == WHOLE_FILE)
        for edit in action.edits or map(FileEdit, action.changes):
            if file := self._files.get(edit.path):
                file.edit(edit, index)
            # A relative and an absolute path may name one file.
            for path, other in self._files.items():
                if path.endswith(f"/{edit.path}") or edit.path.endswith(f"/{path}"):
                    other.note = f"this is from before you changed {one_line(edit.path, 200)}"

    def _note_unseen_changes(self, action: Action) -> None:
        command = _COMMIT_MESSAGE.sub(r"\1", action.subject[:2_000])
        changes_any = action.verb is Verb.DELEGATE or _REWRITES_FILES.search(command.partition("<<")[0])
        if changes_any or _REWRITES_NAMED.search(command):
            what = "a subagent ran" if action.verb is Verb.DELEGATE else f"`{one_line(command, 60)}`"
            for path, file in self._files.items():
                if not file.note and (changes_any or base_name(path) in command):
                    file.note = f"this is from before {what}, which may have changed it".replace('"', "'")

    def _take_over(self, notice: str, index: int) -> None:
        """In a rewritten history, the last notice is all that is left of the earlier steps."""
        lines, at, file = notice.partition(HEADING)[2].split("\n"), 0, _File()
        while at < len(lines):
            if found := _FILE_OPENING.fullmatch(lines[at]):
                touched = self._carried[found[1]] = self._steps[index] - int(found[2])
                file = self._files[found[1]] = _File(touched=touched, is_changed=not found[3], note=found[4] or "")
            elif found := _PART_OPENING.fullmatch(lines[at]):
                text = lines[at + 1 : at + 1 + (int(found[3]) if found[3] else int(found[2]) - int(found[1]) + 1)]
                if found[3]:
                    file.loose.append(_Text(text, [index] * len(text)))
                else:
                    file.text.put(int(found[1]) - 1, int(found[2]), text, index)
                at += len(text)
            at += 1

    def _choose(self, room: int) -> list[Excerpt]:
        candidates = []
        for path, file in self._files.items():
            for piece, text in enumerate([file.text, *file.loose]):
                shown = Counter(text.sources)
                for source, start, stop in _parts(text):
                    if (worth := self._worth(path, file, source, shown[source])) >= _LEAST_WORTH:
                        candidates.append((-worth, path, piece, start, text.lines[start:stop], source))
        chosen, paths, read_only_room = [], set(), room * _READ_ONLY_SHARE
        for worth, path, piece, start, lines, source in sorted(candidates):
            if room < 20 and worth > -inf:
                break
            is_read_only = not self._files[path].is_changed
            its_room = min(room, read_only_room) if is_read_only else room
            framing = 8 + (0 if path in paths else estimate_tokens(path) + 45)
            # Each line break is a token, and most candidates come when the room is spent.
            if framing + len(lines) - 1 > its_room and worth > -inf:
                continue
            tokens = framing + estimate_tokens("\n".join(lines))
            if tokens <= its_room or (worth == -inf and tokens - room < self._draft.goal.limit // 4):
                room, read_only_room = room - tokens, read_only_room - tokens * is_read_only
                paths.add(path)
                chosen.append(Excerpt(path, piece, start, lines, source, tokens))
        return chosen

    def _worth(self, path: str, file: _File, source: int, lines: int) -> float:
        """Of each line. Twice the text is not needed twice as often."""
        if is_pinned(path, self._draft.goal.pins):
            return inf
        item, now = self._draft.items[source], self._steps[-1]
        shown_at = self._steps[source] if item.kind is Kind.CALL else self._carried.get(path, 0)
        weight = _WRITTEN if item.action.edits else _READ_OF_CHANGED if file.is_changed else _READ
        fading = (1 + (now - shown_at) / _HALF_WORTH) * (1 + (now - file.touched) / _HALF_WORTH)
        return weight / fading / sqrt(lines + 10)


_LOOSE = "line numbers may have shifted"
_read: WeakKeyDictionary[Item, tuple[int, list[str]] | None] = WeakKeyDictionary()


def located(items: Sequence[Item]) -> Iterator[tuple[int, Action]]:
    """Each answered call's action, with its paths resolved against the folder that the shell was in."""
    folder = ""
    for index, item in enumerate(items):
        if item.result is None:
            continue
        action = item.action
        if folder and action.in_shell and action.paths:
            yield (
                index,
                replace(
                    action,
                    reads=tuple(read._replace(path=_under(folder, read.path)) for read in action.reads),
                    changes=tuple(_under(folder, path) for path in action.changes),
                    edits=tuple(edit._replace(path=_under(folder, edit.path)) for edit in action.edits),
                ),
            )
        else:
            yield index, action
        if action.moves_to is not None:
            folder = _under(folder, action.moves_to)


def _under(folder: str, path: str) -> str:
    return path if path.startswith("~") else posixpath.normpath(posixpath.join(folder, path))


def _lines_read(item: Item) -> tuple[int, list[str]] | None:
    """The number of the first line, and the text, where the output is just that of one file."""
    if item.action.verb is not Verb.READ or len(item.action.reads) != 1 or item.failed or item.body.attachments:
        return None
    if item not in _read:
        _read[item] = _parsed(item)
    return _read[item]


def _parsed(item: Item) -> tuple[int, list[str]] | None:
    wanted, text = item.action.reads[0].lines, _SHELL_FRAME.sub("", item.body.text)
    if _TAGGED.match(text) and (shown := {int(at): line for at, line in _NUMBERED_TIGHTLY.findall(text) if int(at)}):
        return min(shown), [shown.get(at, _UNKNOWN) for at in range(min(shown), max(shown) + 1)]
    if wanted is None or wanted.start > _LONGEST_FILE or "echo " in item.action.subject:
        return None
    numbered = _NUMBERED.findall(text)
    if numbered and int(numbered[-1][0]) - int(numbered[0][0]) == len(numbered) - 1 >= text.count("\n") // 4:
        return max(int(numbered[0][0]), 1), [line for _, line in numbered]
    text = without_elements(text, ["system-reminder"]) if item.action.riders else text
    return max(wanted.start, 1), _READ_MORE.sub("", text).removesuffix("\n").split("\n")


def _parts(text: _Text) -> Iterator[tuple[int, int, int]]:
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


def _joined(excerpts: Iterator[Excerpt]) -> list[tuple[int, int, list[str]]]:
    runs: list[tuple[int, int, list[str]]] = []
    for excerpt in excerpts:
        if runs and runs[-1][0] == excerpt.piece and runs[-1][1] + len(runs[-1][2]) == excerpt.start:
            runs[-1][2].extend(excerpt.lines)
        else:
            runs.append((excerpt.piece, excerpt.start, list(excerpt.lines)))
    return runs
