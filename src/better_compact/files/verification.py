"""Reads a new file as its host would, before it takes the old one's place."""

from collections import deque
from collections.abc import Sequence

from better_compact.errors import BetterCompactError
from better_compact.files.base import SessionFile
from better_compact.formats.base import Format, Message, Patches
from better_compact.formats.conversation import apply_patches
from better_compact.history.parts import Kind

_STANDING = (Kind.SYSTEM, Kind.REMINDER, Kind.BLANK)


def verify(old: SessionFile, patches: Patches, new: SessionFile) -> None:
    """The new file must show the planned conversation, in order. Where our own records stand is up to its type."""
    if not _show_the_same(old.format, apply_patches(old.messages, patches), new.messages):
        raise BetterCompactError(
            f"The compacted form of {old.path} did not read back as planned. Nothing was changed. Please report this."
        )


def _show_the_same(format: Format, planned: Sequence[Message], found: Sequence[Message]) -> bool:
    """Most messages are equal as they stand, and only the others are read."""
    wanted, seen = deque(planned), deque(found)
    wanted_parts, seen_parts = list[object](), list[object]()
    while wanted or seen:
        if wanted_parts == seen_parts:
            wanted_parts, seen_parts = [], []
        if not (wanted_parts or seen_parts) and wanted and seen and wanted[0] == seen[0]:
            wanted.popleft()
            seen.popleft()
        elif seen and (len(seen_parts) <= len(wanted_parts) or not wanted):
            seen_parts += _shown(format, seen.popleft())
        else:
            wanted_parts += _shown(format, wanted.popleft())
    return wanted_parts == seen_parts


def _shown(format: Format, message: Message) -> list[object]:
    parts = (part for part in format.parts(message) if part.kind not in _STANDING)
    return [(part.text, part.attachments, part.call_id, part.arguments) for part in parts]
