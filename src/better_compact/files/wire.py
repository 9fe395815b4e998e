"""Messages as a provider's API takes them: a JSON list, a request body, or one message on each line."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from better_compact.files.documents import DocumentFile
from better_compact.files.lines import LinesFile
from better_compact.files.source import Source
from better_compact.formats import format_named
from better_compact.formats.base import Format, Message
from better_compact.history.tokens import overhead_tokens

_KEYS = ("messages", "input", "history")
_CHAT_KEYS = frozenset({"tool_calls", "tool_call_id", "function_call", "reasoning_content"})
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
_FORMAT_OF_BLOCK = {
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document"), "anthropic"),
    **dict.fromkeys(("input_text", "output_text", "input_image", "input_file"), "openai-responses"),
    "toolCall": "pi",
}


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
    def format(self) -> Format:  # type: ignore[override]
        return format_of(self.messages, "openai-chat")


def format_of(messages: Iterable[Message], otherwise: str) -> Format:
    """The first mark of one format decides. Plain text reads the same in all of them."""
    return format_named(next(filter(None, map(_format_mark, messages)), otherwise))


def _format_mark(message: Message) -> str | None:
    if "info" in message and "parts" in message:
        return "opencode"
    if message.get("role") == "toolResult":
        return "pi"
    if message.get("role") == "tool" or not _CHAT_KEYS.isdisjoint(message):
        return "openai-chat"
    if "role" not in message:
        return "openai-responses"
    content = message.get("content")
    kinds = [str(block.get("type")) for block in content if isinstance(block, dict)] if type(content) is list else []
    return "pi" if "toolCall" in kinds else next(filter(None, map(_FORMAT_OF_BLOCK.get, kinds)), None)


def _key_in(document: Any) -> str | None:
    return next((key for key in _KEYS if _are_messages(document.get(key))), None) if type(document) is dict else None


def _are_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(each, dict) for each in value)
        and any("role" in each or "parts" in each or each.get("type") in _RESPONSES_ITEMS for each in value)
    )
