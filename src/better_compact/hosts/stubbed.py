"""Finds the session files that hold stubs, and so depend on the archive: for `uninstall` and `restore --all`."""

import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from better_compact.core.markup import NOTICE_OPENING, NOTICE_TOPIC
from better_compact.errors import BetterCompactError
from better_compact.files.reading import SessionFile, read_session
from better_compact.files.restoring import restore_file
from better_compact.hosts import Host, session_folders
from better_compact.hosts.outgrown import outgrown_sessions
from better_compact.store.folder import FolderStore

_MOST_NAMED = 20


def still_stubbed(store: FolderStore, host: Host) -> list[str]:
    """Lines for a person who has just uninstalled."""
    folders = [folder.resolve() for folder in host.session_folders()]
    # A host with no folder of files keeps its sessions in a database.
    own = (path for path in _candidates(store, folders) if not folders or any(map(path.is_relative_to, folders)))
    paths = [file.path for file in _stubbed(own) if folders or file.format.name == host.name]
    if not paths:
        return []
    return [
        f"{'One session still holds' if len(paths) == 1 else f'{len(paths):,} sessions still hold'} stubs:",
        *(f"  {path}" for path in paths[:_MOST_NAMED]),
        *([f"  and {len(paths) - _MOST_NAMED:,} more"] if len(paths) > _MOST_NAMED else []),
        "They resume as they are. To undo every compaction, run `better-compact restore --all`.",
    ]


def restore_all(store: FolderStore, say: Callable[[str], None]) -> bool:
    """False if any failed. One that is open, or has no backup, does not stop the rest."""
    paths, failures, outgrown = list[Path](), 0, outgrown_sessions(store)
    for file in _stubbed(_candidates(store, session_folders())):
        if file.session in outgrown:
            say(f"Left compacted, since whole it would not fit its window: {file.path}. Name it to restore it anyway.")
        else:
            paths.append(file.path)
    for path in paths:
        try:
            say(f"Restored {path}" if restore_file(store, path) else f"{path} has no compaction to undo.")
        except (BetterCompactError, OSError) as error:
            failures += 1
            say(f"Not restored: {error}")
    say(
        f"Restored {len(paths) - failures:,} of {len(paths):,}."
        if paths
        else "No session is left to restore."
        if outgrown
        else "No session holds stubs."
    )
    return not failures


def _candidates(store: FolderStore, folders: Iterable[Path]) -> list[Path]:
    recorded = (Path(path) for record in store.sessions.all() for path in record.files)
    known = {path.resolve() for path in recorded if os.path.isfile(path)}  # noqa: PTH113
    # A fork holds its parent's stubs, and the store has never heard of it.
    found = {path.resolve() for folder in folders for path in folder.rglob("*.jsonl")}
    return sorted(known.union(filter(_names_us, found - known)))


def _names_us(path: Path) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(NOTICE_OPENING.encode()) >= 0
    except (OSError, ValueError):
        return False


def _stubbed(paths: Iterable[Path]) -> Iterator[SessionFile]:
    """By our notice among what the host would send. A file that is gone or cannot be read has nothing to undo."""
    for path in paths:
        try:
            file = read_session(path)
            parts = [part for message in file.messages for part in file.format.parts(message)]
        except (BetterCompactError, OSError):
            continue
        # A plain list of messages has nowhere to mark the notice as ours.
        is_list = file.session == str(file.path)
        if any(part.name == NOTICE_TOPIC or (is_list and part.text.startswith(NOTICE_OPENING)) for part in parts):
            yield file
