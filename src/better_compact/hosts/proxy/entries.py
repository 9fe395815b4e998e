"""A request's messages, each read once however often the client sends it."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import Raw

from better_compact.errors import InvalidInput
from better_compact.formats.base import Format
from better_compact.formats.conversation import read_message
from better_compact.formats.http.request import parse
from better_compact.history.parts import ASSISTANT_KINDS, Kind

# Clients change or drop these between the requests of one conversation.
_PASSING_KINDS = frozenset({Kind.SYSTEM, Kind.REMINDER, Kind.REASONING, Kind.BLANK})


class Entry(NamedTuple):
    message: Any
    mark: bytes
    """Stands for what was said, whatever its cache markers and spelling."""
    is_reply: bool


class Reading(NamedTuple):
    pieces: Sequence[Raw] = ()
    entries: Sequence[Entry] = ()
    """One for each piece, up to the first that cannot be read."""
    fault: str = ""
    """Why that one cannot."""

    def shared_with(self, pieces: Sequence[Raw]) -> int:
        """How many opening pieces are the same, byte for byte."""
        pairs = enumerate(zip(self.pieces, pieces, strict=False))
        return next((at for at, (old, new) in pairs if old != new), min(len(self.pieces), len(pieces)))

    def stems(self, scope: str) -> Iterator[str]:
        """Hashes of the history up to each of the model's replies, longest first. With no reply, one of it all."""
        marks = [entry.mark for entry in self.entries]
        said, ends = memoryview(b"".join(marks)), list(accumulate(map(len, marks)))
        stops = [end for end, entry in zip(ends, self.entries, strict=True) if entry.is_reply] or [len(said)]
        running, hashes, start = blake2b(scope.encode(), digest_size=16), [], 0
        for stop in stops:
            running.update(said[start:stop])
            hashes.append(running.hexdigest())
            start = stop
        return reversed(hashes)


def read(format: Format, pieces: Sequence[Raw], earlier: Reading) -> Reading:
    entries = []
    for at, piece in enumerate(pieces):
        if at < len(earlier.entries) and piece == earlier.pieces[at]:
            entries.append(earlier.entries[at])
            continue
        try:
            entries.append(_entry(format, at, piece))
        except InvalidInput as error:
            return Reading(pieces, entries, str(error))
    return Reading(pieces, entries)


def _entry(format: Format, at: int, piece: Raw) -> Entry:
    try:
        parsed = parse(piece)
    except (ValueError, RecursionError):
        raise InvalidInput(f"Message {at} cannot be read as JSON.") from None
    message, parts = read_message(format, at, parsed, owned=False)
    said = [part for part in parts if part.kind not in _PASSING_KINDS]
    mark = "".join(f"{part.kind} {part.call_id!a} {part.ref}\n" for part in said).encode()
    return Entry(message, mark, any(part.kind in ASSISTANT_KINDS for part in said))
