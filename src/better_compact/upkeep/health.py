"""Whether the store can be trusted with more, and still holds what it was given."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from better_compact.errors import StoreError
from better_compact.store import Store
from better_compact.store.backups import Backups
from better_compact.store.transcript import damaged_bytes

_LEAST_FREE = 200_000_000


class Fault(NamedTuple):
    text: str
    remedy: str


def faults_of(store: Store) -> Iterator[Fault]:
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


def _archive_faults(store: Store) -> Iterator[Fault]:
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


def _session_faults(store: Store) -> Iterator[Fault]:
    for path in store.sessions.unreadable():
        yield Fault(f"{path} is damaged, or from a later release", "Upgrade, or delete it: it is written again.")
    for record in store.sessions.all():
        if record.active and store.sessions.plan(record.active) is None:
            yield Fault(f"The plan of session {record.id} cannot be read", "Its next request makes a new one.")
        if (record.plans or record.source) and not store.archive.transcript_path(record.transcript).exists():
            remedy = "A live session writes it again. For a compacted file, run `better-compact restore` on it."
            yield Fault(f"The transcript of session {record.id} is missing", remedy)
