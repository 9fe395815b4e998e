"""Finds out what kind of session a file holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from better_compact.core.tokens import overhead_tokens
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.files.base import DocumentFile, LinesFile, SessionFile
from better_compact.files.source import MAX_NESTING, Source, encode
from better_compact.formats import format_of
from better_compact.formats.base import Format
from better_compact.registry import hosts_offering, part_of

_KEYS = ("messages", "input", "history")
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


def read_session(path: Path) -> SessionFile:
    """Raises InvalidInput, with the cause, for a file that holds no session."""
    if path.parent.is_file():
        with reading_errors(path):
            if stored := next(filter(None, (file_type.read_stored(path) for file_type in _types())), None):
                return stored
    source = Source.read(path)
    with reading_errors(path):
        for file_type in _types():
            if file_type.recognises(source):
                file = file_type(source)
                file.messages  # noqa: B018
                return file
    cause = "is not a session file" if any(map(bytes.strip, source.lines)) else "is empty"
    if source.document is None and source.unreadable:
        cause += f" (line {source.unreadable[0]} is not a JSON object)"
    raise InvalidInput(
        f"{path} {cause}. Give a Claude Code, Codex or pi session, an OpenCode export, "
        "or Anthropic or OpenAI messages as a JSON list, a request body or JSON Lines."
    )


@contextmanager
def reading_errors(path: Path) -> Iterator[None]:
    """Only around code that looks into a file's entries, where any field can be missing or of any type.

    Once a history has been read from them, a crash is our own fault, and must not be blamed on the file.
    """
    try:
        with nesting_errors(path):
            yield
    except BetterCompactError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(f"{path} is not laid out as expected ({cause}). Nothing was changed.") from error


@contextmanager
def nesting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidInput(f"{path} nests too deeply; {MAX_NESTING} levels are safe. Nothing was changed.") from None


def _types() -> Iterator[type[SessionFile]]:
    yield from (part_of(host, "FILE_TYPE") for host in hosts_offering("FILE_TYPE"))
    yield from (MessageDocument, MessageLines)


# Messages as a provider's API takes them: a JSON list, a request body, or one message on each line.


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
