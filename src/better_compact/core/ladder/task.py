"""Finds the task: what the agent fetched because the person named it, such as a file, an issue, a ticket or a page.

Nothing is guessed about which words of a prompt are names. Each call says what it fetched, and that is looked for in
what the person wrote before it.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from better_compact.core.actions import Verb
from better_compact.core.history import OWN_COMMAND, Item, Kind
from better_compact.core.patterns import regex
from better_compact.core.text import base_name, words_in

_MOST_FETCHES = 4
"""Of one name after one mention. An issue takes a few calls to read, and later ones are the work on it."""
_PROMPTS_FOR_CODE = 2
"""Source code is the task only for so many prompts. After that it is a file in work like any other."""
_LONGEST_ON_CODE = 1_500
"""A longer prompt holds the task itself, and only points into the code, as a review or a traceback does."""
_PROMPTS_SEARCHED = 3
"""A fetch follows its mention closely, though a question and its answer may come between."""
_SHORT_PROMPT, _LONGEST_PROMPT, _LONGEST_CALL = 600, 20_000, 600

_CODE = regex(
    r"\.(?:py|pyi|[cm]?[jt]sx?|go|rs|java|kt|scala|swift|[ch](?:pp|c|xx)?|cs|rb|php|lua|exs?|sh|s?css|vue|svelte|log)\Z"
)
_DOCUMENT = regex(r"\.(?:md|mdx|markdown|txt|rst|adoc|org|pdf|docx?|odt|rtf|feature)\Z")
_DATA = regex(r"\.(?:json|ya?ml|toml|xml|html?|csv|xlsx?|proto|graphql|sql|ipynb)\Z")
_URL = regex(r"https?://([^\s\"'<>()\[\]\\#`]+)")
_FILE_NAME = regex(r"[\w.-]+\.[a-z]{1,8}\b")
_TICKET = regex(r"(?<![a-z0-9])[a-z][a-z0-9]{1,9}-\d{1,7}(?![a-z0-9])")
_OPAQUE_ID = regex(r"(?<![a-z0-9])(?=[a-z]*\d)[a-z0-9]{7,64}(?![a-z0-9])")
_NUMBER = regex(r"(?<![a-z0-9.>&-])\d{1,7}(?![a-z0-9>]|\.\d)")
_TRACKER = regex(r"(?<![a-z])(?:issue|pr|pull|mr|merge.?request|ticket|bug|story|work.?item|discussion)s?(?![a-z])")
_ONE_ELEMENT = regex(r"<([\w-]+-[\w-]+|\w+_\w+)>.*</\1>\s*", re.DOTALL)
_CAMEL_CASE = regex(r"(?<=[a-z])(?=[A-Z])")
_UUID_DASHES = regex(r"([0-9a-f]{8})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{12})")


class Fetch(NamedTuple):
    item: int
    mention: int
    """The item in which the person named it."""


class _Mention:
    """Something that the person wrote."""

    def __init__(self, item: int, text: str) -> None:
        self.item = item
        self._text = text

    @cached_property
    def text(self) -> str:
        half = _LONGEST_PROMPT // 2
        text = self._text if len(self._text) <= _LONGEST_PROMPT else f"{self._text[:half]}\n{self._text[-half:]}"
        return _plain(text)

    @cached_property
    def ids(self) -> frozenset[str]:
        """A long text is mostly pasted, and full of hashes. There only those in an address count."""
        pointing = self.text if len(self.text) <= _SHORT_PROMPT else " ".join(_URL.findall(self.text))
        return frozenset([*_TICKET.findall(self.text), *_OPAQUE_ID.findall(pointing), *_NUMBER.findall(self.text)])

    def holds(self, name: str) -> bool:
        if not name or name not in self.text:
            return False
        return re.search(rf"(?<![a-z0-9_.-]){re.escape(name)}(?![a-z0-9_-]|\.[a-z0-9])", self.text) is not None

    def names_file(self, path: str) -> bool:
        """A document also goes by its name without the suffix, as in "follow the README", or by its folder."""
        path = _plain(path)
        name = base_name(path)
        if self.holds(name):
            return True
        if not _DOCUMENT.search(name):
            return False
        folders = path.split("/")[-3:-1]
        in_named_folder = bool(folders) and f"{folders[-1]}/" in self.text and self._ends_a_path(f"{folders[-1]}/")
        in_named_folder |= len(folders) == 2 and self._ends_a_path("/".join(folders))
        return in_named_folder or (len(stem := name.rpartition(".")[0]) > 2 and self.holds(stem))

    def _ends_a_path(self, folder: str) -> bool:
        return folder in self.text and bool(re.search(rf"{re.escape(folder)}(?![a-z0-9_-]|/[a-z0-9_.])", self.text))


class Task:
    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        self._mentions = [_Mention(index, text) for index, item in enumerate(items) if (text := _persons_text(item))]
        self._places = [mention.item for mention in self._mentions]

    def fetches(self, indexes: Sequence[int]) -> list[Fetch]:
        """Those of the items that fetched the task. The newest task comes first, and within it the oldest fetch."""
        fetches, counts = [], Counter[tuple[int, str]]()
        for index in indexes:
            if found := self._named(index):
                mention, name = found
                counts[mention, name] += 1
                # A long file takes many reads.
                if counts[mention, name] <= _MOST_FETCHES or self._items[index].action.reads:
                    fetches.append(Fetch(index, mention))
        return sorted(fetches, key=lambda fetch: (-fetch.mention, fetch.item))

    def names_file(self, path: str) -> bool:
        """Whether the file is part of the task now."""
        mentions = self._mentions[-_PROMPTS_FOR_CODE:] if is_code(path) else self._mentions
        return any(mention.names_file(path) for mention in mentions)

    def _named(self, index: int) -> tuple[int, str] | None:
        """The mention that led to this call, and the name that they share."""
        item = self._items[index]
        if index and self._items[index - 1].part.subject == OWN_COMMAND:
            return index - 1, OWN_COMMAND
        if item.result is None or item.failed or item.action.changes or not item.body.content.strip():
            return None
        stop = bisect_right(self._places, index - 1)
        paths = _paths_read(item)
        for path in paths:
            start = len(self._mentions) - _PROMPTS_FOR_CODE if is_code(path) else 0
            for mention in reversed(self._mentions[max(start, 0) : stop]):
                if mention.names_file(path) and not (is_code(path) and len(mention.text) > _LONGEST_ON_CODE):
                    return mention.item, base_name(path)
        if item.action.verb not in (Verb.RUN, Verb.OTHER, Verb.SEARCH, Verb.READ) or item.action.quotes_person:
            return None
        names = list(_names_in(item))
        for mention in reversed(self._mentions[max(stop - _PROMPTS_SEARCHED, 0) : stop] if names else []):
            for name, is_id in names:
                if name in mention.ids if is_id else mention.holds(name):
                    return mention.item, name
        return None


def is_code(path: str) -> bool:
    return _CODE.search(path) is not None


def _persons_text(item: Item) -> str:
    if item.kind is Kind.PROMPT:
        # On the wire a subagent's report cannot be told from a prompt. It stays, but it sets no task.
        return "" if _ONE_ELEMENT.fullmatch(item.part.text) else item.part.text
    return item.body.text if item.action.quotes_person else item.body.typed


def _paths_read(call: Item) -> list[str]:
    action = call.action
    # A picture or a document comes back with no lines.
    unparsed = [action.subject] if action.verb is Verb.READ and call.body.attachments else []
    return [read.path for read in action.reads] or unparsed


def _names_in(call: Item) -> Iterator[tuple[str, bool]]:
    """What the call asks for, each with whether it is an id. A long call brings something, and fetches nothing."""
    action = call.action
    asked = action.command or " ".join(words_in(action.scope))
    is_on_files = action.verb is Verb.SEARCH and (action.command or "__" not in call.part.name)
    if len(asked) > _LONGEST_CALL or action.reads or is_on_files:
        return
    text = _plain(asked)
    yield from ((url.rstrip("/.,;"), False) for url in _URL.findall(text))
    # A tool that only looks brings the file that it names. A command may do anything with one.
    only_looks = not (action.command or action.is_act)
    files = _FILE_NAME.findall(text)
    yield from ((name, False) for name in files if _DOCUMENT.search(name) or (only_looks and _DATA.search(name)))
    yield from ((name, True) for name in (*_TICKET.findall(text), *_OPAQUE_ID.findall(text)))
    # A bare number names something only to a tracker.
    if _TRACKER.search(_CAMEL_CASE.sub(" ", f"{call.part.name} {asked}").lower()):
        yield from ((number, True) for number in _NUMBER.findall(text))


def _plain(text: str) -> str:
    """One spelling for names that can be written in several ways."""
    return _UUID_DASHES.sub(
        r"\1\2\3\4\5",
        unquote(text.replace("%20", "+")).lower().replace("//www.", "//").replace("\\ ", " ").replace("\\", "/"),
    )
