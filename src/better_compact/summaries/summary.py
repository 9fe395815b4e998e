"""The fixed shape of a summary. A model's reply is taken apart and written out again, so no line is of its design."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from better_compact.core.text import one_line
from better_compact.core.tokens import estimate_tokens
from better_compact.summaries.exchange import Rejected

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
