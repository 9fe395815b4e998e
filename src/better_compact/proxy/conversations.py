"""Tells conversations apart by what was said in them.

A request continues a conversation if it holds all of that one's last request, up to the model's last reply. Any other
request opens a new one: see `engine/continuity.py`. A plan is only ever applied to the content that it was made for,
whichever conversation holds it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import chain, compress, count
from operator import itemgetter, ne
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw

from better_compact.core.history import ASSISTANT_KINDS, Kind
from better_compact.engine.continuity import Continuity
from better_compact.engine.session import Session
from better_compact.engine.session_cache import SessionCache
from better_compact.engine.workspace import Folder, folder_at
from better_compact.errors import InvalidInput, Warnings
from better_compact.formats import Format
from better_compact.formats.conversation import read_message
from better_compact.formats.http import Splicer, parse
from better_compact.store import Store
from better_compact.store.ids import branch_id, random_id, stored_id

# Clients change or drop these between the requests of one conversation.
_PASSING_KINDS = frozenset({Kind.SYSTEM, Kind.REMINDER, Kind.REASONING, Kind.BLANK})

_SESSION_HEADERS = ("x-better-compact-session", "thread-id")
_REWRITTEN_BY_VERSION_2 = re.compile(r"[^A-Za-z0-9_.:-]")

MOST_IN_MEMORY = 64
MOST_BYTES_IN_MEMORY = 128 * 2**20


def session_named_in(headers: Mapping[str, str]) -> str:
    """Exactly the id that the client sent. `headers` are decoded as Latin-1, which keeps every byte."""
    for header in _SESSION_HEADERS:
        if value := headers.get(header):
            try:
                return value.encode("latin-1").decode("utf-8")
            except UnicodeError:
                raise InvalidInput(
                    f"The id in the header {header} is not UTF-8. Send it as UTF-8, or use an ASCII id."
                ) from None
    return ""


class Entry(NamedTuple):
    message: Any
    mark: bytes
    """Stands for what was said, whatever its cache markers and spelling."""
    is_reply: bool
    has_results: bool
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

    def stems(self, scope: str, *, with_results: bool = False) -> Iterator[str]:
        """Hashes of the history up to each of the model's replies, longest first. With no reply, one of it all."""
        replies = (entry for entry in reversed(self.entries) if entry.is_reply or (with_results and entry.has_results))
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
    return Entry(
        message,
        mark,
        any(part.kind in ASSISTANT_KINDS for part in said),
        any(part.kind is Kind.RESULT for part in said),
    )


class Tracked(Session):
    """A conversation behind the proxy."""

    def __init__(
        self,
        store: Store,
        id: str,
        trunk: str | None,
        format: Format,
        project: str,
        warnings: Warnings,
        workspace: Folder | None,
    ) -> None:
        super().__init__(
            store, id, format, trunk=trunk, project=project, workspace=workspace, warnings=warnings, reuses_patches=True
        )
        self.format = format
        self.reading, self.splicer = Reading(), Splicer()
        self.fields: dict[str, Raw] = {}
        """All of its last request but the history."""
        self.requests = 0
        self.memory = 0
        """The bytes of its last request."""


class Conversations:
    """Safe to share between threads."""

    def __init__(self, store: Store, project: str, warnings: Warnings, workspace: Path | None = None) -> None:
        # Anyone on this machine can reach the port, so no file outside the folder is opened.
        self._workspace = folder_at(workspace, is_confined=True)
        self._store, self._project, self._warnings = store, project, warnings
        self._continuity = Continuity(store.bookmarks)
        self._held = SessionCache[Tracked](MOST_IN_MEMORY, MOST_BYTES_IN_MEMORY, lambda each: each.memory)

    def read(self, format: Format, pieces: Sequence[Raw]) -> Reading:
        return _read(format, pieces, [each.reading for each in self._held if each.format is format])

    def find(self, format: Format, name: str, reading: Reading, size: int) -> Tracked:
        """`name` is what the client calls its session, if anything."""
        trunk = stored_id(name) if name else None
        # With no name, two people may have had the same replies, and differ only in what their tools returned.
        stems = reading.stems(f"3 {format.name} {name}", with_results=trunk is None)
        # Version 2 stored a conversation under a rewritten name. Its history shows whose it is.
        older = reading.stems(f"{format.name} {_REWRITTEN_BY_VERSION_2.sub('_', name[:100])}")
        id = self._continuity.session_for(
            chain(stems, older), lambda: branch_id(trunk) if trunk else random_id("proxy")
        )
        tracked = self._held.get(
            id, lambda: Tracked(self._store, id, trunk, format, self._project, self._warnings, self._workspace)
        )
        tracked.reading, tracked.memory = reading, size
        # Asking again makes room for its new size.
        return self._held.get(id, lambda: tracked)
