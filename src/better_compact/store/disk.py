"""Private, atomic and durable writes."""

import errno
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from better_compact.errors import StoreError

_CREATING = threading.Lock()
_LOCK_WAIT_SECONDS = 300
_PAUSES = (0.01, 0.05, 0.2, 1)


class LockHeld(StoreError):
    """Another thread or process kept the lock for all of the wait."""


@contextmanager
def store_errors(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot use the store in {home}: {error.strerror or error}. "
            "Free some space, correct its permissions, or set BETTER_COMPACT_HOME to another folder."
        ) from error


def make_private_folder(folder: Path) -> None:
    """Like `mkdir -p`, which would give its mode to the last folder only."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


def create_private(path: Path) -> None:
    with _CREATING:
        # Closing any descriptor of a file drops this process's locks on it, so only ever open it to create it.
        if not path.exists():
            make_private_folder(path.parent)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


@contextmanager
def locked(path: Path, *, wait: float = _LOCK_WAIT_SECONDS) -> Iterator[None]:
    """Keeps our own threads and processes apart. SQLite's lock is portable, and dies with its holder."""
    with store_errors(path.parent):
        create_private(path)
    with ExitStack() as held:
        try:
            lock = held.enter_context(closing(sqlite3.connect(path, timeout=wait, isolation_level=None)))
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN IMMEDIATE")
        except sqlite3.DatabaseError as error:
            kind = LockHeld if error.sqlite_errorcode == sqlite3.SQLITE_BUSY else StoreError
            raise kind(f"Cannot lock {path}: {error}. Nothing was changed.") from error
        yield


def replace_file(
    path: Path,
    data: bytes | Iterable[bytes],
    *,
    mode: int = 0o600,
    durable: bool = True,
    check: Callable[[Path], None] | None = None,
) -> None:
    """A reader, or a crash, finds the old content or the new and never a mixture.

    `check` sees the finished temporary file, and can call the replacement off by raising.
    """
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb", buffering=1 << 18, opener=open_private) as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            if durable:
                file.flush()
                sync_file(file.fileno())
        temporary.chmod(mode)
        if check:
            check(temporary)
        _rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def _rename(temporary: Path, path: Path) -> None:
    """Windows refuses while anything has the old file open, as a reader or a virus scanner does for a moment."""
    for pause in _PAUSES if os.name == "nt" else ():
        try:
            temporary.replace(path)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    temporary.replace(path)


def remove_leftovers(path: Path) -> None:
    """The temporary files of replacements that were killed. Only for a caller that no other can be running beside."""
    for other in path.parent.iterdir():
        if other.name.endswith(".tmp") and other.name.rsplit(".", 2)[0] == f".{path.name[:100]}":
            other.unlink(missing_ok=True)


def sync_file(descriptor: int) -> None:
    """On macOS `fsync` leaves the data in the drive's own cache, where a power cut loses it."""
    if sys.platform == "darwin":
        import fcntl

        # Network shares do not have this.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Network shares and exFAT cannot flush a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["zstd"]
