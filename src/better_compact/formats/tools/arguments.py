"""Hosts give the same argument different names."""

from collections.abc import Mapping
from typing import Any

PATH_KEYS = ("file_path", "filePath", "path", "notebook_path", "target_file", "filename", "file")


def first_text(arguments: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    return next((value for key in keys if isinstance(value := arguments.get(key), str)), "")
