"""Finds archives that outlived their own session's file, in a fork, a copy or a moved file."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from better_compact.errors import StoreError
from better_compact.store import Store
from better_compact.store.zstandard import zstd
from better_compact.upkeep.holdings import Holding

_REF = re.compile(rb"bc:[0-9]{18}")
_REF_LENGTH = 21
_CHUNK = 1 << 22
_SESSION_SUFFIXES = (".jsonl", ".json", ".zst")


def still_referred_to(
    store: Store, doomed: Collection[Holding], kept: Collection[Holding], host_folders: Iterable[Path]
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
