"""Which archives may go. One that only copies a host's file goes after it, and an only copy goes only when named."""

import json
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import StrEnum
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from better_compact.errors import StoreError, Warnings
from better_compact.hosts import all_hosts, session_folders
from better_compact.store import SessionRecord, Store, inode_of
from better_compact.store.disk import replace_file, store_errors
from better_compact.store.erasing import erase
from better_compact.store.folder import FolderStore
from better_compact.store.inventory import Holding, inventory_of
from better_compact.store.leases import end_leases, remove_scratch_homes
from better_compact.store.lineage import refs_in_file

DAY = 86_400
GRACE_DAYS = 7
"""A person has this long to bring a session back from the trash."""

_LEASE_SECONDS, _EXPIRY_SECONDS = 5, 3_600
"""How often each is looked into."""
_SESSION_SUFFIXES = (".jsonl", ".json", ".zst")


class State(StrEnum):
    IN_USE = "in use"
    """Its host still has the session."""
    GONE = "gone"
    """It copies what a host's file held, and the host has deleted that file."""
    UNTRACKED = "no file"
    """It copies a history that a program holds, and we cannot know whether that program still does."""
    ONLY_COPY = "only copy"
    """It holds originals that may be nowhere else. Their stubs may live on where we cannot see them."""


class HostFiles:
    """The hosts' sessions, as they stand when first asked for."""

    def state_of(self, holding: Holding) -> State:
        files = holding.host_files
        if any(map(self._may_exist, files)):
            return State.IN_USE
        if holding.has_backup or any(record.is_only_copy for record in holding.records):
            return State.ONLY_COPY
        if not (files and all(record.source for record in holding.records)):
            # A history that no longer fits its plan is no longer the one that was archived.
            is_replayed = holding.has_last_request and all(record.active for record in holding.records)
            return State.UNTRACKED if is_replayed or not holding.has_archive else State.ONLY_COPY
        if not all(self._was_deleted(Path(file), record) for record in holding.records for file in record.files):
            return State.ONLY_COPY
        was_only_live = holding.has_last_request and not holding.has_notes
        return State.GONE if was_only_live or all(map(self._is_a_hosts, files)) else State.ONLY_COPY

    @cached_property
    def folders(self) -> list[Path]:
        return [spelling for folder in session_folders() for spelling in {folder.absolute(), folder.resolve()}]

    @cached_property
    def paths(self) -> set[Path]:
        found = (path for folder in set(map(Path.resolve, self.folders)) for path in folder.rglob("*"))
        return {path for path in found if path.suffix in _SESSION_SUFFIXES}

    @cached_property
    def _names(self) -> set[str]:
        return {path.name.removesuffix(".zst") for path in self.paths}

    def _is_a_hosts(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.folders))

    def _was_deleted(self, missing: Path, record: SessionRecord) -> bool:
        """Not if the folder or the database that held it is away too, as on an unmounted disk, or is another now."""
        place = next(filter(missing.is_relative_to, self.folders), missing.parent)
        known = record.source_folders[len(place.parents) :] if missing == Path(record.source) else ()
        inode = inode_of(place)
        return inode is not None and (not known or known[0] in (inode, None))

    def _may_exist(self, path: Path) -> bool:
        if os.path.isfile(path.parent):  # noqa: PTH113
            return not any(host.has_deleted(path) for host in all_hosts())
        try:
            path.stat()
        except (FileNotFoundError, NotADirectoryError):
            # Hosts move a session to another project or to their own archive, and compress it, under the same name.
            return path.name in self._names
        except OSError:
            pass
        return True


class Sweep(NamedTuple):
    removable: list[Holding]
    referred_to: list[Holding]
    """These were due, but another session still needs them."""


def free(store: Store, due: Collection[str], hosts: HostFiles, *, dry_run: bool = False) -> Sweep:
    """Remove the archives with these names, but for those that a fork or a copy needs."""
    with nullcontext() if dry_run else _no_rewrite(store):
        holdings = inventory_of(store).holdings()
        doomed = [holding for holding in holdings if holding.name in due and not holding.has_backup]
        kept = [holding for holding in holdings if holding.name not in due or holding.has_backup]
        # On a server no session has a file, and each fork has its own copy.
        needed = _still_referred_to(store, doomed, kept, hosts) if isinstance(store, FolderStore) else set()
        removable = [holding for holding in doomed if holding.name not in needed]
        if not dry_run:
            _remove(store, [record.id for holding in removable for record in holding.records], removable)
    return Sweep(removable, [holding for holding in doomed if holding.name in needed])


def erase_for_good(store: Store, sessions: Collection[str], holdings: Iterable[Holding]) -> None:
    """The sessions with these exact ids, and those among `holdings` that have lost their records."""
    with _no_rewrite(store):
        _remove(store, sessions, holdings)


def _remove(store: Store, sessions: Collection[str], holdings: Iterable[Holding]) -> None:
    if sessions:
        erase(store, sessions)
    for holding in holdings:
        if not holding.records:
            inventory_of(store).erase_remains(holding.name)


