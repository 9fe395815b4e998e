"""Tells conversations apart by what was said in them.

A request continues a conversation if it holds all of that one's last request, up to the model's last reply. Any other
request opens a new one, which still finds the plans that fit it: so a fork, or a conversation wound back, keeps its
prefix. A plan is only ever applied to the content that it was made for, whichever conversation holds it.
"""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec import Raw

from better_compact.engine.live import LiveSession
from better_compact.formats.base import Format
from better_compact.formats.http.request import Splicer
from better_compact.hosts.proxy.bookmarks import Bookmarks
from better_compact.hosts.proxy.clients import Client
from better_compact.hosts.proxy.entries import Reading, read
from better_compact.store import Store
from better_compact.store.sessions import BRANCH_MARK

MOST_IN_MEMORY = 64
MOST_BYTES_IN_MEMORY = 128 * 2**20


@dataclass(eq=False)
class Tracked:
    live: LiveSession
    stem: str = ""
    reading: Reading = Reading()  # noqa: RUF009
    size: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held to use `live`."""
    splicer: Splicer = field(default_factory=Splicer)
    requests: int = 0
    usage: int | None = None
    """What the provider counted of the last request."""
    overflowed: bool = False
    """The last request was refused as too long, too late for a retry."""


class Conversations:
    """Safe to share between threads. Those that leave memory are found again on disk."""

    def __init__(self, store: Store, project: str) -> None:
        self._store, self._project = store, project
        self._bookmarks = Bookmarks(store.home)
        self._bookmarks.sweep()
        self._by_stem: OrderedDict[str, Tracked] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, format: Format, pieces: Sequence[Raw]) -> Reading:
        with self._lock:
            known = [each.reading for each in self._by_stem.values() if each.live.conversation.format is format]
        return read(format, pieces, known)

    def find(self, client: Client, reading: Reading, size: int) -> Tracked:
        format, name = client.format, client.session
        stems = reading.stems(f"{format.name} {name}")
        stem = next(stems)
        with self._lock:
            tracked = self._take(format, chain([stem], stems))
            tracked = tracked or self._tracked(f"{name or 'proxy'}{BRANCH_MARK}{secrets.token_hex(6)}", format)
            if tracked.stem != stem:
                self._bookmarks.move(tracked.live.id, tracked.stem, stem)
            tracked.stem, tracked.reading, tracked.size = stem, reading, size
            self._by_stem[tracked.stem] = tracked
            while len(self._by_stem) > 1 and self._is_full():
                self._by_stem.popitem(last=False)
        return tracked

    def _take(self, format: Format, stems: Iterable[str]) -> Tracked | None:
        for stem in stems:
            if stem in self._by_stem:
                return self._by_stem.pop(stem)
            if session := self._bookmarks.session_at(stem):
                return self._tracked(session, format, stem)
        return None

    def _tracked(self, session: str, format: Format, stem: str = "") -> Tracked:
        live = LiveSession(self._store, session, format, project=self._project)
        live.conversation.reuses_patches = True
        return Tracked(live, stem)

    def _is_full(self) -> bool:
        held = sum(each.size for each in self._by_stem.values())
        return len(self._by_stem) > MOST_IN_MEMORY or held > MOST_BYTES_IN_MEMORY
