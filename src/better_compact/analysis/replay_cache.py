"""Keeps the figures of a session's replays, so that `savings` works out only what has changed.

An entry is named by a hash of all that it depends on: the session's bytes, the conditions, and our own code and prices.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from better_compact.store.disk import make_private_folder, open_private

T = TypeVar("T")

_LEAST_BYTES = 500_000
"""Until a run has read this much, it is quick anyway, and leaves nothing behind."""
_KEPT_SECONDS = 30 * 86_400
_CODE = ("better_compact", "genai_prices")


class ReplayCache(Generic[T]):
    """One that cannot be read or written only costs time."""

    def __init__(self, home: Path, kind: type[T]) -> None:
        self._folder, self._kind = home / "replays", kind
        self._bytes_read = 0
        self._unwritten: dict[Path, T] = {}

    def get(self, lines: Sequence[bytes], conditions: str, work_out: Callable[[], T]) -> T:
        key = blake2b(f"{self._release}\n{conditions}\n".encode(errors="replace"), digest_size=16)
        for line in lines:
            key.update(line)
        self._bytes_read += sum(map(len, lines))
        path = self._folder / f"{key.hexdigest()}.json"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=self._kind)
        figures = self._unwritten[path] = work_out()
        if self._bytes_read >= _LEAST_BYTES:
            with suppress(OSError):
                self._write()
        return figures

    def drop_old_entries(self) -> None:
        """Each change to a session leaves one behind."""
        with suppress(OSError):
            for path in self._folder.iterdir():
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()

    def _write(self) -> None:
        make_private_folder(self._folder)
        while self._unwritten:
            path, figures = self._unwritten.popitem()
            with os.fdopen(open_private(str(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
                file.write(msgspec.json.encode(figures))

    @cached_property
    def _release(self) -> str:
        """The files tell every change, and a version number only some."""
        folders = (Path(spec.origin).parent for name in _CODE if (spec := find_spec(name)) and spec.origin)
        stats = (path.stat() for folder in folders for path in sorted(folder.rglob("*.py")))
        return " ".join(f"{stat.st_size}:{stat.st_mtime_ns}" for stat in stats)
