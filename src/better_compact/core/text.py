"""Text as the archive holds it, the refs that name it, and its size in tokens."""

import json
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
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


# A token estimate that costs a few passes over the bytes and needs no vocabulary.

BLOCK_TOKENS = 8
"""What a provider adds around each content block."""

ATTACHMENT_TOKENS = 1_200

# One bit a class, so that XOR with the next byte leaves two bits at each change of class.
_LOWER, _UPPER, _DIGIT, _SPACE, _NEWLINE, _MARK, _WIDE = (1 << bit for bit in range(7))
_MEMBERS = {
    _LOWER: string.ascii_lowercase,
    _UPPER: string.ascii_uppercase,
    _DIGIT: string.digits,
    _SPACE: " \t",
    _NEWLINE: "\r\n",
}
_CLASSES = bytes(
    next((kind for kind, members in _MEMBERS.items() if chr(byte) in members), _MARK if byte < 0x80 else _WIDE)
    for byte in range(256)
)
_SPACED_WORD = bytes([_SPACE, _LOWER])
_JOINED_WORD = bytes([_MARK, _LOWER])
_ASCII = bytes(range(128))
_SCRIPTS = [
    (re.compile(f"[{ranges}]+"), extra)
    for ranges, extra in (
        # Greek, Armenian, Hebrew, Gurmukhi, Sinhala, Myanmar, Korean
        (r"\u0370-\u03ff\u0530-\u05ff\u0a00-\u0a7f\u0d80-\u0dff\u1000-\u109f\uac00-\ud7ff", 0.2),
        # Khmer, box drawing, Chinese, Japanese
        (r"\u1780-\u17ff\u2500-\u259f\u3000-\u9fff\uf900-\uffff", 0.4),
        # Odia, symbols
        (r"\u0b00-\u0b7f\u2100-\u24ff\u25a0-\u27ff", 0.9),
        # Syriac, Thaana, Lao, Tibetan, Ethiopic, emoji
        (r"\u0700-\u07ff\u0e80-\u0fff\u1200-\u139f\U0001f300-\U0001faff", 1.8),
        # The vocabulary has nothing for these, so each byte is a token.
        (r"\u0800-\u08ff\u1100-\u11ff\u13a0-\u177f\u1800-\u1dff\u2800-\u2fff\ua000-\uabff", 2.7),
        (r"\U00010000-\U0001f2ff\U00020000-\U0010ffff", 3.4),
    )
]
"""What a character of each script takes beyond its bytes' share."""


def estimate_tokens(text: str) -> int:
    """Estimate the o200k_base count. The weights are a least-squares fit; see docs/how-it-works.md."""
    data = to_bytes(text)
    classes = data.translate(_CLASSES)
    bits = int.from_bytes(classes)
    runs = (bits ^ (bits >> 8)).bit_count() // 2
    # Rare letters betray random strings, which split into short tokens. The cap spares "xxxx".
    rare = min(_count(data, b"jqxzJQXZ"), runs, 0.15 * len(data))
    tokens = (
        0.1 * len(data)
        + 0.32 * runs
        + 2.2 * rare
        + 0.49 * classes.count(_DIGIT)
        + 1.2 * classes.count(_NEWLINE)
        + 0.48 * classes.count(_JOINED_WORD)
        - 0.21 * classes.count(_SPACED_WORD)
        - 0.09 * classes.count(_SPACE)
    )
    if not data.isascii():
        wide = from_bytes(data.translate(None, _ASCII))
        tokens += sum(extra * (len(wide) - len(script.sub("", wide))) for script, extra in _SCRIPTS)
    return round(tokens)


def block_tokens(text: str) -> int:
    """The cost of `text` as a content block of its own."""
    return estimate_tokens(text) + BLOCK_TOKENS


def overhead_tokens(*parts: object) -> int:
    """The size of a request's system prompt and tool definitions."""
    texts = (
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str) for part in parts if part
    )
    return sum(map(_remembered_estimate, texts))


_remembered_estimate = lru_cache(maxsize=16)(estimate_tokens)


def _count(data: bytes, members: bytes) -> int:
    return len(data) - len(data.translate(None, members))
