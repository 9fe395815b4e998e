"""The sizes of content that is not text: pictures, documents and encrypted reasoning."""

import base64
import re
import zlib
from contextlib import suppress

from better_compact.core.history import Attachment

SEALED = "application/x-encrypted-reasoning"

_PAGE_TOKENS = 2_300
"""A page is billed as its text and as a picture."""
_USUAL_PAGE_BYTES = 50_000
_MOST_UNPACKED = 32 * 2**20
_PAGE = re.compile(rb"/Type\s{0,9}/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,500}?stream\r?\n", re.DOTALL)
_MOST_CHECKPOINT_TOKENS = 4_000


def sized(media_type: str, data: str) -> Attachment:
    if media_type != "application/pdf":
        return Attachment(media_type, data)
    pages = _pages_in(data)
    return Attachment(media_type, data, pages * _PAGE_TOKENS, pages)


def sealed_reasoning(data: str) -> Attachment:
    """Encrypted reasoning. It is billed as the text inside, which takes about a token to six characters."""
    return Attachment(SEALED, data, tokens=len(data) // 6)


def sealed_checkpoint(data: str) -> Attachment:
    """It is billed as a summary, however long its ciphertext. Reported usage corrects the guess."""
    return Attachment(SEALED, data, tokens=min(len(data) // 6, _MOST_CHECKPOINT_TOKENS))


def _pages_in(data: str) -> int:
    """Page objects lie in the open or, since PDF 1.5, in compressed streams. An encrypted file goes by its size."""
    try:
        pdf = base64.b64decode(data)
    except ValueError:
        pdf = b""
    pages, room = len(_PAGE.findall(pdf)), _MOST_UNPACKED
    starts = [found.end() for found in _OBJECT_STREAM.finditer(pdf)]
    for start, stop in zip(starts, [*starts[1:], len(pdf)], strict=False):
        with suppress(zlib.error):
            objects = zlib.decompressobj().decompress(pdf[start:stop], room) if room else b""
            pages, room = pages + len(_PAGE.findall(objects)), room - len(objects)
    return pages or len(pdf) // _USUAL_PAGE_BYTES + 1
