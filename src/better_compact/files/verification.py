"""Reads a new file as its host would, before it takes the old one's place."""

from collections.abc import Iterator, Sequence

from better_compact.errors import BetterCompactError
from better_compact.files.base import SessionFile
from better_compact.formats.base import Format, Message, Patches
from better_compact.formats.conversation import apply_patches
from better_compact.history.parts import Kind

_STANDING = (Kind.SYSTEM, Kind.REMINDER, Kind.BLANK)


def verify(old: SessionFile, patches: Patches, new: SessionFile) -> None:
    """The new file must show the planned conversation, in order. Where our own records stand is up to its type."""
    planned = list(_shown(old.format, apply_patches(old.messages, patches)))
    if planned != list(_shown(old.format, new.messages)):
        raise BetterCompactError(
            f"The compacted form of {old.path} did not read back as planned. Nothing was changed. Please report this."
        )


def _shown(format: Format, messages: Sequence[Message]) -> Iterator[tuple[object, ...]]:
    for message in messages:
        for part in format.parts(message):
            if part.kind not in _STANDING:
                yield part.text, part.attachments, part.call_id, part.arguments
