"""What the store holds, what of it may go, and whether it is sound."""

import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from better_compact.core.text import from_bytes
from better_compact.errors import StoreError
from better_compact.store import SessionRecord, key_of
from better_compact.store.backups import Backups
from better_compact.store.codecs import damaged_bytes, spans
from better_compact.store.disk import store_errors
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import refs_in_file, refs_of, refs_within

_SESSION_SUFFIXES = (".jsonl", ".json", ".zst")


# What the store holds, by transcript. Only the forks of version 1 share one.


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
        return [Path(path) for record in self.records for path in record.files]


def holdings_of(store: FolderStore) -> list[Holding]:
    """Most recently used first."""
    with store_errors(store.home):
        records = {key_of(record.id): record for record in store.sessions.all()}
        files: defaultdict[str, list[Path]] = defaultdict(list)
        for key, path in _files_by_key(store):
            files[records[key].transcript if key in records else key].append(path)
        holdings = {name: Holding(name, files=paths) for name, paths in files.items() if not _is_only_a_pulse(paths)}
        for record in records.values():
            holdings.setdefault(record.transcript, Holding(record.transcript)).records.append(record)
        for holding in holdings.values():
            _measure(holding)
    return sorted(holdings.values(), key=lambda holding: -holding.last_used)


def _is_only_a_pulse(paths: list[Path]) -> bool:
    return all(path.suffix == ".pulse" for path in paths)


def _files_by_key(store: FolderStore) -> Iterator[tuple[str, Path]]:
    """Plans come before transcripts, so that a removal cut short leaves no plan with dead refs."""
    for path in store.sessions.plan_folder.glob("*.*.*"):
        yield path.name.lstrip(".").split(".")[1], path
    yield from ((name or "unknown", path) for name, path in store.summaries.by_transcript())
    backups = Backups(store.home)
    for path in (*backups.folder.glob("*/*"), *backups.notes_folder.glob("*/*")):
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


# Frees old data.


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


def remove(store: FolderStore, holding: Holding) -> None:
    for record in holding.records:
        store.discard(record.id)
    # What is left has lost its record.
    store.archive.erase(holding.name)
    with store_errors(store.home):
        for path in holding.files:
            path.unlink(missing_ok=True)
    for folder in {path.parent for path in holding.files if path.parent.name == holding.name}:
        with suppress(OSError):
            folder.rmdir()


# Finds archives that outlived their own session's file, in a fork, a copy or a moved file.


def still_referred_to(
    store: FolderStore, doomed: Collection[Holding], kept: Collection[Holding], host_folders: Iterable[Path]
) -> set[str]:
    """The names of those among `doomed` that hold the only copy of a ref in a session file or a kept transcript."""
    names = {holding.name for holding in doomed}
    if not any(store.archive.transcript_path(name).exists() for name in names):
        return set()
    waiting = _files_near(doomed, host_folders)
    waiting += [path for holding in kept for path in (*holding.host_files, store.archive.transcript_path(holding.name))]

    only_in_doomed = _held_only_by(store, names)
    needed: set[str] = set()
    while waiting:
        for ref in refs_in_file(waiting.pop()) & only_in_doomed.keys():
            if needed.isdisjoint(only_in_doomed[ref]):
                needed |= only_in_doomed[ref]
                waiting += map(store.archive.transcript_path, only_in_doomed[ref])
    return needed


def files_that_need(store: FolderStore, doomed: Collection[Holding], folders: Iterable[Path]) -> list[Path]:
    """Other session files with a ref that only `doomed` hold: forks and copies that have no archive of their own."""
    only_in_doomed = _held_only_by(store, {holding.name for holding in doomed})
    own, found = {path for holding in doomed for path in holding.host_files}, []
    for path in _files_near(doomed, folders) if only_in_doomed else ():
        with suppress(StoreError):
            if path.resolve() not in own and refs_in_file(path) & only_in_doomed.keys():
                found.append(path.resolve())
    return found


