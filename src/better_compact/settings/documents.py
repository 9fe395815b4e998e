"""Configuration files on disk: ours and the hosts' own."""

import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings import jsonc
from better_compact.store.disk import make_private_folder, replace_file

LARGEST = 1_000_000


def read_file(path: Path) -> dict[str, Any]:
    """The object in a JSON or JSONC file. A missing or blank file is an empty one."""
    try:
        value = jsonc.loads(_text(path))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{path}: The top level must be an object.")
    return value


def edit_file(path: Path, edit: Callable[[str], str]) -> bool:
    """Replace the text atomically with `edit(text)`, and say whether that changed it. A missing file's text is ""."""
    try:
        old = _text(path)
        new = edit(old)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}. Nothing was changed. Correct the file and retry.") from None
    if new == old:
        return False
    # A link into someone's dotfiles stays a link.
    real = path.resolve()
    try:
        make_private_folder(real.parent)
        mode = stat.S_IMODE(real.stat().st_mode) if real.exists() else 0o600
        replace_file(real, new.encode("utf-8", "backslashreplace"), mode=mode)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}. Nothing was changed.") from error
    return True


def _text(path: Path) -> str:
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST:
            return path.read_bytes().decode()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise InvalidInput(f"It cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InvalidInput("Its encoding must be UTF-8") from None
    except ValueError:
        raise InvalidInput("Its name is not a valid path") from None
    raise InvalidInput(f"It must be a plain file of at most {LARGEST:,} bytes")
