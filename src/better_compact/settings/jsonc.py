"""Reads and edits JSONC files, ours and the hosts' own. An edit keeps comments, order, indentation and line endings."""

import json
import re
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.settings.jsonc_parser import Member, Node, loads, parse
from better_compact.store.disk import make_private_folder, replace_file

LARGEST = 1_000_000

_INDENT = re.compile(r"^[ \t]+(?=\")", re.MULTILINE)
_REMARKS_ON_THE_LINE = re.compile(r"(?:[ \t]*+/\*.*?\*/)*+(?:[ \t]*+//[^\r\n]*+)?", re.DOTALL)
_BLANK_REST = re.compile(r"[ \t]*\r?\n")


def read_file(path: Path) -> dict[str, Any]:
    """The object in a JSON or JSONC file. A missing or blank file is an empty one."""
    try:
        value = loads(_text(path))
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


def set_value(text: str, keys: Sequence[str], value: Any) -> str:
    """Makes the objects on the way where they are missing."""
    if parse(text) is None:
        said = text.strip("\ufeff \t\r\n")
        text += (_newline(text) if said and not text.endswith("\n") else "") + "{}" + _newline(text)
    trail = _trail(text, keys)
    node = trail[-1]
    if len(trail) > len(keys):
        return text if _same(node.value, value) else text[: node.start] + _inline(value) + text[node.end :]
    key, *inner = keys[len(trail) - 1 :]
    for name in reversed(inner):
        value = {name: value}
    return _add(text, node, f"{_inline(key)}: ", value)


def remove_key(text: str, keys: Sequence[str]) -> str:
    trail = _trail(text, keys)
    if len(trail) <= len(keys):
        return text
    return _remove(text, trail[-2], next(each for each in trail[-2].members if each.node is trail[-1]))


def append_item(text: str, keys: Sequence[str], item: Any) -> str:
    """Adds to the array at `keys`, unless the item is there."""
    array = _array(text, keys)
    if array is None:
        return set_value(text, keys, [item])
    return text if item in array.value else _add(text, array, "", item)


def remove_items(text: str, keys: Sequence[str], unwanted: Callable[[Any], bool]) -> str:
    while array := _array(text, keys):
        member = next((each for each in array.members if unwanted(each.node.value)), None)
        if member is None:
            break
        text = _remove(text, array, member)
    return text


def _trail(text: str, keys: Sequence[str]) -> list[Node]:
    """The root, then the value of each key for as far as the keys exist."""
    root = parse(text)
    trail = [root] if root else []
    for depth, key in enumerate(keys if root else ()):
        if not isinstance(trail[-1].value, dict):
            raise InvalidInput(f"{'.'.join(keys[:depth]) or 'The top level'} must be an object")
        # Of a repeated key, readers take the last.
        member = next((each for each in reversed(trail[-1].members) if each.key == key), None)
        if member is None:
            break
        trail.append(member.node)
    return trail


def _array(text: str, keys: Sequence[str]) -> Node | None:
    trail = _trail(text, keys)
    if len(trail) <= len(keys):
        return None
    if not isinstance(trail[-1].value, list):
        raise InvalidInput(f"{'.'.join(keys)} must be an array")
    return trail[-1]


def _add(text: str, parent: Node, label: str, value: Any) -> str:
    last = parent.members[-1] if parent.members else None
    after = parent.start + 1 if last is None else last.node.end if last.comma is None else last.comma + 1
    before_comma = "," if last and last.comma is None else ""
    trailing_comma = "," if last and last.comma is not None else ""
    if "\n" not in text[parent.start : parent.end] and (last or not label):
        added = f"{before_comma}{' ' if last else ''}{label}{_inline(value)}{trailing_comma}"
        return text[:after] + added + text[after:]
    step = found[0] if (found := _INDENT.search(text)) else "  "
    outer = _indent_at(text, parent.start)
    indent = _indent_at(text, last.start) if last and "\n" in text[parent.start : last.start] else outer + step
    body = json.dumps(value, ensure_ascii=False, indent=step).replace("\n", _newline(text) + indent)
    remarks = _REMARKS_ON_THE_LINE.match(text, after)
    at = remarks.end() if remarks else after
    closing = "" if "\n" in text[at : parent.end] else _newline(text) + outer
    added = f"{_newline(text)}{indent}{label}{body}{trailing_comma}{closing}"
    return text[:after] + before_comma + text[after:at] + added + text[at:]


def _remove(text: str, parent: Node, member: Member) -> str:
    start, end = member.start, member.node.end
    if member.comma is not None:
        text = text[: member.comma] + text[member.comma + 1 :]
    head = text[:start].rstrip(" \t")
    if head.endswith("\n") and (blank := _BLANK_REST.match(text, end)):
        start, end = len(head), blank.end()
    elif member is parent.members[-1] and not head.endswith("\n"):
        start = len(head)
    elif text.startswith(" ", end):
        end += 1
    text = text[:start] + text[end:]
    if member.comma is None and len(parent.members) > 1 and (comma := parent.members[-2].comma) is not None:
        text = text[:comma] + text[comma + 1 :]
    return text


def _same(old: Any, new: Any) -> bool:
    return _inline(old) == _inline(new)


def _inline(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _indent_at(text: str, at: int) -> str:
    line = text[text.rfind("\n", 0, at) + 1 : at]
    return line[: len(line) - len(line.lstrip(" \t"))]
