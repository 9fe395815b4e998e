"""One module for each native shape of messages. Only these know a wire or file layout."""

from importlib import import_module
from typing import TYPE_CHECKING

from better_compact.errors import InvalidInput

if TYPE_CHECKING:
    from better_compact.formats.base import Format

NAMES = ("anthropic", "openai-chat", "openai-responses", "claude-code", "pi", "opencode", "codex")


def format_named(name: str) -> "Format":
    if name not in NAMES:
        raise InvalidInput(f"Unknown format {name!r}. Use one of: {', '.join(NAMES)}.")
    format: Format = import_module(f"{__name__}.{name.replace('-', '_')}").FORMAT
    return format
