"""Looking after the store: what it holds, what may go, and whether it is sound."""

import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from better_compact.errors import InvalidInput, StoreError
from better_compact.store import SessionRecord, key_of
from better_compact.store.backups import Backups
from better_compact.store.codecs import damaged_bytes
from better_compact.store.disk import store_errors
from better_compact.store.folder import FolderStore
from better_compact.store.zstandard import zstd

_REF = re.compile(rb"bc:[0-9]{18}")
_REF_LENGTH = 21
_CHUNK = 1 << 22
_SESSION_SUFFIXES = (".jsonl", ".json", ".zst")

_LEAST_FREE = 200_000_000


# What the store holds, by transcript. A session and its forks share one.


class State(StrEnum):
    IN_USE = "in use"
    """A session's file exists, or refers to it."""
    GONE = "gone"
    """Every file that we knew of has been deleted."""
    UNTRACKED = "no file"
    """Its sessions have no file that we know of, so they may still exist."""


@dataclass
class Holding:
    name: str
    """The transcript's."""
    records: list[SessionRecord] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    size: int = 0
    last_used: float = 0
    state: State = State.UNTRACKED

    @property
    def session(self) -> str:
        return self.records[0].id if self.records else self.name

    @property
    def host_files(self) -> list[Path]:
        return [Path(path) for record in self.records for path in (record.source, *record.copies) if path]


def holdings_of(store: FolderStore) -> list[Holding]:
    """Most recently used first."""
    with store_errors(store.home):
        records = {key_of(record.id): record for record in store.sessions.all()}
        files: defaultdict[str, list[Path]] = defaultdict(list)
        for key, path in _files_by_key(store):
            files[records[key].transcript if key in records else key].append(path)
        holdings = {name: Holding(name, files=paths) for name, paths in files.items()}
        for record in records.values():
            holdings.setdefault(record.transcript, Holding(record.transcript)).records.append(record)
        for holding in holdings.values():
            _measure(holding)
    return sorted(holdings.values(), key=lambda holding: -holding.last_used)


def _files_by_key(store: FolderStore) -> Iterator[tuple[str, Path]]:
    """Plans come before transcripts, so that a removal cut short leaves no plan with dead refs."""
    for path in store.sessions.plan_folder.glob("*.*.*"):
        yield path.name.lstrip(".").split(".")[1], path
    yield from store.summaries.by_transcript()
    for path in Backups(store.home).folder.glob("*/*"):
        yield path.parent.name, path
    for folder in (store.archive.folder, store.sessions.folder):
        for path in folder.glob("*"):
            yield path.name.lstrip(".").partition(".")[0], path


def _measure(holding: Holding) -> None:
    for path in holding.files:
        # A running session replaces its plans.
        with suppress(FileNotFoundError):
            status = path.stat()
            holding.size += status.st_size
            holding.last_used = max(holding.last_used, status.st_mtime)
    if any(map(_may_exist, holding.host_files)):
        holding.state = State.IN_USE
    elif holding.records and all(record.source for record in holding.records):
        holding.state = State.GONE


def _may_exist(path: Path) -> bool:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        pass
    return True


# Frees old data, and erases one session on request.


class Sweep(NamedTuple):
    removable: list[Holding]
    referred_to: list[Holding]
    """Old enough, but another session still needs them."""


def sweep(
    store: FolderStore, holdings: list[Holding], *, unused_since: float, untracked: bool, host_folders: Iterable[Path]
) -> Sweep:
    """Decides, and removes nothing."""
    states = (State.GONE, State.UNTRACKED) if untracked else (State.GONE,)
    old = {each.name: each for each in holdings if each.state in states and each.last_used <= unused_since}
    kept = [holding for holding in holdings if holding.name not in old]
    needed = still_referred_to(store, old.values(), kept, host_folders)
    return Sweep([old[name] for name in old if name not in needed], [old[name] for name in old if name in needed])


def holding_named(holdings: list[Holding], session: str) -> Holding:
    """By a session's id, the start of it, or its file."""
    file = Path(os.path.realpath(session))

    def ids(holding: Holding) -> list[str]:
        return [record.id for record in holding.records] or [holding.name]

    found = [holding for holding in holdings if session in ids(holding) or file in holding.host_files] or [
        holding for holding in holdings if session and any(each.startswith(session) for each in ids(holding))
    ]
    if len(found) != 1:
        problem = f"{len(found)} sessions match {session!r}" if found else f"The store has no session {session!r}"
        raise InvalidInput(f"{problem}. Nothing was removed. `better-compact gc` lists them.")
    return found[0]


