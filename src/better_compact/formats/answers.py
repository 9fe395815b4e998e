"""A provider's answer, and what it says about the size of the request."""

import base64
import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from better_compact.formats.refusals import TooLong, refusal_in

_LONGEST_EVENT = 8_000_000
_BEDROCK_CHUNK = b'{"bytes":"'
_CACHED_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class EventReader(ABC):
    """Fed an answer as it passes, whole or as a stream of events. Holds one event at most."""

    def __init__(self, content_type: str) -> None:
        # ChatGPT's backend streams without saying so.
        self._is_stream = "json" not in content_type
        self._is_framed = "amazon.eventstream" in content_type
        """Bedrock wraps each event in base64, and that in a binary frame."""
        self._held = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"}" if self._is_framed else b"\n") if self._is_stream else [chunk]
        for end in ends:
            self._held += end
            self.finish()
        if len(self._held) <= _LONGEST_EVENT:
            self._held += rest

    def finish(self) -> None:
        event, self._held = self._held, bytearray()
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            if self._is_framed:
                event = bytearray(base64.b64decode(event.partition(_BEDROCK_CHUNK)[2].partition(b'"')[0]))
            if self._wants(event):
                self._read(json.loads(event.removeprefix(b"data:")))

    def _wants(self, event: bytearray) -> bool:
        return True

    @abstractmethod
    def _read(self, event: Any) -> None: ...


class UsageReader(EventReader):
    def __init__(self, content_type: str) -> None:
        super().__init__(content_type)
        self.input_tokens: int | None = None
        """The whole prompt, cached parts too."""
        self.too_long = False
        """OpenAI can refuse inside a stream that began well."""

    def _wants(self, event: bytearray) -> bool:
        return b'put_tokens"' in event or b'"prompt_tokens"' in event or b'"error"' in event

    def _read(self, event: Any) -> None:
        answer = event.get("response") or (event.get("message") if event.get("type") == "message_start" else event)
        if error := answer.get("error") or (answer.get("type") == "error" and answer):
            self.too_long |= isinstance(refusal_in(200, json.dumps(error).encode()), TooLong)
        usage = answer.get("usage") or {}
        # The totals add up all rounds, as when an advisor was consulted. The first round held just the request.
        usage = next((each for each in usage.get("iterations") or () if each.get("type") == "message"), usage)
        # Tools that run on the server add each of their rounds to the count. Anthropic's first figure is before them.
        ran_tools = any((usage.get("server_tool_use") or {}).values())
        if ran_tools or (self.input_tokens and event.get("type") == "message_delta"):
            return
        count = usage.get("prompt_tokens") or sum(usage.get(key) or 0 for key in ("input_tokens", *_CACHED_COUNTS))
        if isinstance(count, int) and 0 < count < 10**9:
            self.input_tokens = count
