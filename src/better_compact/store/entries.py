"""What a search knows of one archived record, and how it is shown as a hit."""

import heapq
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from better_compact.core.history import Kind
from better_compact.core.terms import distinct_terms_in, words_in
from better_compact.core.text import from_bytes, one_line, to_bytes
from better_compact.store import Hit, Query
from better_compact.store.passages import passages

NARRATION = "narration"
"""The kind of speech that leads to a call, as against a turn's final reply."""

_LINES = 3
_WRITES = re.compile("edit|write|patch", re.IGNORECASE)
_LINE_WIDTH = 200
_SUBJECT_WIDTH = 120
_MOST_FILES = 20
_LONGEST_COMMAND = 1_000

_ARGUMENT = r"^(?:{})(?:\[\d+\])?:[ \n]([^\n]+)"
_PATH_ARGUMENT = re.compile(
    _ARGUMENT.format(r"(?:\w{1,20}_)?(?:paths?|files?)|filePath|filename") + r"|^\*\*\* \w+ (?:File|to): ([^\n]+)", re.M
)
_COMMAND_ARGUMENT = re.compile(r"^(?:command|cmd)(?:\[\d+\])?:[ \n]", re.M)
_NEXT_ARGUMENT = re.compile(r"\n(?!command\[)[a-z]\w*(?:\[\d+\])?:[ \n]")
_TOPIC_ARGUMENT = re.compile(_ARGUMENT.format("pattern|query|url|description|name|skill|prompt"), re.M)
_PATH_IN_COMMAND = re.compile(r"""[^\s'"`;|&<>()=:,*$]+""")
_FILE_NAME = re.compile(r"[./]|^[A-Z][a-z]+file$")
_OWN_CALL = re.compile(
    rb"recall\n|\S*better.compact\S*\n|\S+\n(?:command|cmd): better-compact (?:search|recall) [^\n;&|]*\n"
)
_OWN_ANSWER = re.compile(rb"bc:\d{18}|Nothing archived matches")
_SEALED = re.compile(rb"\[application/[\w-]+ bc:\d+\]")


class Call(NamedTuple):
    """Read off a call's archived text, so it is the same for every host and for every release's transcripts."""

    tool: str = ""
    subject: str = ""
    files: tuple[str, ...] = ()
    failed: bool = False

    @property
    def label(self) -> bytes:
        return to_bytes(f"{self.tool} {self.subject}{' failed' * self.failed}")

    def passes(self, query: Query) -> bool:
        """An MCP tool also answers to its name without the server's."""
        names = ("", self.tool.lower(), self.tool.lower().rpartition("__")[2])
        wanted = _bounded(query.file)
        # A call may name by a relative path what is asked for by an absolute one.
        is_named = (wanted in path or wanted.endswith(path) for path in map(_bounded, self.files))
        return query.tool.lower() in names and (not query.file or any(is_named))


class Entry(NamedTuple):
    kind: str
    ref: str
    data: bytes
    result_ref: str
    result_start: int
    """Where in `data` a call's result starts."""
    turn: int | None
    time: float | None

    @property
    def is_searchable(self) -> bool:
        """An earlier search or recall holds the query word for word, and nothing that is not archived already."""
        is_own = self.kind == Kind.CALL and _OWN_CALL.match(self.data) and _OWN_ANSWER.search(self.data)
        return bool(self.data.strip()) and not (is_own or _SEALED.fullmatch(self.data))

    def call(self) -> Call:
        if self.kind != Kind.CALL:
            return Call()
        text = from_bytes(self.data[: self.result_start]).removesuffix("\n--- result ---\n")
        tool, _, arguments = text.removesuffix("\n--- error ---\n").partition("\n")
        files = [path or patched for path, patched in _PATH_ARGUMENT.findall(arguments)]
        topic = _TOPIC_ARGUMENT.search(arguments)
        if found := _COMMAND_ARGUMENT.search(arguments):
            command = _NEXT_ARGUMENT.split(arguments[found.end() : found.end() + _LONGEST_COMMAND])[0]
            command = _COMMAND_ARGUMENT.sub("", command)
            # What follows the first line of a here-document is data.
            script, _, rest = command.partition("<<")
            named = _PATH_IN_COMMAND.findall(f"{script} {rest.partition(chr(10))[0]}")
            subject = command if named[1:] or not files else files[-1]
            files += [word for word in named if _FILE_NAME.search(word) and word.strip("./")]
        elif topic and (not files or "pattern: " in topic[0]):
            subject = topic[1]
        else:
            # Arguments are sorted, so a `path:` within a file's content comes before the real one.
            subject = files[-1] if files else arguments
        failed = text.endswith("\n--- error ---\n")
        return Call(tool, one_line(subject, _SUBJECT_WIDTH), tuple(dict.fromkeys(files))[-_MOST_FILES:], failed)


