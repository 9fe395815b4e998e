"""A fork's file holds only what came after the fork, and names the place in its parent's file where it branched."""

from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.source import MAX_BYTES, MAX_LINES, entry_of
from better_compact.formats import Message
from better_compact.hosts.codex.sessions import (
    ID,
    codex_home,
    home_of,
    rollout_folders,
    rollouts_under,
)
from better_compact.store.disk import zstd

MAX_ANCESTORS = 1_000


def inherited_entries(path: Path, meta: Message) -> list[Message]:
    """Oldest first."""
    generations: list[list[Message]] = []
    seen, room = {path}, MAX_BYTES
    while base := meta.get("history_base"):
        parent, size = _parent_of(path, base["thread_id"]), base["end_byte_offset"]
        room -= size
        if parent in seen or len(seen) > MAX_ANCESTORS or not (size > 0 and room >= 0):
            raise InvalidInput(f"The ancestors of {path} form a loop, or are beyond the limits. Nothing was changed.")
        seen.add(parent)
        generations.append(_entries_in(parent, size))
        meta = next(filter(None, generations[-1]), {})["payload"]
    return [entry for entries in reversed(generations) for entry in entries]


def _parent_of(path: Path, parent_id: str) -> Path:
    folders = rollout_folders(home_of(path) or codex_home())
    for folder in folders if ID.fullmatch(parent_id) else ():
        if parent := min(rollouts_under(folder, f"*[-_]{parent_id}"), default=None):
            return parent
    raise InvalidInput(
        f"{path} is a fork of session {parent_id!r}, whose rollout is not in {folders[0]}. Nothing was changed. "
        "Put that file back, or set CODEX_HOME."
    )


def _entries_in(parent: Path, size: int) -> list[Message]:
    try:
        with zstd.open(parent) if parent.suffix == ".zst" else parent.open("rb") as file:
            data = file.read(size)
    except (OSError, EOFError, zstd.ZstdError) as error:
        raise InvalidInput(f"Cannot read {parent}, which this session was forked from: {error}.") from error
    if len(data) < size or data.count(b"\n") > MAX_LINES:
        raise InvalidInput(f"{parent} no longer holds what this session was forked from. Nothing was changed.")
    return list(map(entry_of, data.split(b"\n")))
