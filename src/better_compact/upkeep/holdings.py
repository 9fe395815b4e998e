"""What the store holds, by transcript. A session and its forks share one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from better_compact.store import Store
from better_compact.store.backups import Backups
from better_compact.store.disk import store_errors
from better_compact.store.sessions import SessionRecord, key_of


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
        return [Path(path) for record in self.records for path in (record.source, *record.copies) if path]


def holdings_of(store: Store) -> list[Holding]:
    """Most recently used first."""
    with store_errors(store.home):
        records = {key_of(record.id): record for record in store.sessions.all()}
        files: defaultdict[str, list[Path]] = defaultdict(list)
        for key, path in _files_by_key(store):
            files[records[key].transcript if key in records else key].append(path)
        holdings = {name: Holding(name, files=paths) for name, paths in files.items()}
        for record in records.values():
            holdings.setdefault(record.transcript, Holding(record.transcript)).records.append(record)
        for holding in holdings.values():
            _measure(holding)
    return sorted(holdings.values(), key=lambda holding: -holding.last_used)


def _files_by_key(store: Store) -> Iterator[tuple[str, Path]]:
    """Plans come before transcripts, so that a removal cut short leaves no plan with dead refs."""
    for path in store.sessions.plan_folder.glob("*.*.*"):
        yield path.name.lstrip(".").split(".")[1], path
    yield from store.summaries.by_transcript()
    for path in Backups(store.home).folder.glob("*/*"):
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
