"""What a provider's answer says about the size of the request."""

import json
import re
from typing import Any, NamedTuple

_LONGEST_EVENT = 8_000_000
_TOO_LONG = re.compile(
    r"(?:prompt|input) is too long|maximum (?:number of tokens|prompt length)"
    r"|context (?:length|window|limit|size)|context_(?:length|window)_exceeded",
    re.IGNORECASE,
)
_STATED_WINDOW = re.compile(
    r"tokens > (\d{4,9}) maximum|maximum (?:context|prompt) length is (\d{4,9})|context limit: \d+ \+ \d+ > (\d{4,9})"
)
_STALE_THINKING = re.compile(r"signature.{0,20}thinking|thinking.{0,80}prefix", re.IGNORECASE)
_CACHED_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class Refusal(NamedTuple):
    """One that a new plan can answer."""

    too_long: bool
    """Otherwise the model refused thinking that is bound to another prefix."""
    window: int | None = None
    """The model's window, where the provider named it."""
    in_bytes: bool = False
    """The body was too large, which says nothing about the window."""


def refusal_in(status: int, body: bytes) -> Refusal | None:
    text = body.decode(errors="replace").replace("\\u003e", ">")
    if _TOO_LONG.search(text):
        stated = _STATED_WINDOW.search(text)
        return Refusal(too_long=True, window=int("".join(stated.groups(""))) if stated else None)
    if status == 413:
        return Refusal(too_long=True, in_bytes=True)
    return Refusal(too_long=False) if _STALE_THINKING.search(text) else None


class UsageReader:
    """Fed an answer as it passes, whole or as a stream of events. Holds one event at most."""

    def __init__(self, *, is_stream: bool) -> None:
        self.input_tokens: int | None = None
        """The whole prompt, cached parts too."""
        self.too_long = False
        """OpenAI can refuse inside a stream that began well."""
        self._is_stream = is_stream
        self._held = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n") if self._is_stream else [chunk]
        for end in ends:
            self._held += end
            self.finish()
        if len(self._held) <= _LONGEST_EVENT:
            self._held += rest

    def finish(self) -> None:
        event, self._held = self._held, bytearray()
        if b'put_tokens"' in event or b'"prompt_tokens"' in event or b"context_length_exceeded" in event:
            try:
                self._read(json.loads(event.removeprefix(b"data:")))
            except (ValueError, TypeError, AttributeError, RecursionError):
                return

    def _read(self, event: Any) -> None:
        answer = event.get("response") or (event.get("message") if event.get("type") == "message_start" else event)
        self.too_long |= (answer.get("error") or answer).get("code") == "context_length_exceeded"
        usage = answer.get("usage") or {}
        # Tools that run on the server add each of their rounds to the count. Anthropic's first figure is before them.
        ran_tools = any((usage.get("server_tool_use") or {}).values())
        if ran_tools or (self.input_tokens and event.get("type") == "message_delta"):
            return
        count = usage.get("prompt_tokens") or sum(usage.get(key) or 0 for key in ("input_tokens", *_CACHED_COUNTS))
        if isinstance(count, int) and 0 < count < 10**9:
            self.input_tokens = count
