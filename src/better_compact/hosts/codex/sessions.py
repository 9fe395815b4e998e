"""Finds Codex's sessions."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.codex.places import ID, codex_home, rollout_folders, rollouts_under
from better_compact.files.source import entry_of
from better_compact.store.zstandard import zstd

_ID_IN_NAME = re.compile(r"rollout-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-([^_.]+)")
_LONGEST_FIRST_LINE = 10_000_000


def session_files(project: Path) -> Iterator[Path]:
    """Newest first, without subagents' sessions. Compressed ones are among them."""
    here, seen = os.path.realpath(project), set()
    for path in sorted(rollouts_under(rollout_folders(codex_home())[0]), key=os.path.getmtime, reverse=True):
        if _id_of(path) not in seen and _folder_of(path) == here:
            seen.add(_id_of(path))
            yield path


def find_session(session: str | None, project: Path) -> Path:
    """By its id or the start of one, in any project. With no id, the project's newest."""
    path = next(session_files(project), None) if session is None else _named(session)
    if path is None:
        wanted = f"for {project}" if session is None else repr(session)
        raise InvalidInput(
            f"Codex has no session {wanted} in {codex_home()}. "
            "Run this in the project's folder, give a session's id, or set CODEX_HOME."
        )
    if path.suffix == ".zst":
        raise InvalidInput(f"{path} is compressed. `codex resume {_id_of(path)}` unpacks it: quit that, and retry.")
    return path


def _named(session: str) -> Path | None:
    folders = rollout_folders(codex_home()) if ID.fullmatch(session) else []
    files = [path for folder in folders for path in rollouts_under(folder) if _id_of(path).startswith(session)]
    if len(ids := sorted(set(map(_id_of, files)))) > 1:
        raise InvalidInput(f"The ids {', '.join(ids[:5])} all start with {session!r}. Give more of the one you mean.")
    # A session that was wound back carries on in a later file.
    return max(files, key=lambda path: (path.name.partition(".")[0], path.suffix == ".jsonl"), default=None)


def _id_of(path: Path) -> str:
    return found[1] if (found := _ID_IN_NAME.match(path.name)) else path.name


def _folder_of(path: Path) -> str | None:
    try:
        with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
            meta = entry_of(file.readline(_LONGEST_FIRST_LINE))["payload"]
        is_subagent = isinstance(meta.get("source"), dict) and "subagent" in meta["source"]
        return None if is_subagent else os.path.realpath(str(meta["cwd"]))
    except (OSError, EOFError, zstd.ZstdError, KeyError, AttributeError, ValueError, RecursionError):
        return None
