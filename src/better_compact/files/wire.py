"""Messages as a provider's API takes them: a JSON list, a request body, or one message on each line."""

from functools import cached_property
from typing import Any

from better_compact.files.documents import DocumentFile
from better_compact.files.lines import LinesFile
from better_compact.files.source import Source, encode
from better_compact.formats.base import Format
from better_compact.formats.wire import format_of
from better_compact.history.tokens import overhead_tokens

_KEYS = ("messages", "input", "history")
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


class MessageDocument(DocumentFile):
    @classmethod
    def recognises(cls, source: Source) -> bool:
        document = source.document
        return _are_messages(document) or document == [] or _key_in(document) is not None

    @cached_property
    def key(self) -> str | None:
        return _key_in(self.source.document)

    @cached_property
    def format(self) -> Format:  # type: ignore[override]
        return format_of(self.stored, "openai-responses" if self.key == "input" else "openai-chat")

    @property
    def model(self) -> str | None:
        model = self._body.get("model")
        return model if isinstance(model, str) else None

    @property
    def overhead(self) -> int:
        return overhead_tokens(*map(self._body.get, ("system", "instructions", "tools")))

    @property
    def _body(self) -> dict[str, Any]:
        return self.source.document if self.key else {}


class MessageLines(LinesFile):
    @classmethod
    def recognises(cls, source: Source) -> bool:
        return not source.is_document and _are_messages(list(filter(None, source.entries)))

    @cached_property
    def live_lines(self) -> list[int]:
        return [at for at, entry in enumerate(self.source.entries) if entry]

    @cached_property
    def units(self) -> list[bytes]:
        """A program that adds a turn may well write every line afresh, in its own spacing."""
        source = self.source
        return [encode(entry) if entry else line for line, entry in zip(source.lines, source.entries, strict=True)]

    @cached_property
    def format(self) -> Format:  # type: ignore[override]
        return format_of(self.messages, "openai-chat")


def _key_in(document: Any) -> str | None:
    return next((key for key in _KEYS if _are_messages(document.get(key))), None) if type(document) is dict else None


def _are_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(each, dict) for each in value)
        and any("role" in each or "parts" in each or each.get("type") in _RESPONSES_ITEMS for each in value)
    )
