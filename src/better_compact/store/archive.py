"""Content-addressed, append-only transcripts."""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from better_compact.core.history import Attachment, Item, Kind
from better_compact.core.refs import is_ref, listed_in, ref_of
from better_compact.core.text import from_bytes, to_bytes
from better_compact.errors import StoreError, UnknownRef
from better_compact.store import Archive, Clock, Hits, Query, Scope
from better_compact.store.disk import make_private_folder, open_private, store_errors, sync_file, sync_folder
from better_compact.store.ref_index import Index, read_index, update_index
from better_compact.store.transcript import (
    LISTING,
    MOMENT,
    OPENING,
    Moment,
    Record,
    decode_moment,
    encode_moment,
    spans,
)

if TYPE_CHECKING:
    from better_compact.store.search_index import WordIndex

_TEXT, _ATTACHMENTS = ".txt", ".attachments"
_MOMENT_SECONDS = 60


class FolderArchive(Archive):
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "transcripts"
        self._index = home / "index-1.sqlite"

    def transcript_path(self, name: str) -> Path:
        return self.folder / f"{name}{_TEXT}"

    def files_of(self, name: str) -> tuple[Path, Path]:
        """The transcript, and its attachments, which are kept apart so that it can be grepped."""
        return self.transcript_path(name), self.folder / f"{name}{_ATTACHMENTS}"

    def add(self, name: str, items: Iterable[Item], listings: Iterable[str] = (), time_of: Clock | None = None) -> None:
        items, listings = list(items), list(listings)
        attachments = [held for item in items for held in item.body.attachments]
        text_file, attachment_file = self.files_of(name)

        def append_both(index: Index) -> None:
            if attachments:
                self._catch_up(index, attachment_file)
                records = (Record("attachment", held.ref, f"{held.media_type};{held.data}") for held in attachments)
                self._append(
                    index, attachment_file, (r for r in records if not index.holds(attachment_file.name, r.ref))
                )
            self._catch_up(index, text_file)
            records = (record_of(item) for item in items if not index.holds(text_file.name, item.ref))
            lists = (Record(LISTING, ref_of(to_bytes(listing)), listing) for listing in listings)
            fresh = [*records, *(r for r in lists if not index.holds(text_file.name, r.ref))]
            self._append(index, text_file, fresh, moments_of(items, {record.ref for record in fresh}, time_of))

        with store_errors(self._home):
            update_index(self._index, append_both)

    def index(self, name: str) -> None:
        with store_errors(self._home):
            self._words().update(self._stamps([name]))

    def holds_all(self, name: str, refs: Iterable[str]) -> bool:
        path, wanted = self.transcript_path(name), list(refs)

        def check(index: Index) -> bool:
            self._catch_up(index, path)
            return _holds_all(index, path, wanted)

        def check_if_current(index: Index) -> bool:
            return index.stamp(path.name) == _stamp(path) and _holds_all(index, path, wanted)

        with store_errors(self._home):
            return read_index(self._index, check_if_current) or update_index(self._index, check)

    def holders_of(self, refs: Iterable[str], *, as_lists: bool = False) -> dict[str, set[str]]:
        wanted = set(filter(is_ref, refs))

        def collect(index: Index) -> dict[str, set[str]]:
            self._catch_up_with_all(index)
            found = {ref: {file.rpartition(".")[0] for file in index.holders(ref, as_lists)} for ref in wanted}
            return {ref: names for ref, names in found.items() if names}

        with store_errors(self._home):
            return update_index(self._index, collect) if wanted and self.folder.is_dir() else {}

    def copy(self, source: str, name: str, refs: Collection[str]) -> None:
        def append_both(index: Index) -> None:
            for origin, path in reversed(list(zip(self.files_of(source), self.files_of(name), strict=True))):
                self._catch_up(index, path)
                data = origin.read_bytes() if origin.exists() else b""
                moment, moments, records = Moment(), {}, []
                for span in spans(data):
                    if span.kind == MOMENT:
                        moment = decode_moment(data[span.start : span.stop])
                    elif (span.ref in refs or span.result_ref in refs) and not index.holds(path.name, span.ref):
                        records.append(span.record(data))
                        moments[span.ref] = moment
                self._append(index, path, records, moments if path.suffix == _TEXT else {})

        with store_errors(self._home):
            update_index(self._index, append_both)

    def erase(self, *names: str) -> None:
        removed = {self.transcript_path(name).name: b"" for name in names}

        def remove(index: Index) -> None:
            for path in (path for name in names for path in self.files_of(name)):
                if path.name in removed:
                    # The search index needs the words that it is to forget, and starts afresh without them.
                    with suppress(OSError):
                        removed[path.name] = path.read_bytes()
                path.unlink(missing_ok=True)
                self._catch_up(index, path)

        with store_errors(self._home):
            if self.folder.is_dir():
                update_index(self._index, remove)
            self._words().forget(removed)

    def stamp(self, name: str) -> str:
        with store_errors(self._home):
            return _stamp(self.transcript_path(name))

    def holders(self) -> dict[str, set[str]]:
        """For every ref, the names of the transcripts that hold it."""

        def collect(index: Index) -> dict[str, set[str]]:
            self._catch_up_with_all(index)
            holders: dict[str, set[str]] = {}
            for ref, file in index.everything():
                holders.setdefault(ref, set()).add(file.rpartition(".")[0])
            return holders

        with store_errors(self._home):
            return update_index(self._index, collect)

    def location(self, transcript: str) -> str:
        return str(self.transcript_path(transcript))

    def search(self, query: Query, transcripts: Scope, limit: int) -> Hits:
        with store_errors(self._home):
            return self._words().search(query, self._stamps(transcripts), limit)

    def fetch(self, ref: str, transcripts: Scope) -> str | Attachment:
        def locate(index: Index) -> list[tuple[str, int, int]]:
            return [
                copy for copy in index.locate(ref) if transcripts is None or copy[0].rpartition(".")[0] in transcripts
            ]

        def locate_afresh(index: Index) -> list[tuple[str, int, int]]:
            if transcripts is None:
                self._catch_up_with_all(index)
            for path in (path for name in transcripts or () for path in self.files_of(name)):
                self._catch_up(index, path)
            return locate(index)

        if is_ref(ref) and self.folder.is_dir():
            with store_errors(self._home):
                copies = read_index(self._index, locate)
                found = self._first_intact(ref, copies or [])
                if found is None:
                    fresh = update_index(self._index, locate_afresh)
                    found, copies = self._first_intact(ref, fresh), fresh or copies
            if found is not None:
                return found
            if copies and (self.folder / copies[0][0]).exists():
                raise StoreError(f"The copy of {ref} in {self.folder / copies[0][0]} is damaged. Read it there.")
        where = f"in {self._home}" if transcripts is None else "for this conversation"
        raise UnknownRef(f"Nothing is archived under {ref!r} {where}. Check the ref, or search for its words.")

    def _words(self) -> "WordIndex":
        # Imported on use: compacting a file does not index it.
        from better_compact.store.search_index import WordIndex

        return WordIndex(self._home, self.folder)

    def _stamps(self, transcripts: Collection[str] | None) -> dict[str, str]:
        """By file name, oldest first, for those that exist."""
        if transcripts is not None:
            names = [f"{name}{_TEXT}" for name in transcripts]
        else:
            names = [name for name in os.listdir(self.folder) if name.endswith(_TEXT)] if self.folder.is_dir() else []  # noqa: PTH208
        stamps = [(name, stamp) for name in names if (stamp := _stamp(f"{self.folder}/{name}"))]
        return dict(sorted(stamps, key=lambda stamped: stamped[1].partition(" ")[2]))

    def _first_intact(self, ref: str, copies: list[tuple[str, int, int]]) -> str | Attachment | None:
        for name, start, size in copies:
            if (self.folder / name).exists():
                data = _read(self.folder / name, start, size)
                if ref_of(data) == ref:
                    text = from_bytes(data)
                    return attachment_of(text) if name.endswith(_ATTACHMENTS) else text
        return None

    def _catch_up_with_all(self, index: Index) -> None:
        for name in {*index.names(), *(path.name for path in self._files())}:
            self._catch_up(index, self.folder / name)

    def _files(self) -> Iterator[Path]:
        return (path for path in self.folder.glob("*") if path.suffix in (_TEXT, _ATTACHMENTS))

    def _catch_up(self, index: Index, path: Path) -> None:
        """Index the file afresh if it is not as we left it: a writer was killed, or something else changed it."""
        stamp = _stamp(path)
        if stamp == index.stamp(path.name):
            return
        index.forget(path.name)
        if stamp:
            index.add(path.name, spans(path.read_bytes()), offset=0, stamp=stamp)
            # The writer may have died before its own fsync, and these records now count as archived.
            with path.open("ab") as file:
                sync_file(file.fileno())

    def _append(self, index: Index, path: Path, records: Iterable[Record], moments: Mapping[str, Moment] = {}) -> None:
        distinct = {record.ref: record for record in records}.values()
        data = b"".join(record.encode() for record in _with_moments(distinct, moments))
        if not data:
            return
        make_private_folder(self.folder)
        with open(path, "ab", opener=open_private) as file:
            is_new = file.tell() == 0
            if is_new:
                file.write(OPENING)
            offset = file.tell()
            file.write(data)
            file.flush()
            sync_file(file.fileno())
        if is_new:
            sync_folder(self.folder)
        index.add(path.name, spans(data, verify=False), offset=offset, stamp=_stamp(path))


