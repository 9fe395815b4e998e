"""Hermes sends a provider's own format, but wraps what each tool returns in JSON."""

import json
from functools import cache

from msgspec import structs

from better_compact.core.actions import Action
from better_compact.core.history import Kind, Part
from better_compact.core.layout import Note
from better_compact.core.text import lazy
from better_compact.formats import Format, Message, authorship, without
from better_compact.formats.detection import format_named

_DECODER = json.JSONDecoder()


class _Unwrapped(Part, frozen=True):
    """The ladder reads the file or the output. The archive and the count keep to what was sent."""

    sent: Part = Part(Kind.RESULT)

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

    def interpret(_: Format, call: Part, result: Part | None) -> Action:
        return wire.interpret(call, authorship.by_question_tool("clarify", call, result))

    format: Format = type("HermesFormat", (type(wire),), {"parts": parts, "note": note, "interpret": interpret})()
    return format


def _unwrapped(part: Part) -> Part:
    try:
        result, end = _DECODER.raw_decode(part.text)
    except (ValueError, RecursionError):
        return part
    addition = part.text[end:]
    part = structs.replace(part, typed=authorship.typed_in_hermes(addition))
    match result:
        case {"content": str(text), "total_lines": _}:
            text += "\n[truncated]" * bool(result.get("truncated"))
        case {"output": str(output), "exit_code": int(code)}:
            text = f"Exit code: {code}\nOutput:\n{output}"
        case _:
            return part
    same = structs.asdict(part)
    return _Unwrapped(**{**same, "text": text + addition}, sent=part)