def remove(store: FolderStore, holding: Holding) -> None:
    backups = Backups(store.home).folder
    with store_errors(store.home):
        for path in holding.files:
            path.unlink(missing_ok=True)
            if path.parent.parent == backups:
                with suppress(OSError):
                    path.parent.rmdir()
        # Whose pictures these are is not recorded, and `recall` writes them again.
        for path in store.recalled_folder.glob("*"):
            path.unlink(missing_ok=True)
    store.archive.reindex()


# Finds archives that outlived their own session's file, in a fork, a copy or a moved file.


def still_referred_to(
    store: FolderStore, doomed: Collection[Holding], kept: Collection[Holding], host_folders: Iterable[Path]
) -> set[str]:
    """The names of those among `doomed` that hold the only copy of a ref in a session file or a kept transcript."""
    names = {holding.name for holding in doomed}
    if not any(store.archive.transcript_path(name).exists() for name in names):
        return set()
    files = {path for folder in host_folders for path in folder.rglob("*")}
    files.update(path for holding in doomed for gone in holding.host_files for path in gone.parent.glob("*"))
    waiting = [path for path in files if path.suffix in _SESSION_SUFFIXES]
    waiting += [path for holding in kept for path in (*holding.host_files, store.archive.transcript_path(holding.name))]

    holders = store.archive.holders()
    only_in_doomed = {ref.encode(): held_by for ref, held_by in holders.items() if held_by <= names}
    needed: set[str] = set()
    while waiting:
        for ref in _refs_in(waiting.pop()) & only_in_doomed.keys():
            if needed.isdisjoint(only_in_doomed[ref]):
                needed |= only_in_doomed[ref]
                waiting += map(store.archive.transcript_path, only_in_doomed[ref])
    return needed


def _refs_in(path: Path) -> set[bytes]:
    try:
        return {ref for chunk in _chunks(path) for ref in _REF.findall(chunk)} if path.is_file() else set()
    except (OSError, EOFError, zstd.ZstdError) as error:
        raise StoreError(
            f"Cannot read {path} to see whether it needs an archive ({error}). Nothing was removed. "
            "Make it readable, or move it away."
        ) from error


def _chunks(path: Path) -> Iterator[bytes]:
    with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
        overlap = b""
        while chunk := file.read(_CHUNK):
            yield overlap + chunk
            overlap = chunk[-_REF_LENGTH:]


# Whether the store can be trusted with more, and still holds what it was given.


class Fault(NamedTuple):
    text: str
    remedy: str


def faults_of(store: FolderStore) -> Iterator[Fault]:
    """Reads all of the store, and writes nothing."""
    home = store.home
    nearest = next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        remedy = "Correct its permissions, or set BETTER_COMPACT_HOME to another folder."
        yield Fault(f"{nearest} is not a folder that can be written, so nothing can be compacted", remedy)
        return
    if (free := shutil.disk_usage(nearest).free) < _LEAST_FREE:
        yield Fault(f"Only {free // 10**6} MB of disk is free", "Free some space; `better-compact gc` may help.")
    if nearest == home and os.name == "posix" and stat.S_IMODE(home.stat().st_mode) & 0o077:
        yield Fault(f"Other users can enter {home}", "Set its mode to 700, since tool output can hold secrets.")
    yield from _archive_faults(store)
    yield from _session_faults(store)


def _archive_faults(store: FolderStore) -> Iterator[Fault]:
    for path in sorted(store.archive.folder.glob("*")):
        if size := _damage_in(path):
            remedy = (
                "A write that was cut short leaves this, and loses nothing. Otherwise a live session mends itself, "
                "and `better-compact restore` brings a compacted file back from its backup."
            )
            yield Fault(f"{size:,} bytes of {path} are not whole records", remedy)
    backups = Backups(store.home)
    for path in sorted(backups.folder.glob("*/*.zst")):
        try:
            backups.load(path)
        except StoreError as error:
            yield Fault(f"The backup {path} cannot be read, so `restore` cannot use it", str(error))


def _damage_in(path: Path) -> int:
    try:
        return damaged_bytes(path.read_bytes())
    except OSError:
        return max(path.lstat().st_size, 1)


def _session_faults(store: FolderStore) -> Iterator[Fault]:
    for path in store.sessions.unreadable():
        yield Fault(f"{path} is damaged, or from a later release", "Upgrade, or delete it: it is written again.")
    for record in store.sessions.all():
        if record.active and store.sessions.plan(record.active) is None:
            yield Fault(f"The plan of session {record.id} cannot be read", "Its next request makes a new one.")
        if (record.plans or record.source) and not store.archive.transcript_path(record.transcript).exists():
            remedy = "A live session writes it again. For a compacted file, run `better-compact restore` on it."
            yield Fault(f"The transcript of session {record.id} is missing", remedy)
