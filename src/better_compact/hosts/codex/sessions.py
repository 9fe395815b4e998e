"""Finds the files of Codex's sessions."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from better_compact.errors import InvalidInput
from better_compact.files.source import entry_of
from better_compact.store.disk import zstd
from better_compact.store.projects import is_same_folder

_FOLDERS = ("sessions", "archived_sessions")
_ID_IN_NAME = re.compile(r"rollout-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-([^_.]+)")
ID = re.compile(r"[0-9A-Za-z-]{1,100}")

_LONGEST_FIRST_LINE = 10_000_000


def codex_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser().absolute()


def rollout_folders(home: Path) -> list[Path]:
    return [home / name for name in _FOLDERS]


def home_of(rollout: Path) -> Path | None:
    """None for a copy that lies outside any Codex home."""
    if any(rollout.is_relative_to(os.path.realpath(folder)) for folder in rollout_folders(codex_home())):
        return codex_home()
    in_dated_folder = len(rollout.parents) > 4 and rollout.parents[3].name == _FOLDERS[0]
    if in_dated_folder or rollout.parent.name == _FOLDERS[1]:
        return rollout.parents[4 if in_dated_folder else 1]
    return None


def rollouts_under(folder: Path, name: str = "*") -> Iterator[Path]:
    """Plain or compressed. `name` is a pattern for what follows "rollout-"."""
    found = folder.glob(f"**/rollout-{name}.jsonl*")
    return (path for path in found if path.name.endswith((".jsonl", ".jsonl.zst")) and path.is_file())


def id_of(rollout: Path) -> str:
    return found[1] if (found := _ID_IN_NAME.match(rollout.name)) else rollout.name


def rollouts_of(home: Path, opening: str) -> list[Path]:
    """Of the sessions whose id starts so, oldest first. A session that was wound back carries on in a later file."""
    folders = rollout_folders(home) if ID.fullmatch(opening) else []
    found = (path for folder in folders for path in rollouts_under(folder, f"*-{opening}*"))
    # The id that follows an underscore rises with the time. The time in the name is local, and can go back.
    return sorted(
        (path for path in found if id_of(path).startswith(opening)),
        key=lambda path: (path.name.partition(".")[0].partition("_")[2], path.suffix == ".jsonl"),
    )


def session_files(project: Path) -> Iterator[Path]:
    """Newest first, without subagents' sessions. Compressed ones are among them."""
    seen = set()
    for path in sorted(rollouts_under(rollout_folders(codex_home())[0]), key=os.path.getmtime, reverse=True):
        if id_of(path) not in seen and (folder := _folder_of(path)) and is_same_folder(folder, project):
            seen.add(id_of(path))
            yield path


def find_session(session: str | None, project: Path) -> Path:
    """By its id or the start of one, in any project. With no id, the project's newest."""
    path = next(session_files(project), None) if session is None else session_named(session)
    if path is None:
        wanted = f"for {project}" if session is None else repr(session)
        raise InvalidInput(
            f"Codex has no session {wanted} in {codex_home()}. "
            "Run this in the project's folder, give a session's id, or set CODEX_HOME."
        )
    if path.suffix == ".zst":
        raise InvalidInput(f"{path} is compressed. `codex resume {id_of(path)}` unpacks it: quit that, and retry.")
    return path


def session_named(session: str) -> Path | None:
    files = rollouts_of(codex_home(), session)
    if len(ids := sorted(set(map(id_of, files)))) > 1:
        raise InvalidInput(f"The ids {', '.join(ids[:5])} all start with {session!r}. Give more of the one you mean.")
    return files[-1] if files else None


def _folder_of(path: Path) -> str | None:
    try:
        with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
            meta = entry_of(file.readline(_LONGEST_FIRST_LINE))["payload"]
        is_subagent = isinstance(meta.get("source"), dict) and "subagent" in meta["source"]
        return None if is_subagent else str(meta["cwd"])
    except (OSError, EOFError, zstd.ZstdError, KeyError, AttributeError, ValueError, RecursionError):
        return None
