"""The layout of a transcript: plain text that is also the archive, so nothing is stored twice."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from better_compact.history.text import ref_of, to_bytes

OPENING = b"Better Compact transcript, version 1\n"
LISTING = "list"
"""The kind of a record whose lines each start with another record's ref."""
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


def damaged_bytes(data: bytes) -> int:
    """How much of a transcript belongs to no whole record."""
    whole = sum(span.stop + 1 - data.rindex(b"\n=== ", 0, span.start) for span in spans(data))
    return max(len(data.removeprefix(OPENING)) - whole, 0)
