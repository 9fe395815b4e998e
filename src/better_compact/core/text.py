"""Small helpers: text as bytes, the strings in structured data, a text on one line, and a value made on first use."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from better_compact.core.refs import without_cut_ref

T = TypeVar("T")


def to_bytes(text: str) -> bytes:
    # JavaScript hosts can cut an emoji in half, and that half has to survive.
    return text.encode("utf-8", "surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def readable(value: object) -> str:
    """Show structured data with every string unescaped, so that it can be read and grepped."""
    return "\n".join(_fields(value, ""))


def _fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, str):
        yield f"{path}:\n{value}" if "\n" in value else f"{path}: {value}"
    elif isinstance(value, Mapping) and value:
        for key in sorted(value, key=str):
            yield from _fields(value[key], f"{path}.{key}" if path else str(key))
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _fields(inner, f"{path}[{index}]")
    elif path:
        yield f"{path}: {json.dumps(value, default=str)}"


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(inner)


def words_in(value: object) -> Iterator[str]:
    """All of it that takes tokens: keys and numbers too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield str(key)
            yield from words_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from words_in(inner)
    else:
        yield str(value)


def one_line(text: str, limit: int) -> str:
    """The start of `text` on one line of at most `limit` characters."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else without_cut_ref(line[: limit - 1]) + "…"


def base_name(path: str) -> str:
    return path.rpartition("/")[2].rpartition("\\")[2]


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that it has before Python 3.12, which doubles its cost."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name = compute, compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value
