"""Finds what the agent fetched again because a cut had removed it.

A call is judged by the lines that it brought back, so that a `cat` after a `Read` counts, whatever the host's tools.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from better_compact.core.actions import Verb
from better_compact.core.history import History, Item, Kind
from better_compact.core.ledger import Refetched
from better_compact.core.patterns import regex
from better_compact.core.refs import REF
from better_compact.core.text import base_name

_LINES_SAMPLED, _LINES_TO_A_PROBE = 16, 4
_SHORTEST_LINE, _LONGEST_LINE = 10, 200
_FEWEST_CHARACTERS = 200
"""Less than this from another call is a coincidence, such as a heading that many commands print."""
_MANY_TOKENS = 1_000
"""So much of the removed text makes a refetch, even where most of the result is new."""
_MOST_SEARCHED = 1_500_000
"""Characters of removed text, newest first. It bounds the time that one result takes."""

_LINE_PREFIX = regex(r"\s*(?:(?:[\w./@-]{1,200}\.\w{1,8}[:-])?\d{1,7}(?:→|\t|[:|-]))?[+-]?\s*")
"""What a read, a search or a diff puts before a file's line."""
_NAME_STARTS, _NAME_ENDS = regex(r"(?<![\w.-])"), regex(r"(?![\w-]|\.\w)")
_BEFORE_THE_RESULT = regex(r"\n--- (result|error) ---\n")
_OUR_TOOL = regex(r"recall|.*better[-_]compact.*(?:recall|search)")
_OUR_COMMAND = regex(r"better[-_]compact\w*(?: |_+|\.)(?:recall|search)\b")
_REFUSED_AS_UNREAD = regex(r"(?:not|n't|never)(?: yet)?(?: been)? read\b|must (?:first )?read\b", re.IGNORECASE)


class Way(StrEnum):
    READ = "read"
    COMMAND = "command"
    RECALL = "recall"
    SEARCH = "search of the archive"
    REFUSED_EDIT = "edit refused as unread"


class Refetch(NamedTuple):
    item: int
    way: Way
    tokens: int
    """The estimated size of the call and of what it brought back."""


class Removed(NamedTuple):
    """A call that is out of view, in the words that the archive holds."""

    call: str
    output: str
    failed: bool = False
    """Whether the host flagged its result as an error."""

    @classmethod
    def of(cls, item: Item) -> "Removed":
        return cls(item.part.content, item.body.content, item.body.failed)

    @classmethod
    def archived_as(cls, content: str) -> "Removed | None":
        """From an item's `content`. None for an item that is no call."""
        call, *result = _BEFORE_THE_RESULT.split(content, maxsplit=1)
        return cls(call, result[1], failed=result[0] == "error") if result else None


def tally(history: History, refetches: Sequence[Refetch], scale: float = 1.0) -> Refetched:
    """A step that did nothing but fetch again took a request that the host alone would not have made."""
    found = {refetch.item for refetch in refetches}
    steps = {step for index in found if (step := history.items[index].step) is not None}
    requests = sum(
        all(index in found for index in history.steps[step] if history.items[index].kind is Kind.CALL) for step in steps
    )
    return Refetched(len(refetches), round(scale * sum(refetch.tokens for refetch in refetches)), requests)