def _files_near(doomed: Collection[Holding], host_folders: Iterable[Path]) -> list[Path]:
    files = {path for folder in host_folders for path in folder.rglob("*")}
    for folder in {path.parent for holding in doomed for path in holding.host_files}:
        files.update(folder.glob("*"))
    return sorted(path for path in files if path.suffix in _SESSION_SUFFIXES)


def _held_only_by(store: FolderStore, names: set[str]) -> dict[str, set[str]]:
    holders = store.archive.holders() if store.archive.folder.is_dir() else {}
    return {ref: held_by for ref, held_by in holders.items() if held_by <= names}


# Whether the store can be trusted with more, and still holds what it was given. Nothing here writes.

_LEAST_FREE = 200_000_000


class Fault(NamedTuple):
    text: str
    remedy: str


class Census:
    """Every intact record, read from the transcripts themselves: the index is only as true as their dates."""

    def __init__(self, store: FolderStore) -> None:
        self._leads_to: dict[str, list[str]] = {}
        self.torn: dict[Path, int] = {}
        """How many bytes of each file belong to no whole record."""
        self.unreadable: list[Path] = []
        for path in sorted(store.archive.folder.glob("*")):
            self.read(path)

    def read(self, path: Path) -> None:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return
        except OSError:
            self.unreadable.append(path)
            return
        whole = list(spans(data))
        for span in whole:
            for ref, start in ((span.ref, span.start), (span.result_ref, span.result_start)):
                leads_on = data.find(b"bc:", start, span.stop) >= 0
                self._leads_to[ref] = refs_within(from_bytes(data[start : span.stop])) if leads_on else []
        if size := damaged_bytes(data, whole):
            self.torn[path] = size

    def dead(self, refs: Iterable[str]) -> set[str]:
        """Those that cannot be recalled, among these and all that they lead to."""
        found = set(refs)
        waiting = list(found)
        while waiting:
            more = set(self._leads_to.get(waiting.pop(), ())) - found
            found |= more
            waiting += more
        return {ref for ref in found if ref not in self._leads_to}


def folder_fault(store: FolderStore) -> Fault | None:
    """One that makes it useless to look further."""
    nearest = _nearest_folder(store.home)
    if nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        return None
    remedy = "Correct its permissions, or set BETTER_COMPACT_HOME to another folder."
    return Fault(f"{nearest} is not a folder that can be written, so nothing can be compacted", remedy)


def faults_of(store: FolderStore, census: Census) -> Iterator[Fault]:
    """All but the dead refs in session files, which `files.mending` finds."""
    home, backups = store.home, Backups(store.home)
    if (free := shutil.disk_usage(_nearest_folder(home)).free) < _LEAST_FREE:
        yield Fault(f"Only {free // 10**6} MB of disk is free", "Free some space; `better-compact gc` may help.")
    if home.is_dir() and os.name == "posix" and stat.S_IMODE(home.stat().st_mode) & 0o077:
        yield Fault(f"Other users can enter {home}", "Set its mode to 700, since tool output can hold secrets.")
    for path in census.unreadable:
        yield Fault(f"{path} cannot be read", "Correct its permissions, or move it away.")
    for path in sorted(backups.folder.glob("*/*.zst")):
        try:
            backups.load(path)
        except StoreError as error:
            yield Fault(f"The backup {path} cannot be read, so `restore` cannot use it", str(error))
    for path in store.sessions.unreadable():
        yield Fault(f"{path} is damaged, or from a later release", "Upgrade, or delete it: it is written again.")
    for record in store.sessions.all():
        # The plan of a history that was rewritten is never replayed.
        if record.active and store.sessions.last_request(record.id) and (text := _plan_fault(store, census, record)):
            yield Fault(
                text, "Its next request makes a new one. If it is over, erase it with `better-compact gc --erase`."
            )


def _plan_fault(store: FolderStore, census: Census, record: SessionRecord) -> str:
    plan = store.sessions.plan(record.active)
    if plan is None:
        return f"The plan of session {record.id} cannot be read"
    dead = census.dead(refs_of(plan))
    return f"The plan of session {record.id} has dead refs: {len(dead):,}" if dead else ""


def _nearest_folder(home: Path) -> Path:
    return next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
