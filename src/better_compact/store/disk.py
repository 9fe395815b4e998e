"""Private, atomic and durable writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from better_compact.errors import StoreError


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


def replace_file(path: Path, data: bytes, *, mode: int = 0o600, durable: bool = True) -> None:
    """A reader, or a crash, finds the old content or the new and never a mixture."""
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=open_private) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