def last_component(path: str) -> str:
    """Every call that passes the filter `path` has this in one of its files."""
    return _bounded(path)[:-1].rpartition("/")[2]


def _bounded(path: str) -> str:
    return "/".join(["", *(part for part in re.split(r"[/\\]", path) if part not in ("", ".")), ""])


class _Line(NamedTuple):
    at: int
    """Where in the record's bytes it matches."""
    terms: frozenset[str] = frozenset()


def hit_of(entry: Entry, text: str, weights: Mapping[str, float], passage: int) -> Hit:
    """`weights` are those of the terms of `text`, and `passage` the one that matched best."""
    exact = list(islice(_exact_lines(entry, text), _LINES)) if text else []
    lines = exact or _best_lines(entry, weights, passage) or [_Line(_first_word(entry))]
    # A result's own ref gives just what the tool returned. The call comes too where it is a part of the match.
    in_call = distinct_terms_in(entry.data[: entry.result_start]) & weights.keys() if not exact else set()
    is_result = bool(entry.result_ref) and lines[0].at >= entry.result_start and in_call <= lines[0].terms
    start = entry.result_start if is_result else 0
    shown = [_shown(entry.data, start, line.at) for line in lines if line.at >= start]
    call = entry.call()
    source = f"{call.tool} {call.subject}".strip() or (Kind.SPEECH.value if entry.kind == NARRATION else entry.kind)
    hit = Hit(entry.result_ref if is_result else entry.ref, shown[0][1], source, shown[0][0])
    hit.turn, hit.time, hit.tool, hit.subject = entry.turn, entry.time, call.tool, call.subject
    hit.lines, hit.exact = tuple(sorted(dict(shown).items())), bool(exact)
    return hit


def _exact_lines(entry: Entry, text: str) -> Iterator[_Line]:
    """Those in the same case if there are any, and those in a result before those in its call."""
    whole = from_bytes(entry.data)
    pattern = re.compile(re.escape(text), re.NOFLAG if text in whole else re.IGNORECASE)
    result = len(from_bytes(entry.data[: entry.result_start])) if entry.result_ref else 0
    found = pattern.search(whole, result) or pattern.search(whole)
    while found:
        yield _Line(len(whole[: found.start()].encode("utf-8", "surrogatepass")))
        found = pattern.search(whole, whole.find("\n", found.start()) + 1 or len(whole))


def _best_lines(entry: Entry, weights: Mapping[str, float], passage: int) -> list[_Line]:
    lines = []
    at, stop = next(islice(passages(entry.data), passage, None), (0, 0))
    for line in entry.data[at:stop].split(b"\n"):
        if terms := distinct_terms_in(line) & weights.keys():
            lines.append(_Line(at + _place_of(max(sorted(terms), key=weights.__getitem__), line), frozenset(terms)))
        at += len(line) + 1
    return heapq.nlargest(_LINES, lines, key=lambda line: sum(weights[term] for term in sorted(line.terms)))


def _place_of(term: str, line: bytes) -> int:
    if len(line) <= _LINE_WIDTH:
        return 0
    # A script without spaces has the term as it stands, somewhere in one long word.
    if not term.isascii() and term.encode() in line:
        return line.index(term.encode())
    return line.index(next(word for word in words_in(line) if term in distinct_terms_in(word)))


def _first_word(entry: Entry) -> int:
    # An edit's result says only that it worked, and is the same for every edit of a file.
    has_result = entry.result_ref and entry.data[entry.result_start :].strip() and not _WRITES.search(entry.call().tool)
    start = entry.result_start if has_result else 0
    return len(entry.data) - len(entry.data[start:].lstrip())


def _shown(data: bytes, start: int, at: int) -> tuple[int, str]:
    """The number of the line at `at`, counted from `start`, and as much of it around `at` as a hit has room for."""
    opening = max(data.rfind(b"\n", start, at) + 1, start)
    before = data[max(opening, at - 4 * _LINE_WIDTH) : at].decode("utf-8", "ignore")
    after = data[at : at + 4 * _LINE_WIDTH].partition(b"\n")[0].decode("utf-8", "ignore")
    room = max(_LINE_WIDTH // 3, _LINE_WIDTH - len(after))
    text = before + after if len(before) <= room else f"…{before[1 - room :]}{after}"
    return data.count(b"\n", start, at) + 1, one_line(text, _LINE_WIDTH) or "(blank)"
