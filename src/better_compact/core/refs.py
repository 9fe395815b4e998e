"""Refs: the names under which content is archived and recalled."""

import re
from hashlib import blake2b

PREFIX = "bc:"
_DIGITS = 18
LENGTH = len(PREFIX) + _DIGITS
PATTERN = f"{PREFIX}[0-9]{{{_DIGITS}}}"
"""A whole ref, for use inside other patterns."""

WHOLE_REF = re.compile(PATTERN)
REF = re.compile(rf"\b{PREFIX}[0-9a-z]+")
"""Whatever is meant as a ref. It matches a mistyped one too, so that an error can name it."""
_LISTED = re.compile(f"^({PATTERN}) ?(.*)", re.MULTILINE)


def ref_of(content: bytes) -> str:
    """Name content by its hash, in digits: they cost a third fewer tokens than hexadecimal."""
    return ref_numbered(int.from_bytes(blake2b(content, digest_size=8).digest()) % 10**_DIGITS)


def ref_numbered(number: int) -> str:
    return f"{PREFIX}{number:0{_DIGITS}}"


def number_of(ref: str) -> int:
    return int(ref.removeprefix(PREFIX))


def is_ref(text: str) -> bool:
    return WHOLE_REF.fullmatch(text) is not None


def listed_in(listing: str) -> dict[str, str]:
    """The refs that open the lines of a list, each with the rest of its line."""
    return dict(_LISTED.findall(listing))


def without_cut_ref(opening: str) -> str:
    """Half a ref would look like a ref, and recall nothing."""
    before, prefix, rest = opening.rpartition(PREFIX)
    return before if prefix and rest.isdigit() and len(rest) < _DIGITS else opening
