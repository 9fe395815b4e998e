"""The table of files that archived steps read and changed, each with the names that were used with it."""

from collections import Counter
from collections.abc import Iterable, Iterator

from better_compact.history.text import one_line
from better_compact.history.tokens import estimate_tokens
from better_compact.ladder.draft import Draft
from better_compact.ladder.excerpts import base_name
from better_compact.ladder.file_index import FileIndex

_TABLE_SHARE = 23
"""A little under a twentieth of the target, so that it keeps to that by an exact count too."""
_ARCHIVED_PER_TABLE_TOKEN = 5
_LONGEST_PATH = 200
_MOST_REFUSALS = 20


def file_table_room(draft: Draft) -> int:
    """None where every message stays, or where so little has to go that a table would undo the gain."""
    room = draft.goal.target // _TABLE_SHARE
    is_worth_it = draft.history.tokens - draft.goal.target >= _ARCHIVED_PER_TABLE_TOKEN * room
    return room if draft.goal.may_fold and is_worth_it else 0


def file_table(draft: Draft) -> str:
    if not (room := file_table_room(draft)):
        return ""
    index = FileIndex(draft)
    root = _root(index.touched)
    heading = "Files in the archived steps (* changed, + read), with names used in each"
    heading += f". Folders are under {one_line(root, _LONGEST_PATH)}" if root else ":"
    names = _choose(index, root, room - estimate_tokens(heading))
    return "\n".join([heading, *_lines(index, root, names)]) if names else ""


def _choose(index: FileIndex, root: str, room: int) -> dict[str, list[str]]:
    """The files and names that fit. A name goes under a file that is listed already, where it can."""
    chosen: dict[str, list[str]] = {}
    folders: set[str] = set()
    refusals = 0
    for entry in index.entries():
        path = next((path for path in entry.files if path in chosen), entry.files[0])
        cost = estimate_tokens(f" {entry.name}") if entry.name else 0
        if path not in chosen:
            folder = _folder_line(path, root)
            cost += estimate_tokens(f"\n {base_name(path)}+:" + ("" if folder in folders else f"\n{folder}"))
        if cost <= room:
            room -= cost
            folders.add(_folder_line(path, root))
            chosen.setdefault(path, []).extend(filter(None, [entry.name]))
        elif (refusals := refusals + 1) > _MOST_REFUSALS:
            break
    return chosen


def _lines(index: FileIndex, root: str, names: dict[str, list[str]]) -> Iterator[str]:
    previous = None
    for folder, path in sorted((_folder_line(path, root), path) for path in names):
        if folder != previous:
            yield folder
        previous = folder
        mark = "*" if path in index.changed else "+" if path in index.touched else ""
        line = f" {one_line(base_name(path), _LONGEST_PATH)}{mark}"
        yield f"{line}: {' '.join(names[path])}" if names[path] else line


def _folder_line(path: str, root: str) -> str:
    folder = path.removesuffix(base_name(path))
    return (one_line(folder.removeprefix(root), _LONGEST_PATH) or "./") if folder else "(no folder given)"


def _root(paths: Iterable[str]) -> str:
    """The deepest folder that holds most of the files."""
    paths = [path[:_LONGEST_PATH] for path in paths]
    folders = Counter(path[: at + 1] for path in paths for at, mark in enumerate(path) if mark in "/\\" and at)
    return max((folder for folder, count in folders.items() if 3 * count > 2 * len(paths)), key=len, default="")
