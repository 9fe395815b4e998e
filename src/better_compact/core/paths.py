"""Says which file a path names, as far as that can be known without a disk."""

import posixpath
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from better_compact.core.actions import Action
from better_compact.core.history import Item
from better_compact.core.patterns import regex

UNSURE = "[…]"
"""Ends the name of a folder that the shell may or may not be in."""

_DRIVE = regex(r"[A-Za-z]:[\\/]")
_DRIVE_IN_GIT_BASH = regex(r"/([a-z])/")


def normal(path: str) -> str:
    """One spelling for both of Windows's slashes. In a path from `/`, a backslash is part of a name."""
    if not path or "://" in path:
        return path
    if not path.startswith("/"):
        path = path.replace("\\", "/")
    return posixpath.normpath(path[0].upper() + path[1:] if _DRIVE.match(path) else path)


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "~")) or _DRIVE.match(path) is not None


def under(folder: str, path: str) -> str:
    path = normal(path)
    return path if is_absolute(path) else normal(posixpath.join(folder, path))


def identity(path: str) -> str:
    """Two normal paths with the same identity are one file. Windows ignores case."""
    return path.lower() if _DRIVE.match(path) else path


def may_be_one_file(path: str, other: str) -> bool:
    """Whether one of two normal paths is the other, or its end."""
    if _DRIVE.match(path) or _DRIVE.match(other):
        path, other = path.lower(), other.lower()
    shorter, longer = sorted((path, other), key=len)
    if shorter.startswith("~/"):
        shorter = shorter[2:]
    return path == other or longer.endswith(f"/{shorter}")


def is_pinned(path: str, pins: Collection[str]) -> bool:
    """A pin is a whole path, or its end."""
    return bool(path) and any(may_be_one_file(normal(path), normal(pin)) for pin in pins)


class Locator:
    """Follows the shell from folder to folder, and gives each file the one spelling that it first had."""

    def __init__(self, root: str = "") -> None:
        self._root = self._folder = normal(root)
        self._spellings: dict[str, str] = {}
        self._drives = {self._root[0]} if _DRIVE.match(self._root) else set()

    def path(self, path: str, *, in_shell: bool = False) -> str:
        if ":" in path.partition("/")[0] and not _DRIVE.match(path):
            # The name of a server comes first, so the file is not in any folder of ours.
            return path
        path = under(self._folder if in_shell else self._root, path)
        if (found := _DRIVE_IN_GIT_BASH.match(path)) and found[1].upper() in self._drives:
            path = f"{found[1].upper()}:{path[2:]}"
        if _DRIVE.match(path):
            self._drives.add(path[0])
            return self._spellings.setdefault(identity(path), path)
        return path

    def located(self, action: Action) -> Action:
        """The action itself, if none of its paths changes."""
        paths = {path: self.path(path, in_shell=action.in_shell) for path in action.paths}
        if all(given == path for given, path in paths.items()):
            return action
        return replace(
            action,
            reads=tuple(read._replace(path=paths[read.path]) for read in action.reads),
            changes=tuple(paths[path] for path in action.changes),
            edits=tuple(edit._replace(path=paths.get(edit.path, edit.path)) for edit in action.edits),
        )

    def follow(self, action: Action) -> None:
        if action.moves_to is not None:
            self._folder = under(self._folder, action.moves_to)


def located(items: Sequence[Item]) -> Iterator[tuple[int, Action]]:
    """Each answered call's action, with its paths resolved against the folder that the shell was in."""
    locator = Locator()
    for index, item in enumerate(items):
        if item.result is not None:
            yield index, locator.located(item.action) if item.action.paths else item.action
            locator.follow(item.action)
