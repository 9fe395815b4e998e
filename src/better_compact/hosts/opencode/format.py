"""One format for both versions of OpenCode. A message's own shape says which version wrote it."""

from collections.abc import Sequence

from better_compact.core.actions import Action
from better_compact.core.history import Part
from better_compact.core.layout import Change, Note
from better_compact.formats import Format, Message
from better_compact.hosts.opencode.v1.format import OpenCode1Format
from better_compact.hosts.opencode.v2.format import OpenCode2Format

_VERSION_1, _VERSION_2 = OpenCode1Format(), OpenCode2Format()


class OpenCodeFormat(Format):
    name = "opencode"

    def parts(self, message: Message) -> Sequence[Part]:
        return _format_of(message).parts(message)

    def rewrite(self, message: Message, changes: Sequence[tuple[Part, Change]]) -> Message:
        return _format_of(message).rewrite(message, changes)

    def note(self, note: Note, beside: Message) -> Message:
        return _format_of(beside).note(note, beside)

    def time_of(self, message: Message) -> float | None:
        return _format_of(message).time_of(message)

    def interpret(self, call: Part, result: Part | None) -> Action:
        """Version 2 reads the tools of version 1 too, since it takes over its sessions."""
        return _VERSION_2.interpret(call, result)


def _format_of(message: Message) -> Format:
    return _VERSION_2 if "type" in message or "sent" in message else _VERSION_1


FORMAT = OpenCodeFormat()
