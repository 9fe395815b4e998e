"""Finds a format by its name, or tells which one a bare list of messages is in."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, cast

from better_compact.errors import InvalidInput
from better_compact.formats import Format, Message
from better_compact.formats.conversation import Conversation
from better_compact.registry import hosts_offering, part_of

WIRE_NAMES = ("openai-responses", "openai-chat", "anthropic")
_CHAT_KEYS = frozenset({"tool_calls", "tool_call_id", "function_call", "reasoning_content"})
_FORMAT_OF_BLOCK = {
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document"), "anthropic"),
    **dict.fromkeys(("input_text", "output_text", "input_image", "input_file"), "openai-responses"),
    "toolCall": "pi",
}


def format_named(name: str) -> Format:
    """A provider's format, or a host's own."""
    if name in WIRE_NAMES:
        format: Format = import_module(f"{__package__}.{name.replace('-', '_')}").FORMAT
    elif name in hosts_offering("FORMAT"):
        format = cast(Format, part_of(name, "FORMAT"))
    else:
        names = ", ".join([*sorted(WIRE_NAMES), *hosts_offering("FORMAT")])
        raise InvalidInput(f"Unknown format {name!r}. Use one of: {names}.")
    return format


def read_wire(
    messages: Sequence[Any], name: str | None = None, adapt: Callable[[Format], Format] = lambda format: format
) -> Conversation:
    """A caller's list, in one of the providers' formats."""
    if not isinstance(messages, list | tuple):
        raise InvalidInput(f"The history must be a list of messages or items, not {type(messages).__name__}.")
    # The official SDKs' objects may stand in for dictionaries.
    plain = (each.model_dump(exclude_unset=True) if hasattr(each, "model_dump") else each for each in messages)
    name = name or format_of((each for each in plain if isinstance(each, dict)), "openai-chat").name
    if name not in WIRE_NAMES:
        raise InvalidInput(f"{name!r} is not a provider's format. Use one of: {', '.join(WIRE_NAMES)}.")
    conversation = Conversation(adapt(format_named(name)))
    conversation.update(messages)
    return conversation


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