def _no_rewrite(store: Store) -> AbstractContextManager[None]:
    # This is imported on use, since a plugin's first request waits for this module.
    from better_compact.files.writing import one_at_a_time

    return one_at_a_time(store.home) if isinstance(store, FolderStore) else nullcontext()


def tidy(store: FolderStore) -> None:
    """Remove all that goes by itself. Every start of ours calls this, or at least `end_leases`."""
    end_leases(store)
    remove_scratch_homes()
    with suppress(OSError):
        if 0 <= time.time() - store.deletions_file.stat().st_mtime < _EXPIRY_SECONDS:
            return
    expire(store)


def tidy_in_background(store: FolderStore) -> threading.Event:
    """For a server, which must not keep its client waiting. The event is set after the first round."""
    has_run = threading.Event()

    def run() -> None:
        failures = Warnings(store.log)
        for turn in count():
            with failures.surviving():
                if turn % (_EXPIRY_SECONDS // _LEASE_SECONDS):
                    end_leases(store)
                else:
                    tidy(store)
            has_run.set()
            time.sleep(_LEASE_SECONDS)

    threading.Thread(target=run, name="better-compact-tidy", daemon=True).start()
    return has_run


def expire(store: FolderStore) -> None:
    """Free each archive whose host deleted its file `GRACE_DAYS` ago."""
    # Most often every file is there, and the archives need not be measured.
    sources = (record.source for record in store.sessions.all() if record.source)
    if not store.deletions_file.exists() and all(map(os.path.exists, sources)):
        return
    hosts, now, noted = HostFiles(), time.time(), _noted_deletions(store)
    gone = [holding for holding in inventory_of(store).holdings() if hosts.state_of(holding) is State.GONE]
    deleted = {each.name: max(noted.get(each.name) or _deleted_by(each, now), each.last_used) for each in gone}
    if due := {name for name, when in deleted.items() if when + GRACE_DAYS * DAY <= now}:
        swept = free(store, due, hosts)
        deleted = {name: when for name, when in deleted.items() if name not in due}
        # To learn whether a fork still needs them takes long, so that is asked again only tomorrow.
        deleted |= {holding.name: now - (GRACE_DAYS - 1) * DAY for holding in swept.referred_to}
    with store_errors(store.home):
        if deleted:
            replace_file(store.deletions_file, json.dumps({"version": 1, "deleted": deleted}).encode(), durable=False)
        else:
            store.deletions_file.unlink(missing_ok=True)


def _noted_deletions(store: FolderStore) -> dict[str, float]:
    """When each archive's file was deleted. To lose this only puts off their removal."""
    try:
        return {name: float(when) for name, when in json.loads(store.deletions_file.read_bytes())["deleted"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _deleted_by(holding: Holding, now: float) -> float:
    """To delete a file changes its folder's date, so no file was deleted after that date."""
    try:
        nearest = [next(filter(Path.exists, path.parents), path) for path in holding.host_files]
        # A database takes a change into its log first.
        logs = filter(Path.exists, (Path(f"{each}-wal") for each in nearest))
        return min(max(each.stat().st_mtime for each in (*nearest, *logs)), now)
    except OSError:
        return now


def _still_referred_to(
    store: FolderStore, doomed: Collection[Holding], kept: Collection[Holding], hosts: HostFiles
) -> set[str]:
    """The names of those among `doomed` that hold the only copy of a ref in a session file or a kept transcript."""
    if not any(holding.has_archive for holding in doomed):
        return set()
    waiting = _files_near(doomed, hosts)
    waiting += [path for holding in kept for path in (*holding.host_files, store.archive.transcript_path(holding.name))]
    waiting = list(dict.fromkeys(waiting))

    only_in_doomed = _held_only_by(store, {holding.name for holding in doomed})
    needed: set[str] = set()
    while waiting:
        for ref in refs_in_file(waiting.pop()) & only_in_doomed.keys():
            if needed.isdisjoint(only_in_doomed[ref]):
                needed |= only_in_doomed[ref]
                waiting += map(store.archive.transcript_path, only_in_doomed[ref])
    return needed


def files_that_need(store: FolderStore, doomed: Collection[Holding], hosts: HostFiles) -> list[Path]:
    """Other session files with a ref that only `doomed` hold: forks and copies that have no archive of their own."""
    only_in_doomed = _held_only_by(store, {holding.name for holding in doomed})
    own, found = {path.resolve() for holding in doomed for path in holding.host_files}, []
    for path in _files_near(doomed, hosts) if only_in_doomed else ():
        with suppress(StoreError):
            if path.resolve() not in own and refs_in_file(path) & only_in_doomed.keys():
                found.append(path.resolve())
    return list(dict.fromkeys(found))


def _files_near(doomed: Collection[Holding], hosts: HostFiles) -> list[Path]:
    folders = {path.parent for holding in doomed for path in holding.host_files}
    beside = {path for folder in folders for path in folder.glob("*") if path.suffix in _SESSION_SUFFIXES}
    return sorted(hosts.paths | beside)


def _held_only_by(store: FolderStore, names: set[str]) -> dict[str, set[str]]:
    holders = store.archive.holders() if store.archive.folder.is_dir() else {}
    return {ref: held_by for ref, held_by in holders.items() if held_by <= names}
