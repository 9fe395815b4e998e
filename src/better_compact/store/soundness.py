"""Whether the folder can be trusted with more, and still holds what it was given. Nothing here writes."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from better_compact.core.text import from_bytes
from better_compact.errors import StoreError
from better_compact.store import SessionRecord
from better_compact.store.backups import Backups
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import refs_of, refs_within
from better_compact.store.transcript import damaged_bytes, spans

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
        if record.active and store.sessions.last_request(record.id):
            plan = store.sessions.plan(record.active)
            if plan is None:
                yield plan_fault(record, "cannot be read")
            elif dead := census.dead(refs_of(plan)):
                yield plan_fault(record, f"has dead refs: {len(dead):,}")


def plan_fault(record: SessionRecord, what: str) -> Fault:
    remedy = "Its next request makes a new one. If it is over, erase it with `better-compact gc --erase`."
    return Fault(f"The plan of session {record.id} {what}", remedy)


def _nearest_folder(home: Path) -> Path:
    return next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
