"""Tells whether the folder that a session recorded is a given project."""

import os
import unicodedata
from pathlib import Path


def is_same_folder(recorded: str | Path, project: str | Path) -> bool:
    """The disk decides where it has both. Otherwise the names do, since a host may record another Unicode form."""
    try:
        return Path(recorded).samefile(project)
    except OSError:
        return _composed(recorded) == _composed(project)
    except ValueError:
        return False


def is_within(folder: str | Path, recorded: str | Path) -> bool:
    """Whether `folder` is the recorded project, or lies below it."""
    depth = len(Path(os.path.realpath(recorded)).parts)
    return is_same_folder(recorded, Path(*Path(os.path.realpath(folder)).parts[:depth]))


def _composed(path: str | Path) -> str:
    return os.path.normcase(unicodedata.normalize("NFC", os.path.realpath(path)))