class Removal:
    """What the cuts so far have taken from one conversation. It judges each later call once."""

    def __init__(
        self, removed: Callable[[], Iterable[Removed]], hidden: Collection[int] = (), transcript: str = ""
    ) -> None:
        """`removed` gives the calls, newest first, and is asked only where a call may have brought some back.

        `hidden` are the items that a plan keeps out of view, and `transcript` names the archive's file.
        """
        self._ask_for_removed, self._hidden, self._transcript = removed, hidden, transcript
        self._items: Sequence[Item] = ()
        self._verdicts: dict[Item, Refetch | None] = {}
        self._naming: dict[str, list[Removed]] = {}

    def refetches(self, history: History, start: int) -> list[Refetch]:
        """Those among the items from `start` on, all of which must have come after the cut."""
        self._items = history.items
        for index, item in enumerate(history.items[start:], start):
            if item.result and item not in self._verdicts:
                self._verdicts[item] = self._refetch_at(index)
        return list(filter(None, map(self._verdicts.get, history.items[start:])))

    @cached_property
    def _removed(self) -> list[Removed]:
        newest, room = [], _MOST_SEARCHED
        for each in self._ask_for_removed():
            newest.append(each)
            if (room := room - len(each.call) - len(each.output)) <= 0:
                break
        return newest

    @cached_property
    def _removed_text(self) -> str:
        return _text_of(self._removed)

    @cached_property
    def _removed_words(self) -> frozenset[str]:
        return frozenset(self._removed_text.split())

    def _refetch_at(self, index: int) -> Refetch | None:
        item = self._items[index]
        if way := self._way_into_the_archive(item):
            return Refetch(index, way, item.tokens)
        if item.action.verb is Verb.EDIT:
            return Refetch(index, Way.REFUSED_EDIT, item.tokens) if self._was_refused_as_unread(item) else None
        if item.action.verb not in (Verb.READ, Verb.SEARCH, Verb.RUN, Verb.TEST, Verb.OTHER, Verb.SKILL):
            return None
        if item.action.quotes_person or item.action.changes or (item.failed and item.action.verb is not Verb.TEST):
            return None
        if not (share := self._share_brought_back(index)) or self._checks_a_change(index):
            return None
        way = Way.READ if item.action.verb in (Verb.READ, Verb.SKILL) else Way.COMMAND
        return Refetch(index, way, item.part.tokens + round(item.body.tokens * share))

    def _way_into_the_archive(self, item: Item) -> Way | None:
        if item.action.verb in (Verb.EDIT, Verb.DELEGATE, Verb.TODO, Verb.PLAN, Verb.REPLY):
            return None
        call = item.part.content
        if _OUR_TOOL.fullmatch(item.part.name) or (item.action.verb is not Verb.SEARCH and _OUR_COMMAND.search(call)):
            return Way.RECALL if REF.search(call) else Way.SEARCH
        return Way.SEARCH if self._transcript and f"{self._transcript}.txt" in call else None

    def _was_refused_as_unread(self, item: Item) -> bool:
        """The host refuses an edit of a file that was never read, too. That is no fault of a cut."""
        return bool(
            item.failed and _REFUSED_AS_UNREAD.search(item.body.text, 0, 500) and self._about(item.action.paths)
        )

    def _about(self, paths: Iterable[str]) -> list[Removed]:
        """The removed calls that name one of these files."""
        names = set(map(base_name, paths))
        for name in names.difference(self._naming):
            self._naming[name] = [each for each in self._removed if _names(each.call, name)]
        return [each for name in names for each in self._naming[name]]

    def _share_brought_back(self, index: int) -> float:
        """The share of the result that had been removed and was nowhere in view. It is 0 where that is too little."""
        item = self._items[index]
        is_read = item.action.verb is Verb.READ
        # Two files can have many lines in common.
        sources = self._about(item.action.paths) if is_read and item.action.paths else self._removed
        if not sources:
            return 0
        whole, lines = Removed.of(item), _sampled_lines(item.body.text)
        if not lines or item.body.attachments:
            looks = item.action.verb in (Verb.READ, Verb.SEARCH)
            return float(looks and whole in sources and whole not in self._in_view(index))
        removed = self._removed_text if sources is self._removed else _text_of(sources)
        # Most results are new, and a few of their lines show that.
        probes = lines[::_LINES_TO_A_PROBE]
        if sources is self._removed:
            # A word that was never removed spares a search of the text. The outer ones may be parts of words there.
            probes = [line for line in probes if self._removed_words.issuperset(line.split()[1:-1])]
        if not any(line in removed for line in probes):
            return 0
        in_view = _text_of(self._in_view(index))
        back = [line for line in lines if line in removed and line not in in_view]
        share = len(back) / len(lines)
        if share * item.body.tokens >= _MANY_TOKENS:
            return share
        is_telling = share * len(item.body.text) >= _FEWEST_CHARACTERS or is_read or whole in sources
        return share if share >= 0.5 and is_telling else 0

    def _in_view(self, stop: int) -> list[Removed]:
        shown = (item for index, item in enumerate(self._items[:stop]) if item.result and index not in self._hidden)
        return list(map(Removed.of, shown))

    def _checks_a_change(self, index: int) -> bool:
        """A test, or a command that the agent runs time and again, would have been run anew without the cut too."""
        item = self._items[index]
        if item.action.verb in (Verb.READ, Verb.SEARCH, Verb.SKILL):
            return False
        command = item.action.subject or item.part.content
        if sum(f"{command}\n" in f"{each.call}\n" for each in self._removed) > 1:
            return True
        shown = (each for at, each in enumerate(self._items[:index]) if at not in self._hidden)
        return item.action.verb is Verb.TEST and any(each.action.changes for each in shown)


def _names(text: str, file: str) -> bool:
    """Whether the file's name stands in the text, and not as a part of a longer one."""
    at = text.find(file) if file else -1
    while at >= 0:
        if _NAME_STARTS.match(text, at) and _NAME_ENDS.match(text, at + len(file)):
            return True
        at = text.find(file, at + 1)
    return False


def _sampled_lines(text: str) -> list[str]:
    """Lines from all over the text that are long enough to be told from others."""
    lines = [line for line in text.split("\n") if len(line) >= _SHORTEST_LINE]
    spread = lines[:: max(len(lines) // _LINES_SAMPLED, 1)]
    bare = (_LINE_PREFIX.sub("", line[:_LONGEST_LINE], count=1).rstrip() for line in spread)
    return list(dict.fromkeys(line for line in bare if len(line) >= _SHORTEST_LINE))


def _text_of(calls: Iterable[Removed]) -> str:
    """A call's own text counts too, since it holds what an edit wrote."""
    return "\n".join(piece for call in calls for piece in (call.call, call.output))