def moments_of(items: Iterable[Item], refs: Collection[str], time_of: Clock | None) -> dict[str, Moment]:
    """When each of `refs` first came up. A prompt in several blocks starts one turn."""
    moments: dict[str, Moment] = {}
    turn, prompt, now = 0, -1, time.time()
    for item in items:
        if item.kind is Kind.PROMPT and item.place.message != prompt:
            turn, prompt = turn + 1, item.place.message
        if item.ref in refs and item.ref not in moments:
            when = time_of(item) if time_of else None
            moments[item.ref] = Moment(turn or None, now if when is None else when)
    return moments


def _with_moments(records: Iterable[Record], moments: Mapping[str, Moment]) -> Iterator[Record]:
    """A moment holds for the records after it, so one is written only for a new turn or a new minute."""
    last = None
    for record in records:
        if record.kind != LISTING and (moment := moments.get(record.ref)):
            minute = moment.turn, moment.time and moment.time // _MOMENT_SECONDS
            if minute != last:
                last = minute
                yield encode_moment(moment)
        yield record


def record_of(item: Item) -> Record:
    if item.result:
        return Record(item.kind, item.ref, item.content, item.result.ref, item.result.content)
    return Record(item.kind, item.ref, item.content)


def attachment_of(text: str) -> Attachment:
    media_type, _, data = text.rpartition(";")
    return Attachment(media_type, data)


def _stamp(path: Path | str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _holds_all(index: Index, path: Path, refs: list[str]) -> bool:
    waiting, seen = list(refs), set(refs)
    while waiting:
        ref = waiting.pop()
        if not index.holds(path.name, ref):
            return False
        if listing := index.listing(path.name, ref):
            named = set(listed_in(from_bytes(_read(path, *listing)))) - seen
            seen |= named
            waiting += named
    return True


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)
