"""The bytes of a transcript. It is plain text that is also the archive, so nothing is stored twice."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from better_compact.core.refs import ref_of
from better_compact.core.text import from_bytes, to_bytes

OPENING = b"Better Compact transcript, version 1\n"
LISTING = "list"
"""The kind of a record whose lines each start with another record's ref."""
MOMENT = "moment"
"""The kind of a record that gives the turn and time of those after it."""
_MOMENT = re.compile(rb"turn (?:(\d{1,9})|unknown), time (?:(\d{4}-[0-9T:-]+Z)|unknown)")
_HEADER = re.compile(rb"\n=== ([a-z]+) (bc:\d{18}) (\d{1,12})(?: result (bc:\d{18}) (\d{1,12}))? ===\n")


class Record(NamedTuple):
    kind: str
    ref: str
    text: str
    result_ref: str = ""
    result: str = ""
    """A call's result. It is the end of `text`, and has a ref of its own."""

    def encode(self) -> bytes:
        body = to_bytes(self.text)
        result = f" result {self.result_ref} {len(to_bytes(self.result))}" if self.result_ref else ""
        return f"\n=== {self.kind} {self.ref} {len(body)}{result} ===\n".encode() + body + b"\n"


class Span(NamedTuple):
    """Where a record's bytes are."""

    kind: str
    ref: str
    start: int
    stop: int
    result_ref: str
    result_start: int

    def record(self, data: bytes) -> Record:
        text, result = from_bytes(data[self.start : self.stop]), from_bytes(data[self.result_start : self.stop])
        return Record(self.kind, self.ref, text, self.result_ref, result)


def spans(data: bytes, *, verify: bool = True) -> Iterator[Span]:
    """Every whole record in `data`. A torn or damaged one is passed over."""
    position = 0
    while header := _HEADER.search(data, position):
        kind, ref, size, result_ref, result_size = (group.decode() for group in header.groups(b""))
        start, stop = header.end(), header.end() + int(size)
        if verify and ref_of(data[start:stop]) != ref:
            position = start - 1
            continue
        yield Span(kind, ref, start, stop, result_ref, stop - int(result_size or 0))
        position = stop


class Moment(NamedTuple):
    turn: int | None = None
    time: float | None = None


def encode_moment(moment: Moment) -> Record:
    when = "unknown"
    with suppress(TypeError, ValueError, OverflowError, OSError):
        when = datetime.fromtimestamp(moment.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")  # type: ignore[arg-type]
    text = f"turn {moment.turn or 'unknown'}, time {when}"
    return Record(MOMENT, ref_of(text.encode()), text)


def decode_moment(data: bytes) -> Moment:
    """Unknown, for a wording that a later release wrote."""
    turn, when = found.groups() if (found := _MOMENT.fullmatch(data)) else (None, None)
    return Moment(int(turn) if turn else None, datetime.fromisoformat(when.decode()).timestamp() if when else None)


def damaged_bytes(data: bytes, whole: list[Span]) -> int:
    """How much of a transcript belongs to none of its whole records."""
    size = sum(span.stop + 1 - data.rindex(b"\n=== ", 0, span.start) for span in whole)
    return max(len(data.removeprefix(OPENING)) - size, 0)
