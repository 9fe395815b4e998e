"""What either version of OpenCode recorded of each request to the model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from better_compact.analysis.usage import count
from better_compact.formats import Message

_HOOK_SECONDS = 30
"""The shim gives up on a request well within this time."""


class Reply(NamedTuple):
    at: int
    """The index of its message."""
    model: str
    """provider/model"""
    started: float
    ended: float
    """Seconds. The end includes its tool calls, and is 0 while it runs."""
    input_tokens: int
    """Cached ones too."""
    cached_tokens: int
    output_tokens: int
    failed: bool
    is_dated_late: bool = False
    """Version 2 dates a reply after our hook has seen its request, and version 1 before."""


def replies_newest_first(messages: Sequence[Message]) -> Iterator[Reply]:
    """Not the native summary, whose request is of another kind, nor a command that the person ran."""
    for at in reversed(range(len(messages))):
        read = _reply_in_version_1 if "info" in messages[at] else _reply_in_version_2
        if reply := read(at, messages[at]):
            yield reply


def reply_to(prepared_at: float, newest_first: Sequence[Reply]) -> Reply | None:
    """The one to the request that we prepared at this time. A session can go on without us, or be wound back."""
    for reply in reversed(newest_first):
        slack = _HOOK_SECONDS if reply.is_dated_late else 0
        if reply.started - slack <= prepared_at <= reply.ended:
            return reply
    return None


def errors_of(messages: Sequence[Message], model: str) -> Iterator[str]:
    """What the provider said when it refused that model's requests."""
    for message in messages:
        if error := message.get("info", message).get("error"):
            said = _field(error, "data", "message") or _field(error, "message")
            if said and any(reply.model == model for reply in replies_newest_first([message])):
                yield str(said)


def _reply_in_version_1(at: int, message: Message) -> Reply | None:
    info, parts = message["info"], message.get("parts")
    error = _field(info, "error", "name")
    was_asked = error or (isinstance(parts, list) and any(_field(part, "type") == "step-start" for part in parts))
    if info["role"] != "assistant" or info.get("summary") or not was_asked:
        return None
    model = f"{info.get('providerID')}/{info.get('modelID')}"
    return _reply(at, info, model, failed=error not in (None, "MessageAbortedError"))


def _reply_in_version_2(at: int, message: Message) -> Reply | None:
    if message.get("type") != "assistant":
        return None
    model = f"{_field(message, 'model', 'providerID')}/{_field(message, 'model', 'id')}"
    failed = _field(message, "error", "type") not in (None, "aborted")
    return _reply(at, message, model, failed=failed)._replace(is_dated_late=True)


def _reply(at: int, info: Message, model: str, *, failed: bool) -> Reply:
    tokens = info.get("tokens")
    cached = count(tokens, "cache", "read") + count(tokens, "cache", "write")
    return Reply(
        at=at,
        model=model,
        started=count(info, "time", "created") / 1000,
        ended=count(info, "time", "completed") / 1000,
        input_tokens=count(tokens, "input") + cached,
        cached_tokens=cached,
        output_tokens=count(tokens, "output") + count(tokens, "reasoning"),
        failed=failed,
    )


def _field(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
