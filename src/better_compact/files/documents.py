"""A file that is one JSON value: a list of messages, or an object that holds one."""

import io
import re
from abc import abstractmethod
from functools import cached_property

from better_compact.engine.one_shot import Outcome
from better_compact.files.base import Earlier, SessionFile
from better_compact.files.source import encode
from better_compact.formats.base import Message
from better_compact.formats.conversation import apply_patches

_INDENT = re.compile(rb"[ \t]{0,8}")


class DocumentFile(SessionFile):
    @property
    @abstractmethod
    def key(self) -> str | None:
        """Where the object holds its messages. None if the document is the list itself."""

    @property
    def stored(self) -> list[Message]:
        """Every message in the file."""
        stored: list[Message] = self.source.document[self.key] if self.key else self.source.document
        return stored

    @property
    def live(self) -> list[int]:
        """The index in `stored` of each of `messages`."""
        return list(range(len(self.stored)))

    @cached_property
    def messages(self) -> list[Message]:
        stored = self.stored
        return [stored[at] for at in self.live]

    def compacted(self, outcome: Outcome, *, aggressive: bool) -> list[bytes]:
        live = self.live
        return self.holding(apply_patches(self.stored, {live[at]: new for at, new in outcome.patches.items()}))

    def holding(self, messages: list[Message]) -> list[bytes]:
        """The file with other messages, and with its other keys, indentation and line ending."""
        source = self.source
        second = next((line for line in source.lines[1:] if line.strip()), None)
        indent = second and _INDENT.match(second)
        data = encode({**source.document, self.key: messages} if self.key else messages, indent and indent[0].decode())  # type: ignore[arg-type]
        return io.BytesIO((data + b"\n").replace(b"\n", source.newline)).readlines()

    @cached_property
    def units(self) -> list[bytes]:
        return [encode(message) for message in self.stored]

    def unwound(self, earlier: Earlier) -> list[bytes] | None:
        if not earlier.is_intact:
            return None
        stored = self.stored
        return self.holding(self.with_lines(earlier.original).stored + [stored[at] for at in earlier.added])
