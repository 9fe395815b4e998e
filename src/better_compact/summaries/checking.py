"""The fixed shape of a summary. A model's reply is taken apart and written out again, so no line is of its design."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from better_compact.core.text import REF, one_line
from better_compact.core.tokens import estimate_tokens

DECISIONS, FILES, ERRORS, FAILURES, CONSTRAINTS, NEXT = HEADINGS = (
    "Decisions",
    "Files and symbols",
    "Errors verbatim",
    "What failed and why",
    "Constraints",
    "Next step",
)
_SPELLINGS = {heading.lower(): heading for heading in HEADINGS} | {
    "files": FILES,
    "errors": ERRORS,
    "what failed": FAILURES,
    "next steps": NEXT,
}
_HEADING = re.compile(r"[#*_\s]{0,12}(?:\d[.)] )?[*_]{0,2}([A-Za-z&()/ ]{5,30})[*_]{0,2}(?::[*_]{0,2}(.*)|\s*)")
_BULLET = re.compile(r"(?:[-*•+]|\d{1,2}[.)])\s+")
_NOTHING = re.compile(r"[\W_]*(?:none|n/a|nothing)?[\W_]*", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_POINT = 500


_OMITTED = "(omitted)"
_QUOTE = re.compile(r"`([^`]+)`|\"([^\"]+)\"|“([^”]+)”|(?<!\w)'([^']+)'(?!\w)")
_SOUNDS_LIKE_ERROR = re.compile(
    r"error|exception|fail|panic|fatal|denied|refused|not found|no such|cannot|undefined|timed out|fault", re.IGNORECASE
)
_PATH_LIKE = re.compile(r"(?:\b[A-Za-z]:(?=\\))?[\w~.@+/\\-]*[\w/]", re.ASCII)
_ROOTED = re.compile(r"(?:~|\.{1,2}|[A-Za-z]:)?[/\\]+\w")
_EXTENSION = re.compile(r"\w\.[A-Za-z]\w{0,7}$")
_FILE_NAME = re.compile(
    r"\w\.(?:c|cc|cfg|conf|cpp|cs|css|csv|dart|env|exs?|go|h|hpp|html|ini|ipynb|java|[cm]?jsx?|jsonc?|jsonl|kt|lock|log"
    r"|lua|md|php|proto|pyi?|rb|rs|rst|scala|scss|sh|sql|svelte|swift|tf|toml|tsx?|txt|vue|xml|ya?ml|zig)$"
)


class Rejected(Exception):
    """A reply cannot be used. The message completes "its reply ..."."""


class Point(NamedTuple):
    heading: str
    text: str


class Summary(tuple[Point, ...]):
    """Within a heading, the points that matter most come first."""

    @classmethod
    def from_reply(cls, reply: str) -> Self:
        headings, points = _read(reply)
        if missing := [heading for heading in HEADINGS if heading not in headings]:
            raise Rejected(f"was out of shape, with no heading {missing[0]!r}")
        if not points:
            raise Rejected("had nothing under its headings")
        return cls(points)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """The inverse of `text`."""
        return cls(_read(text)[1])

    @classmethod
    def joined(cls, oldest_first: Iterable["Summary"]) -> Self:
        """Merged with no model. Only the newest knows the next step."""
        newest_first = list(oldest_first)[::-1]
        points = (point for age, each in enumerate(newest_first) for point in each if not age or point.heading != NEXT)
        return cls(dict.fromkeys(points))

    @property
    def text(self) -> str:
        lines = []
        for heading in HEADINGS:
            if points := [f"- {point.text}" for point in self if point.heading == heading]:
                lines += [f"{heading}:", *points]
        return "\n".join(lines)

    def within(self, tokens: int) -> Self:
        """The first point under each heading, then the second, for as long as they fit."""
        taken = dict.fromkeys(HEADINGS, 0)
        ranked = []
        for point in self:
            ranked.append((taken[point.heading], HEADINGS.index(point.heading), point))
            taken[point.heading] += 1
        if estimate_tokens(self.text) <= tokens:
            return self
        kept: list[Point] = []
        for *_, point in sorted(ranked):
            if estimate_tokens(type(self)([*kept, point]).text) <= tokens:
                kept.append(point)
        return type(self)(kept)


def _read(text: str) -> tuple[set[str], list[Point]]:
    headings, points, heading = set(), [], None
    for line in _UNPRINTABLE.sub("", text).splitlines():
        found = _HEADING.fullmatch(line)
        if found and (named := _SPELLINGS.get(_plain(found[1]))):
            headings.add(heading := named)
            line = found[2] or ""
        line = line.strip()
        if bullet := _BULLET.match(line):
            line = line[bullet.end() :]
        line = one_line(line, _LONGEST_POINT)
        if heading and not line.startswith("```") and not _NOTHING.fullmatch(line):
            points.append(Point(heading, line))
    return headings, list(dict.fromkeys(points))


def _plain(heading: str) -> str:
    return " ".join(re.findall("[a-z]+", heading.lower().replace("&", " and ").replace("/", " and ")))


# Takes out of a summary the paths, refs and quoted errors that its source does not contain.


def grounded(summary: Summary, source: str) -> Summary:
    source = " ".join(source.split())
    checked = (Point(point.heading, _checked(point, source)) for point in summary)
    kept = Summary(point for point in checked if point.text)
    if not kept:
        raise Rejected("named only what the steps do not contain")
    return kept


def _checked(point: Point, source: str) -> str:
    if point.heading == ERRORS:
        if _is_quoted(point.text.strip("`\"“”'"), source):
            return point.text
        if not _quotes_only(point.text, source):
            return ""

    def quote(found: re.Match[str]) -> str:
        words = found[0][1:-1]
        return _OMITTED if _SOUNDS_LIKE_ERROR.search(words) and not _is_quoted(words, source) else found[0]

    verdicts = []

    def path(found: re.Match[str]) -> str:
        if not _is_path(found[0], point.heading):
            return found[0]
        verdicts.append(_names(source, found[0].removeprefix("./").rstrip("/")))
        return found[0] if verdicts[-1] else _OMITTED

    text = _PATH_LIKE.sub(path, _QUOTE.sub(quote, point.text))
    if point.heading == FILES and verdicts and not any(verdicts):
        return ""
    return REF.sub(lambda ref: ref[0] if _names(source, ref[0]) else _OMITTED, text)


def _quotes_only(text: str, source: str) -> bool:
    """Whether the point quotes something, all of it truly, and has no message of its own outside the quotes."""
    quotes = [found[0][1:-1] for found in _QUOTE.finditer(text)]
    own_message = re.search(r"(?:error|exception|panic|fatal): *\w", _QUOTE.sub("|", text), re.IGNORECASE)
    return bool(quotes) and not own_message and all(_is_quoted(words, source) for words in quotes)


def _is_quoted(words: str, source: str) -> bool:
    return words.removesuffix("…").removesuffix("...").strip() in source


def _is_path(word: str, heading: str) -> bool:
    if _ROOTED.match(word) or _FILE_NAME.search(word):
        return True
    # Elsewhere a slash is as likely to be prose, as in "read/write".
    has_folder = "/" in word.lstrip("/") or "\\" in word
    return has_folder and (heading == FILES or bool(_EXTENSION.search(word)))


def _names(source: str, name: str) -> bool:
    """Whether `name` stands there whole: "data.py" does not name "a.py"."""
    at = source.find(name)
    while at >= 0:
        before, after = source[at - 1 : at] if name[0].isalnum() else "", source[at + len(name) : at + len(name) + 1]
        if not re.search(r"\w", before + after, re.ASCII):
            return True
        at = source.find(name, at + 1)
    return False
