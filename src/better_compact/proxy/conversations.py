"""Tells conversations apart by what was said in them.

A request continues a conversation if it holds all of that one's last request, up to the model's last reply. Any other
request opens a new one, which still finds the plans that fit it: so a fork, or a conversation wound back, keeps its
prefix. A plan is only ever applied to the content that it was made for, whichever conversation holds it.
"""

import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain, compress, count
from operator import itemgetter, ne
from typing import Any, NamedTuple

from msgspec import Raw

from better_compact.core.history import ASSISTANT_KINDS, Kind
from better_compact.engine.session import Session, SessionCache
from better_compact.errors import InvalidInput, Warnings
from better_compact.formats import Format, read_message
from better_compact.formats.http import Splicer, parse
from better_compact.store import BRANCH_MARK, Store

# Clients change or drop these between the requests of one conversation.
_PASSING_KINDS = frozenset({Kind.SYSTEM, Kind.REMINDER, Kind.REASONING, Kind.BLANK})

MOST_IN_MEMORY = 64
MOST_BYTES_IN_MEMORY = 128 * 2**20


# A request's messages, each read once however often the client sends it.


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


def _read(format: Format, pieces: Sequence[Raw], known: Iterable[Reading]) -> Reading:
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


class Tracked(Session):
    """A conversation behind the proxy."""

    def __init__(self, store: Store, id: str, format: Format, project: str, warnings: Warnings) -> None:
        super().__init__(store, id, format, project=project, warnings=warnings)
        self.conversation.reuses_patches = True
        self.stem, self.reading, self.splicer = "", Reading(), Splicer()
        self.requests = 0


class Conversations:
    """Safe to share between threads."""

    def __init__(self, store: Store, project: str, warnings: Warnings) -> None:
        self._store, self._project, self._warnings = store, project, warnings
        store.bookmarks.sweep()
        self._by_stem = SessionCache[Tracked](MOST_IN_MEMORY, MOST_BYTES_IN_MEMORY)
        self._lock = threading.Lock()

    def read(self, format: Format, pieces: Sequence[Raw]) -> Reading:
        return _read(format, pieces, [each.reading for each in self._by_stem if each.format is format])

    def find(self, format: Format, name: str, reading: Reading, size: int) -> Tracked:
        """`name` is what the client calls its session, if anything."""
        stems = reading.stems(f"{format.name} {name}")
        stem = next(stems)
        with self._lock:
            found = self._take(format, chain([stem], stems))
            tracked = found or self._tracked(f"{name or 'proxy'}{BRANCH_MARK}{secrets.token_hex(6)}", format)
            if tracked.stem != stem:
                self._store.bookmarks.move(tracked.id, tracked.stem, stem)
            tracked.stem, tracked.reading, tracked.memory = stem, reading, size
            return self._by_stem.get(stem, lambda: tracked)

    def _take(self, format: Format, stems: Iterable[str]) -> Tracked | None:
        for stem in stems:
            if tracked := self._by_stem.take(stem):
                return tracked
            if session := self._store.bookmarks.session_at(stem):
                # Another worker may have served it since we did.
                held = (self._by_stem.take(each.stem) for each in self._by_stem if each.id == session)
                tracked = next(held, None) or self._tracked(session, format)
                tracked.stem = stem
                return tracked
        return None

    def _tracked(self, session: str, format: Format) -> Tracked:
        return Tracked(self._store, session, format, self._project, self._warnings)
