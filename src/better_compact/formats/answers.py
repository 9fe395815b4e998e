"""A provider's answer, and what it says about the size of the request."""

import base64
import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from better_compact.formats.caching import Counted
from better_compact.formats.refusals import TooLong, refusal_in

_LONGEST_EVENT = 8_000_000
_BEDROCK_CHUNK = b'{"bytes":"'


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
        self.counted: Counted | None = None
        self.too_long = False
        """OpenAI can refuse inside a stream that began well."""

    def _wants(self, event: bytearray) -> bool:
        return b'put_tokens"' in event or b'"prompt_tokens"' in event or b'"error"' in event

    def _read(self, event: Any) -> None:
        answer = event.get("response") or (event.get("message") if event.get("type") == "message_start" else event)
        if error := answer.get("error") or (answer.get("type") == "error" and answer):
            self.too_long |= isinstance(refusal_in(200, json.dumps(error).encode()), TooLong)
        # Anthropic's first figure is from before any tools that run on the server.
        if not (self.counted and event.get("type") == "message_delta"):
            self.counted = Counted.of(answer.get("usage") or {}) or self.counted
