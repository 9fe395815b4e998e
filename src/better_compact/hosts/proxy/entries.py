"""A request's messages, each read once however often the client sends it."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain, compress, count
from operator import itemgetter, ne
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
    so_far: bytes = b""
    """A hash of every mark up to and including this one."""


class Reading(NamedTuple):
    pieces: Sequence[Raw] = ()
    entries: Sequence[Entry] = ()
    """One for each piece, up to the first that cannot be read."""
    fault: str = ""
    """Why that one cannot."""

    @property
    def messages(self) -> list[Any]:
        return list(map(itemgetter(0), self.entries))

    def shared_with(self, pieces: Sequence[Raw]) -> int:
        """How many opening pieces are the same, byte for byte."""
        return next(compress(count(), map(ne, self.pieces, pieces)), min(len(self.pieces), len(pieces)))

    def stems(self, scope: str) -> Iterator[str]:
        """Hashes of the history up to each of the model's replies, longest first. With no reply, one of it all."""
        replies = (entry for entry in reversed(self.entries) if entry.is_reply)
        for entry in chain([next(replies, self.entries[-1])], replies):
            yield blake2b(scope.encode() + entry.so_far, digest_size=16).hexdigest()


def read(format: Format, pieces: Sequence[Raw], known: Iterable[Reading]) -> Reading:
    """`known` are other requests in the same format. The one that opens most like this spares us its messages."""
    likenesses = ((reading.shared_with(pieces), reading) for reading in known)
    shared, earlier = max(likenesses, key=itemgetter(0), default=(0, Reading()))
    entries = list(earlier.entries[:shared])
    for at in range(len(entries), len(pieces)):
        try:
            is_known = at < len(earlier.entries) and pieces[at] == earlier.pieces[at]
            entry = earlier.entries[at] if is_known else _entry(format, at, pieces[at])
        except InvalidInput as error:
            return Reading(pieces, entries, str(error))
        before = entries[-1].so_far if entries else b""
        so_far = blake2b(before + entry.mark, digest_size=16).digest() if entry.mark else before
        entries.append(entry._replace(so_far=so_far))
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
