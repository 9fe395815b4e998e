"""The size rule of `fit`. It is a local rule, and no provider's count."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from better_compact.errors import InvalidInput
from better_compact.history.parts import Part

_PER_ITEM = 8


def sizes_of(items: Sequence[Any]) -> list[int]:
    """For each item, the exact o200k_base count of its compact JSON, plus eight."""
    try:
        texts = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in items]
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The history must be plain JSON data ({error}).") from None
    return [count + _PER_ITEM for count in _counts(texts)]


def weighed(part: Part) -> Part:
    """Under this rule a picture or encrypted reasoning costs what its base64 does, which the ladder must know."""
    if not part.attachments:
        return part
    counts = _counts(attachment.data for attachment in part.attachments)
    attachments = zip(part.attachments, counts, strict=True)
    return replace(part, attachments=tuple(attachment._replace(tokens=count) for attachment, count in attachments))


def _counts(texts: Iterable[str]) -> list[int]:
    from toktok import batch_count  # type: ignore[import-untyped]

    # Half of a character counts as the escape that JSON writes for it.
    whole = [text.encode("utf-8", "backslashreplace").decode() for text in texts]
    return list(batch_count(whole, "o200k_base", threads=1))
