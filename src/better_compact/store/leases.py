"""Ties a session that its host does not save to a process, so that its archive goes when that process does.

A lease is flushed before anything of its session is archived. So after a crash, our next start finds it.
"""

import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from better_compact.store import key_of
from better_compact.store.backups import Backups
from better_compact.store.disk import make_private_folder, replace_file, store_errors
from better_compact.store.erasing import conversations_of, erase
from better_compact.store.folder import FolderStore

_START_FIELD = 19
_SCRATCH_PREFIX = "better-compact-scratch-"
_FOREIGN_SECONDS = 86_400
"""A process of another machine or container cannot be seen from here, so its lease ends after this long unused."""


class Process(NamedTuple):
    pid: int
    started: str
    """A pid is used again, but never with the same start."""
    machine: str

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, _start_of(pid), _this_machine())

    @property
    def has_ended(self) -> bool:
        return self.machine == _this_machine() and not (self.started and _start_of(self.pid) == self.started)


UNSEEN = Process(0, "", "")
"""It stands for a process that could not be found, and is treated as one of another machine."""


class Lease(NamedTuple):
    session: str
    owner: Process
    saved_in: tuple[str, str] | None = None
    """A folder and a pattern, where we cannot know yet whether the host saves it. A file there keeps the archive."""
    idle_seconds: float | None = None
    """It also ends after this long unused, for an owner that outlives its sessions."""


def hold(store: FolderStore, lease: Lease) -> None:
    """Take the lease, or mark it as used."""
    path = _folder(store) / f"{key_of(lease.session)}.json"
    data = json.dumps({"version": 1, **lease._asdict()}).encode()
    with store_errors(store.home):
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:
                os.utime(path)
                return
        make_private_folder(path.parent)
        replace_file(path, data)


def end_leases(store: FolderStore, owner: Process | None = None, session: str | None = None) -> None:
    """End all that have run out, and those of `owner` or of `session`. A lease goes last, so a kill loses none."""
    with store_errors(store.home):
        ended = {
            path: lease
            for path, lease, used in _leases(store)
            if lease.owner == owner != UNSEEN or lease.session == session or _has_run_out(lease, used)
        }
        unsaved = [lease.session for lease in ended.values() if not _is_saved(store, lease)]
        if unsaved:
            erase(store, [id for session in unsaved for id in conversations_of(store, session)])
        for path in ended:
            path.unlink(missing_ok=True)


def holds_any(store: FolderStore, owner: Process) -> bool:
    return any(lease.owner == owner for _, lease, _ in _leases(store))


@contextmanager
def scratch_home() -> Iterator[str]:
    """A folder for a store that lasts as long as the block, or until `remove_scratch_homes` after a crash."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as home:
        Path(home, "owner.json").write_text(json.dumps(Process.of(os.getpid())))
        yield home


def remove_scratch_homes() -> None:
    # On a full disk, Python finds no temporary folder.
    with suppress(FileNotFoundError):
        for note in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*/owner.json"):
            with suppress(OSError, ValueError, TypeError):
                if Process(*json.loads(note.read_bytes())).has_ended:
                    shutil.rmtree(note.parent)


def _leases(store: FolderStore) -> Iterator[tuple[Path, Lease, float]]:
    for path in _folder(store).glob("*.json"):
        # One of a later release is left to that release.
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            fields = json.loads(path.read_bytes())
            if fields["version"] == 1:
                saved_in = fields["saved_in"] and tuple(fields["saved_in"])
                lease = Lease(fields["session"], Process(*fields["owner"]), saved_in, fields["idle_seconds"])
                yield path, lease, path.stat().st_mtime


def _has_run_out(lease: Lease, used: float) -> bool:
    limit = lease.idle_seconds or (_FOREIGN_SECONDS if lease.owner.machine != _this_machine() else None)
    return lease.owner.has_ended or (limit is not None and time.time() > used + limit)


def _is_saved(store: FolderStore, lease: Lease) -> bool:
    """A file that turns up is noted in the record, so that the archive goes when the host deletes that file."""
    record = store.sessions.get(lease.session)
    # A file that was there at a cut may have been moved since.
    if (lease.saved_in and record and record.source) or Backups(store.home).folder_of(lease.session).exists():
        return True
    file = next(Path(lease.saved_in[0]).glob(lease.saved_in[1]), None) if lease.saved_in else None
    if file and record:
        store.sessions.update(record, lambda stored: stored.held_by(str(file).removesuffix(".zst")))
    return file is not None


def _folder(store: FolderStore) -> Path:
    return store.home / "leases"


def _this_machine() -> str:
    """Containers can share a name and a home, and still have pids of their own."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _start_of(pid: int) -> str:
    """Empty if no such process runs."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return ""
        if not psutil.LINUX:
            return str(process.create_time())
        # psutil works this out from the time of day, which may have been set since. These are ticks since the boot.
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_START_FIELD].decode()
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {ticks}"
    except (psutil.Error, OSError):
        return ""
