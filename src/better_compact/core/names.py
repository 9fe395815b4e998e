"""The names in a text that a model could not guess: file names and compound identifiers."""

import re
import string

from better_compact.core.text import to_bytes

_NAME_BYTES = (string.ascii_letters + string.digits + "_.-").encode()
_SPACED_OUT = bytes(byte if byte in _NAME_BYTES else ord(" ") for byte in range(256))
_NAME = re.compile(
    r"(?<![\w-])[\w-]{3,60}\.[a-z]{1,5}\b|\b(?=\w*(?:[a-z][A-Z]|[^\W_]_[^\W_]))[A-Za-z_]\w{5,60}\b", re.ASCII
)


def names_in(text: str) -> frozenset[str]:
    # Splitting and sifting first spares the pattern nine tenths of the text.
    words = set(to_bytes(text).translate(_SPACED_OUT).split())
    unusual = [word for word in words if 4 < len(word) < 200 and not (word.isalpha() and word[1:].islower())]
    return frozenset(_NAME.findall(b" ".join(unusual).decode()))
