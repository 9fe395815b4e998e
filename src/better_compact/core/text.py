"""Text as the archive holds it, and the refs that name it."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from hashlib import blake2b
from typing import Any, Generic, TypeVar

REF = re.compile(r"\bbc:[0-9a-z]+")
_REF_DIGITS = 18

T = TypeVar("T")


def to_bytes(text: str) -> bytes:
    # JavaScript hosts can cut an emoji in half, and that half has to survive.
    return text.encode("utf-8", "surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def ref_of(content: bytes) -> str:
    """Name content by its hash, in digits: they cost a third fewer tokens than hexadecimal."""
    return f"bc:{int.from_bytes(blake2b(content, digest_size=8).digest()) % 10**_REF_DIGITS:0{_REF_DIGITS}}"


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


def elements(text: str, tags: Collection[str]) -> Iterator[tuple[int, int]]:
    """The start and end of each `<tag>...</tag>`, outermost only."""
    opening, unclosed, at = re.compile(rf"<({'|'.join(tags)})(?: [^>\n]{{0,200}})?>"), set[str](), 0
    while found := opening.search(text, at):
        at = found.end()
        if found[1] not in unclosed and (end := text.find(f"</{found[1]}>", at)) >= 0:
            at = end + len(found[1]) + 3
            yield found.start(), at
        else:
            unclosed.add(found[1])


def without_elements(text: str, tags: Collection[str]) -> str:
    edges = [0, *(edge for span in elements(text, tags) for edge in span), len(text)]
    return "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))


def without_cut_ref(opening: str) -> str:
    """Half a ref would look like a ref, and recall nothing."""
    before, mark, rest = opening.rpartition("bc:")
    return before if mark and rest.isdigit() and len(rest) < _REF_DIGITS else opening


# A value that is worked out on first use.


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
