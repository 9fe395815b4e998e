"""Where Codex keeps its rollouts."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_FOLDERS = ("sessions", "archived_sessions")
_ID_IN_NAME = re.compile(r"rollout-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-([^_.]+)")
ID = re.compile(r"[0-9A-Za-z-]{1,100}")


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
