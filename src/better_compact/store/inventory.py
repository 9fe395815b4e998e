"""What a store holds for each session, for the commands that list it, free it or look through all of it."""

import base64
import json
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from better_compact.core.text import to_bytes
from better_compact.errors import StoreError
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.backups import Backups
from better_compact.store.disk import store_errors, zstd
from better_compact.store.folder import FolderStore

_CHUNK = 1 << 22
_SHORTEST_BASE64 = 12
"""A shorter piece would turn up in a picture by chance."""


@dataclass
class Holding:
    """One transcript and all that goes with it. Only the forks of version 1 share one."""

    name: str
    records: list[SessionRecord] = field(default_factory=list)
    size: int = 0
    last_used: float = 0
    has_archive: bool = False
    has_backup: bool = False
    """Whether a file was rewritten in place, so that its originals are here alone."""
    has_notes: bool = False
    """Whether a closed file was compacted, in any way."""
    has_last_request: bool = False
    """Whether a live session sent its raw history through us."""

    @property
    def host_files(self) -> list[Path]:
        return [Path(path) for record in self.records for path in record.files]


class Inventory(ABC):
    place: str
    """The folder or the server, fit to be shown."""

    @abstractmethod
    def holdings(self) -> list[Holding]:
        """Most recently used first."""

    @abstractmethod
    def names_holding(self, text: str) -> set[str]:
        """The key of each session, or the name of each transcript, of which anything stored holds this exact text."""

    @abstractmethod
    def erase_remains(self, name: str) -> None:
        """Remove what is stored under a name that no record leads to."""

    @abstractmethod
    def forget_last_requests(self, unused_since: float) -> None:
        """Only those of sessions that were never cut. The others go with their archives."""


def inventory_of(store: Store) -> Inventory:
    if isinstance(store, FolderStore):
        return FolderInventory(store)
    from better_compact.store.postgres import PostgresStore
    from better_compact.store.postgres.inventory import PostgresInventory

    assert isinstance(store, PostgresStore)
    return PostgresInventory(store)


def spellings_of(text: str) -> set[bytes]:
    """The bytes that text is stored as: plain, in JSON, in JSON within JSON, or in an attachment's base64."""
    texts = {text}
    for _ in range(2):
        texts |= {json.dumps(each, ensure_ascii=as_ascii)[1:-1] for each in texts for as_ascii in (True, False)}
    data = to_bytes(text)
    # Base64 takes three bytes at a time, so the text can start at any of three places in a group.
    groups = (data[skipped:][: (len(data) - skipped) // 3 * 3] for skipped in range(3))
    encoded = {each for each in map(base64.b64encode, groups) if len(each) >= _SHORTEST_BASE64}
    return {*map(to_bytes, texts), *encoded}


class FolderInventory(Inventory):
    def __init__(self, store: FolderStore) -> None:
        self._store, self._backups = store, Backups(store.home)
        self.place = str(store.home)

    def holdings(self) -> list[Holding]:
        with store_errors(self._store.home):
            records = {key_of(record.id): record for record in self._store.sessions.all()}
            files: defaultdict[str, list[Path]] = defaultdict(list)
            for key, path in self._files():
                files[records[key].transcript if key in records else key].append(path)
            holdings = {name: self._measured(name, paths) for name, paths in files.items() if not _was_never_cut(paths)}
        for record in records.values():
            holdings.setdefault(record.transcript, Holding(record.transcript)).records.append(record)
        return sorted(holdings.values(), key=lambda holding: -holding.last_used)

    def names_holding(self, text: str) -> set[str]:
        spellings, names = spellings_of(text), set[str]()
        with store_errors(self._store.home):
            for key, path in self._files():
                with suppress(FileNotFoundError):
                    if key not in names and self._holds(path, spellings):
                        names.add(key)
        return names

    def erase_remains(self, name: str) -> None:
        with store_errors(self._store.home):
            paths = [path for key, path in self._files() if key == name]
            for path in paths:
                path.unlink(missing_ok=True)
        self._store.archive.erase(name)
        for folder in {path.parent for path in paths if path.parent.name == name}:
            with suppress(OSError):
                folder.rmdir()

    def forget_last_requests(self, unused_since: float) -> None:
        self._store.sessions.sweep(unused_since)

    def _files(self) -> Iterator[tuple[str, Path]]:
        """Each with its key. Plans come before transcripts, so that a removal cut short leaves no dead refs."""
        store = self._store
        for path in store.sessions.plan_folder.glob("*.*.*"):
            yield path.name.lstrip(".").split(".")[1], path
        yield from ((name or "unknown", path) for name, path in store.summaries.by_transcript())
        for path in (*self._backups.folder.glob("*/*"), *self._backups.notes_folder.glob("*/*")):
            yield path.parent.name, path
        for folder in (store.archive.folder, store.sessions.folder):
            for path in folder.glob("*"):
                yield path.name.lstrip(".").partition(".")[0], path

    def _measured(self, name: str, paths: list[Path]) -> Holding:
        holding = Holding(
            name,
            has_archive=any(path.parent == self._store.archive.folder for path in paths),
            has_backup=any(path.parent.parent == self._backups.folder for path in paths),
            has_notes=any(path.parent.parent == self._backups.notes_folder for path in paths),
            has_last_request=any(path.suffix == ".pulse" for path in paths),
        )
        for path in paths:
            # A running session replaces its plans.
            with suppress(FileNotFoundError):
                status = path.stat()
                holding.size += status.st_size
                holding.last_used = max(holding.last_used, status.st_mtime)
        return holding

    def _holds(self, path: Path, spellings: Collection[bytes]) -> bool:
        overlap, longest = b"", max(map(len, spellings))
        try:
            for chunk in self._content(path):
                if any(spelling in overlap + chunk for spelling in spellings):
                    return True
                overlap = (overlap + chunk)[-longest:]
        except (zlib.error, zstd.ZstdError) as error:
            raise StoreError(
                f"{path} is damaged, so it cannot be searched. Nothing was removed. Delete it or move it away."
            ) from error
        return False

    def _content(self, path: Path) -> Iterator[bytes]:
        """Unpacked, as far as it goes: a write that was killed leaves a part of a file."""
        if path.parent == self._store.sessions.plan_folder:
            yield zlib.decompressobj().decompress(path.read_bytes())
            return
        is_packed = path.parent.parent in (self._backups.folder, self._backups.notes_folder)
        with suppress(EOFError), zstd.open(path) if is_packed else path.open("rb") as file:
            while chunk := file.read1(_CHUNK):
                yield chunk


def _was_never_cut(paths: list[Path]) -> bool:
    return all(path.suffix == ".pulse" for path in paths)
