"""Finds sessions on every host, by project or by id, each with the files of its subagents."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from better_compact.analysis.usage import Listed, UsageReader
from better_compact.errors import InvalidInput
from better_compact.files.reading import SessionFile, read_session
from better_compact.files.restoring import registered_file
from better_compact.registry import hosts_offering, part_of
from better_compact.store.folder import FolderStore


class Found(NamedTuple):
    """One session."""

    path: Path
    host: str = ""
    """Empty for a plain list of messages."""
    id: str = ""
    """Empty for a file that its host does not list."""
    written: float = 0
    is_fork: bool = False
    subagents: tuple[Listed, ...] = ()
    earlier: tuple[Listed, ...] = ()
    """Files that it was kept in before it was wound back."""

    @property
    def last_written(self) -> float:
        return max([self.written, *(each.written for each in self.subagents)]) if self.written else 0

    @property
    def reader(self) -> UsageReader | None:
        return part_of(self.host, "USAGE") if self.host else None

    def open(self, path: Path | None = None) -> SessionFile:
        return (self.reader.open if self.reader else read_session)(path or self.path)


class Catalog:
    """It scans each folder once."""

    def __init__(self, store: FolderStore) -> None:
        self.store = store
        self.problems: list[str] = []
        """Why a host's sessions could not be listed, or a subagent's file read."""
        self._scanned: dict[tuple[str, Path], dict[Path, Found]] = {}

    def everything(self) -> list[Found]:
        return list(self._by_id().values())

    def named(self, name: str) -> Found:
        """By a file, an id, or the start of an id."""
        path = Path(name)
        if os.path.lexists(path) or os.path.isfile(path.parent) or not _may_be_an_id(name):  # noqa: PTH113
            return self.at(path)
        known = self._by_id()
        ids = [name] if name in known else sorted(id for id in known if id.startswith(name))
        if len(ids) > 1:
            raise InvalidInput(f"{len(ids)} sessions start with {name!r}: {', '.join(ids[:5])}. Give more of the id.")
        if ids:
            return known[ids[0]]
        if registered := registered_file(self.store, name):
            return self.at(registered)
        raise InvalidInput(
            f"{name!r} is neither a file nor a session's id. `better-compact sessions --all` lists them."
        )

    def at(self, path: Path, *, readable: bool = True) -> Found:
        """Unless it must be `readable`, a file's faults wait until it is opened."""
        real = Path(os.path.realpath(path))
        for folder in filter(self._folders.__contains__, real.parents):
            if found := self._in(self._folders[folder], folder).get(real):
                return found
        try:
            host = _host_reading(path)
        except InvalidInput:
            if readable:
                raise
            host = ""
        elsewhere = part_of(host, "USAGE").folder_of(real) if host else None
        return (elsewhere and self._in(host, elsewhere).get(real)) or Found(real, host)

    def store_sessions(self, session: str) -> list[str]:
        """What the store calls the session, then its subagents and its conversations behind the proxy."""
        return [session, *self._branches.get(session, ())]

    @cached_property
    def _branches(self) -> dict[str, list[str]]:
        branches = defaultdict(list)
        for record in self.store.sessions.all():
            if record.trunk is not None:
                branches[record.trunk].append(record.id)
        return branches

    @cached_property
    def _folders(self) -> dict[Path, str]:
        hosts = list(hosts_offering("USAGE"))[::-1]
        return {folder.resolve(): host for host in hosts for folder in part_of(host, "USAGE").folders()}

    def _by_id(self) -> dict[str, Found]:
        every = (found for folder, host in self._folders.items() for found in self._in(host, folder).values())
        known: dict[str, Found] = {}
        for found in sorted(every, key=lambda found: found.written):
            # A session that moved to another project can have a file in both.
            if older := known.get(found.id):
                earlier = (*older.earlier, Listed(older.path, older.id, older.written), *found.earlier)
                found = found._replace(earlier=earlier, subagents=older.subagents + found.subagents)
            known[found.id] = found
        return known

    def _in(self, host: str, folder: Path) -> dict[Path, Found]:
        if (host, folder) not in self._scanned:
            try:
                families = list(_families(host, part_of(host, "USAGE").scan(folder)))
            except (InvalidInput, OSError) as error:
                families = []
                self.problems.append(str(error))
            self._scanned[host, folder] = {found.path: found for found in families}
        return self._scanned[host, folder]


def in_order_of_counting(sessions: Iterable[Found]) -> list[Found]:
    """Parents before their forks, so that what they share is counted where it was paid. Each file once."""
    return sorted({found.path: found for found in sessions}.values(), key=lambda found: (found.is_fork, found.written))


def _may_be_an_id(name: str) -> bool:
    return 0 < len(name) < 200 and name.replace("-", "").replace("_", "").isalnum()


def _host_reading(path: Path) -> str:
    hosts = list(hosts_offering("USAGE"))
    for host in hosts if path.suffix == ".zst" else ():
        with suppress(InvalidInput):
            return part_of(host, "USAGE").open(path) and host
    name = read_session(path).format.name
    return name if name in hosts else ""


def _families(host: str, files: Iterable[Listed]) -> Iterator[Found]:
    """A subagent whose parent is gone stands as a session of its own."""
    by_id: defaultdict[str, list[Listed]] = defaultdict(list)
    for listed in files:
        by_id[listed.id].append(listed)
    members: defaultdict[str, list[Listed]] = defaultdict(list)
    for id, own in by_id.items():
        line = [id]
        while (parent := by_id[line[-1]][-1].parent) in by_id and parent not in line:
            line.append(parent)
        members[line[-1]] += own if len(line) > 1 else []
    for id, subagents in members.items():
        *earlier, last = by_id[id]
        yield Found(last.path, host, id, last.written, last.is_fork, tuple(subagents), tuple(earlier))
