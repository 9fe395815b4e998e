"""A token estimate that costs a few passes over the bytes and needs no vocabulary."""

import json
import re
import string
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
