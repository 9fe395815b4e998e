"""Finds the task: what the agent fetched because the person named it, such as a file, an issue, a ticket or a page.

Nothing is guessed about which words of a prompt are names, or which programs fetch. Each call says what it asked for,
and that is looked for in what the person wrote before it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from better_compact.core.actions import Verb
from better_compact.core.history import OWN_COMMAND, Item, Kind
from better_compact.core.patterns import regex
from better_compact.core.text import base_name, strings_in, words_in

_MOST_FETCHES, _MOST_PAGES = 4, 12
"""Of one name after one mention. An issue takes a few calls to read, a document more, and the rest are work on it."""
_BRIEF_TOKENS = 80
"""So short a result mostly says where the thing is, or how large."""
_SILENT_TOKENS, _OPENING = 25, 300
_PROMPTS_FOR_CODE = 2
"""Source code is the task only for so many prompts. After that it is a file in work like any other."""
_LONGEST_ON_CODE = 1_500
"""A longer prompt holds the task itself, and only points into the code, as a review or a traceback does."""
_PROMPTS_SEARCHED = 3
"""A fetch follows its mention closely, though a question and its answer may come between."""
_SHORT_PROMPT, _LONGEST_PROMPT, _SHORT_CALL, _LONGEST_CALL = 600, 20_000, 600, 4_000

_ANY_TOOL = (Verb.RUN, Verb.OTHER, Verb.SEARCH)
_NEVER_FETCH = (Verb.TODO, Verb.PLAN, Verb.DELEGATE, Verb.REPLY)

_CODE = regex(
    r"\.(?:py|pyi|[cm]?[jt]sx?|go|rs|java|kt|scala|swift|[ch](?:pp|c|xx)?|cs|rb|php|lua|exs?|sh|s?css|vue|svelte|log)\Z"
)
_DOCUMENT = regex(r"\.(?:md|mdx|markdown|txt|rst|adoc|org|pdf|docx?|odt|rtf|feature)\Z")
_DATA = regex(r"\.(?:json|ya?ml|toml|xml|html?|csv|xlsx?|proto|graphql|sql|ipynb)\Z")
_URL = regex(r"https?://([^\s\"'<>()\[\]\\#`]+)")
_SERVER_OR_FOLDER = regex(r"//[\w.:@-]+|\bcd +\S+")
_FILE_NAME = regex(r"(?<![\w.-])[\w.-]+\.[a-z][a-z0-9]{0,9}(?![\w/-]|\.\w|:[a-z])")
_BARE_FILE_NAME = regex(r"(?<!cd )(?<!-C )(?<!\S)(?:\S*[/\\])?([A-Z][\w-]{3,})(?= *(?:$|[|;&]))")
"""One with no suffix, such as TASK or Justfile, as the last word of a command."""
_TICKET = regex(r"(?<![a-z0-9])[a-z][a-z0-9]{1,9}-\d{1,7}(?![a-z0-9])")
_OPAQUE_ID = regex(r"(?<![a-z0-9])(?=[a-z]*\d)[a-z0-9]{7,64}(?![a-z0-9])")
_JOINED_ID = regex(r"(?<![\w-])(?=[a-z_-]*\d)[a-z0-9][a-z0-9_-]{5,80}(?![\w-])")
_NUMBER = regex(r"(?<![a-z0-9.>&-])\d{1,7}(?![a-z0-9>]|\.\d)")
_TRACKED = r"(?<![a-z])(?:issue|pr|pull|mr|merge.?request|ticket|bug|story|work.?item|discussion)s?(?![a-z])"
_TRACKER, _TRACKED_NUMBER = regex(_TRACKED), regex(rf"(?:{_TRACKED}\W{{0,2}}|#)(\d{{1,7}})(?!\w)")
_LONG_NUMBER = 5
_NAMES_AN_ID = regex(r"(?:id|key|number)\Z", re.IGNORECASE)
_SAVED_TO = regex(r"(?:saved|written|stored) (?:to|in|at):? (\S+)")
"""A host puts a long output into a file, and says so first."""
_TITLE = regex(r"(?=.*[a-z] \w)[^\n]{6,200}")
_ONE_ELEMENT = regex(r"<([\w-]+-[\w-]+|\w+_\w+)>.*</\1>\s*", re.DOTALL)
_CAMEL_CASE = regex(r"(?<=[a-z])(?=[A-Z])")
_UUID_DASHES = regex(r"([0-9a-f]{8})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{12})")


class Fetch(NamedTuple):
    item: int
    mention: int
    """The item in which the person named it."""
    name: str


class _Sort(Enum):
    """How a name is looked for in a prompt."""

    FILE = auto()
    BARE_FILE = auto()
    TEXT = auto()
    ID = auto()
    TRACKED_NUMBER = auto()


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
        opaque = [*_OPAQUE_ID.findall(pointing), *_JOINED_ID.findall(pointing)]
        return frozenset([*_TICKET.findall(self.text), *opaque, *_NUMBER.findall(self.text)])

    def names(self, name: str, sort: _Sort) -> bool:
        if sort is _Sort.ID:
            return name in self.ids
        if sort is _Sort.TRACKED_NUMBER:
            return name in self.ids and name in _TRACKED_NUMBER.findall(self.text)
        if sort is _Sort.TEXT:
            return self.holds(name)
        if len(self._text) > _LONGEST_ON_CODE and not _holds_prose_or_data(name):
            return False
        if sort is _Sort.BARE_FILE:
            return name in self._text and self.holds(name.lower())
        # Only a document goes by its name without the suffix.
        return self.holds(name) or (bool(_DOCUMENT.search(name)) and self.names_file(name))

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
        fetches, calls, copies = [], dict[tuple[int, str, bool], set[str]](), dict[str, int]()
        for index in indexes:
            item = self._items[index]
            if (fetch := self._named(index, copies)) is None:
                continue
            is_brief = item.body.tokens < _BRIEF_TOKENS
            if not (item.action.reads or item.failed):
                copies.update(dict.fromkeys(_copies_made_by(item), fetch.mention))
            # A script can print the task and then fail, and a task can quote an error.
            is_error = item.failed and (is_brief or is_code(fetch.name))
            if fetch.name != OWN_COMMAND and (is_error or item.action.changes or not item.body.content.strip()):
                continue
            made = calls.setdefault((fetch.mention, fetch.name, is_brief), set())
            most = _MOST_PAGES if _holds_prose_or_data(fetch.name) and not is_brief else _MOST_FETCHES
            # A long file takes many reads.
            if len(made) < most or item.part.ref in made or item.action.reads:
                made.add(item.part.ref)
                fetches.append(fetch)
        return sorted(fetches, key=lambda fetch: (-fetch.mention, fetch.item))

    def names_file(self, path: str) -> bool:
        """Whether the file is part of the task now."""
        mentions = self._mentions[-_PROMPTS_FOR_CODE:] if is_code(path) else self._mentions
        return any(mention.names_file(path) for mention in mentions)

    def _named(self, index: int, copies: dict[str, int]) -> Fetch | None:
        """`copies` are the files that may hold what an earlier call fetched, each with its mention."""
        item = self._items[index]
        if index and self._items[index - 1].part.subject == OWN_COMMAND:
            return Fetch(index, index - 1, OWN_COMMAND)
        if item.result is None or item.action.verb in _NEVER_FETCH or item.action.quotes_person:
            return None
        stop, first_for_code = bisect_right(self._places, index - 1), len(self._mentions) - _PROMPTS_FOR_CODE
        paths = _paths_read(item)
        for path in paths:
            for mention in reversed(self._mentions[max(first_for_code, 0) if is_code(path) else 0 : stop]):
                if mention.names_file(path) and not (is_code(path) and len(mention.text) > _LONGEST_ON_CODE):
                    return Fetch(index, mention.item, base_name(path))
        is_plain_read = paths and item.action.verb is Verb.READ
        names = [] if is_plain_read else list(_names_in(item))
        for at in reversed(range(max(stop - _PROMPTS_SEARCHED, 0), stop) if names else ()):
            for name, sort in names:
                if self._mentions[at].names(name, sort) and not (at < first_for_code and is_code(name)):
                    return Fetch(index, self._places[at], name)
        files = (*(base_name(path).lower() for path in paths), *(name for name, _ in names))
        return next((Fetch(index, copies[name], name) for name in files if name in copies), None) if copies else None


def is_code(path: str) -> bool:
    return _CODE.search(path) is not None


def _holds_prose_or_data(name: str) -> bool:
    return bool(_DOCUMENT.search(name) or _DATA.search(name))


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


def _asked(call: Item) -> str:
    action = call.action
    return (action.command or " ".join(words_in(action.scope)))[:_LONGEST_CALL]


def _files_in(text: str) -> list[str]:
    return _FILE_NAME.findall(_SERVER_OR_FOLDER.sub("", text))


def _names_in(call: Item) -> Iterator[tuple[str, _Sort]]:
    """What the call asks for."""
    action, asked = call.action, _asked(call)
    is_long = len(asked) > _SHORT_CALL
    # A call that is longer than its result brings something, and fetches nothing.
    if (is_long and call.part.tokens > call.body.tokens) or not (action.command or action.verb in _ANY_TOOL):
        return
    text = _plain(asked)
    is_on_files = action.verb is Verb.SEARCH and (action.command or "__" not in call.part.name)
    if is_on_files or action.verb is Verb.TEST:
        # Patterns are full of names, and only a long answer may be a part of the file. One that spans code too is work.
        files = _files_in(text) if is_on_files and call.body.tokens >= _BRIEF_TOKENS else ()
        if not any(map(is_code, files)):
            yield from ((name, _Sort.FILE) for name in files if _holds_prose_or_data(name))
        return
    yield from ((url.rstrip("/.,;"), _Sort.TEXT) for url in _URL.findall(text))
    yield from ((name, _Sort.FILE) for name in _files_in(text))
    if is_long:
        return
    yield from ((name, _Sort.BARE_FILE) for name in _BARE_FILE_NAME.findall(action.command))
    yield from ((name, _Sort.ID) for pattern in (_TICKET, _OPAQUE_ID, _JOINED_ID) for name in pattern.findall(text))
    if numbers := _NUMBER.findall(text):
        # A short number names something only to a tracker, or where the person said that it is a tracker's.
        is_tracker = _TRACKER.search(_CAMEL_CASE.sub(" ", f"{call.part.name} {asked}").lower())
        yield from ((number, _Sort.ID) for number in numbers if is_tracker or len(number) >= _LONG_NUMBER)
    if not action.command:
        ids = (str(value) for key, value in action.scope.items() if _NAMES_AN_ID.search(key))
        yield from ((number, _Sort.TRACKED_NUMBER) for number in ids)
        yield from ((title, _Sort.TEXT) for title in map(_plain, strings_in(action.scope)) if _TITLE.fullmatch(title))


def _copies_made_by(call: Item) -> list[str]:
    """A fetch that printed nothing may have written to a file that it names, or to one beside the file that it read."""
    is_silent = call.body.tokens < _SILENT_TOKENS and not call.action.command.startswith("git ")
    named = _files_in(_plain(_asked(call))) if is_silent else []
    converted = [f"{name.rpartition('.')[0]}.{suffix}" for name in named for suffix in ("txt", "md")]
    announced = [base_name(path).rstrip(".") for path in _SAVED_TO.findall(call.body.text[:_OPENING].lower())]
    return [*filter(_holds_prose_or_data, named), *converted, *announced]


def _plain(text: str) -> str:
    """One spelling for names that can be written in several ways."""
    return _UUID_DASHES.sub(
        r"\1\2\3\4\5",
        unquote(text.replace("%20", "+")).lower().replace("//www.", "//").replace("\\ ", " ").replace("\\", "/"),
    )
