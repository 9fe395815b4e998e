"""Puts new lines in a session file's place, without losing a byte that another program wrote."""

import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from better_compact.errors import BetterCompactError, SessionInUse
from better_compact.files.reading import SessionFile
from better_compact.store.disk import locked, remove_leftovers, replace_file, sync_file


def one_at_a_time(home: Path) -> AbstractContextManager[None]:
    """Held by whatever rewrites a session's file, or removes what one may need."""
    return locked(home / "files.lock")


def write_back(file: SessionFile, lines: list[bytes]) -> None:
    """Raises SessionInUse, and changes nothing, unless the file is still closed and as it was read."""
    with _write_errors(file.path):
        if file.appends:
            _append(file, lines)
        else:
            _replace(file, lines)


def write_copy(path: Path, lines: list[bytes]) -> None:
    path = Path(os.path.realpath(path))
    with _write_errors(path):
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        replace_file(path, lines, mode=stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600)


def _replace(file: SessionFile, lines: list[bytes]) -> None:
    remove_leftovers(file.path)
    with ExitStack() as held:
        old = held.enter_context(file.path.open("rb", buffering=1 << 20))
        status = os.fstat(old.fileno())
        # Windows replaces no file that is open, so there a second name keeps the old one within reach.
        second_name = None if os.name == "posix" else held.enter_context(_second_name(file.path))

        def last_check(temporary: Path) -> None:
            with temporary.open("rb", buffering=1 << 20) as new:
                if not _holds(new, lines):
                    raise OSError("the new file did not read back as it was written")
            if os.name == "posix" and temporary.stat().st_uid != status.st_uid:
                os.chown(temporary, status.st_uid, status.st_gid)
            _ensure_unchanged(file, old)
            if second_name:
                old.close()

        replace_file(file.path, lines, mode=stat.S_IMODE(status.st_mode), check=last_check)
        # Hosts take no lock, so one may have appended to the old file between the check and the rename.
        late = held.enter_context(second_name.open("rb")) if second_name else old
        late.seek(sum(map(len, file.source.lines)))
        if added := late.read():
            with file.path.open("ab") as new:
                new.write(added if lines[-1].endswith(b"\n") else b"\n" + added)
                new.flush()
                sync_file(new.fileno())


@contextmanager
def _second_name(path: Path) -> Iterator[Path]:
    """It is named as a temporary file is, so that `remove_leftovers` finds it after a kill."""
    link = path.with_name(f".{path.name[:100]}.old.tmp")
    try:
        os.link(path, link)
    except OSError as error:
        raise OSError(f"it cannot be replaced safely with no hard link to it ({error.strerror})") from error
    try:
        yield link
    finally:
        # A virus scanner may have it open, and the file has been replaced all the same.
        with suppress(PermissionError):
            link.unlink()


def _append(file: SessionFile, lines: list[bytes]) -> None:
    size = sum(map(len, file.source.lines))
    start = max(len(file.source.lines) - 1, 0)
    more = b"".join(lines[start:])[sum(map(len, file.source.lines[start:])) :]
    with file.path.open("rb", buffering=1 << 20) as old, file.path.open("ab", buffering=0) as out:
        _ensure_unchanged(file, old)
        try:
            while more:
                more = more[out.write(more) :]
            sync_file(out.fileno())
        except BaseException:
            out.truncate(size)
            raise


def _ensure_unchanged(file: SessionFile, opened: BinaryIO) -> None:
    file.ensure_closed()
    if not (_holds(opened, file.source.lines) and os.path.samestat(os.fstat(opened.fileno()), file.path.stat())):
        raise SessionInUse(
            f"Another program wrote to {file.path} meanwhile. Nothing was changed. Quit that program and retry."
        )


def _holds(opened: BinaryIO, lines: list[bytes]) -> bool:
    return all(opened.read(len(line)) == line for line in lines) and not opened.read(1)


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BetterCompactError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was lost. "
            "Check the folder, its permissions and the free space, and retry."
        ) from error
