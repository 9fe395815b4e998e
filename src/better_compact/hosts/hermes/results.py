"""Hermes sends a provider's own format, but wraps what each tool returns in JSON."""

import json
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Note
from better_compact.core.text import lazy
from better_compact.formats import format_named
from better_compact.formats.base import Format, Message, without

_DECODER = json.JSONDecoder()


@dataclass(frozen=True, eq=False)
class _Unwrapped(Part):
    """The ladder reads the file or the output. The archive and the count keep to what was sent."""

    sent: Part = Part(Kind.RESULT)  # noqa: RUF009

    @lazy
    def content(self) -> str:
        return self.sent.content

    @lazy
    def tokens(self) -> int:
        return self.sent.tokens


@cache
def hermes_format(name: str) -> Format:
    wire = format_named(name)

    def parts(_: Format, message: Message) -> list[Part]:
        return [_unwrapped(part) if part.kind is Kind.RESULT else part for part in wire.parts(message)]

    def note(_: Format, note: Note, beside: Message) -> Message:
        # Hermes checks a request after we have changed it, and refuses a user's message that has a type.
        return without(wire.note(note, beside), ["type"])

    format: Format = type("HermesFormat", (type(wire),), {"parts": parts, "note": note})()
    return format


def _unwrapped(part: Part) -> Part:
    try:
        result, end = _DECODER.raw_decode(part.text)
    except (ValueError, RecursionError):
        return part
    match result:
        case {"content": str(text), "total_lines": _}:
            text += "\n[truncated]" * bool(result.get("truncated"))
        case {"output": str(output), "exit_code": int(code)}:
            text = f"Exit code: {code}\nOutput:\n{output}"
        case _:
            return part
    # What follows the JSON can be a message from the person.
    same: dict[str, Any] = {each.name: getattr(part, each.name) for each in fields(part)}
    return _Unwrapped(**{**same, "text": text + part.text[end:]}, sent=part)
