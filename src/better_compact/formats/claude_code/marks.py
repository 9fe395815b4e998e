"""What we note on the lines that we write. Text is never trusted to say that it is ours."""

from typing import Any

from better_compact.errors import InvalidInput
from better_compact.formats.base import Message

MARK = "betterCompact"
MARK_VERSION = 1
NOTICE, RECORD, STUB, BOUNDARY = "notice", "record", "stub", "boundary"


def mark_of(entry: Message) -> dict[str, Any]:
    """`role` says what the line is, and `usage` what the provider reported before we corrected the meter."""
    if MARK not in entry:
        return {}
    mark: dict[str, Any] = entry[MARK]
    if mark["version"] > MARK_VERSION:
        raise InvalidInput("This session was compacted by a later release. Upgrade Better Compact.")
    return mark


def marked(entry: Message, **facts: Any) -> Message:
    return {**entry, MARK: {**mark_of(entry), "version": MARK_VERSION, **facts}}
