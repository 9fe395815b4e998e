"""A token estimate that costs a few passes over the bytes and needs no vocabulary."""

import json
import string
from collections import Counter
from functools import lru_cache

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
_SCRIPTS = (
    # Greek, Armenian, Hebrew, Gurmukhi, Sinhala, Myanmar, Korean
    ("0370-03ff 0530-05ff 0a00-0a7f 0d80-0dff 1000-109f ac00-d7ff", 0.2),
    # Khmer, box drawing, Chinese, Japanese
    ("1780-17ff 2500-259f 3000-9fff f900-ffff", 0.4),
    # Odia, symbols
    ("0b00-0b7f 2100-24ff 25a0-27ff", 0.9),
    # Syriac, Thaana, Lao, Tibetan, Ethiopic, emoji
    ("0700-07ff 0e80-0fff 1200-139f 1f300-1faff", 1.8),
    # The vocabulary has nothing for these, so each byte is a token.
    ("0800-08ff 1100-11ff 13a0-177f 1800-1dff 2800-2fff a000-abff", 2.7),
    ("10000-1f2ff 20000-10ffff", 3.4),
)
"""What a character of each script takes beyond its bytes' share, by ranges of code points."""
_RANGES = [
    (int(first, 16), int(last, 16), extra)
    for ranges, extra in _SCRIPTS
    for first, _, last in (each.partition("-") for each in ranges.split())
]


def estimate_tokens(text: str) -> int:
    """Estimate the o200k_base count. The weights are a least-squares fit; see docs/how-it-works.md."""
    data = text.encode("utf-8", "surrogatepass")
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
        wide = data.translate(None, _ASCII).decode("utf-8", "surrogatepass")
        tokens += sum(_extra_for(character) * count for character, count in Counter(wide).items())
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


@lru_cache(maxsize=1 << 15)
def _extra_for(character: str) -> float:
    return next((extra for first, last, extra in _RANGES if first <= ord(character) <= last), 0)


def _count(data: bytes, members: bytes) -> int:
    return len(data) - len(data.translate(None, members))
