"""What a script can answer, in no protocol's terms."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .request import Request


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    input: Mapping[str, Any] | str
    """A string makes it a custom tool call on OpenAI Responses, and goes out as raw arguments on chat."""
    id: str = field(default_factory=lambda: new_id("call"))
    namespace: str | None = None
    """OpenAI Responses only."""

    @property
    def arguments(self) -> str:
        return self.input if isinstance(self.input, str) else json.dumps(self.input)


@dataclass(frozen=True, slots=True)
class Usage:
    input: int
    """The whole prompt, cached parts included."""
    output: int = 1
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str | None = None
    cut_off: bool = False
    """Stop as if the output limit had been reached."""
    usage: Usage | None = None
    """Reported in place of the true usage."""
    chunk_delay: float = 0
    """Seconds between streamed events, or before a reply that is not streamed."""


@dataclass(frozen=True, slots=True)
class Fault:
    status: int = 500
    headers: Mapping[str, str] = field(default_factory=dict)
    message: str = "Scripted fault"
    code: str | None = None


@dataclass(frozen=True, slots=True)
class Hang:
    """No answer, until the client hangs up or the server stops."""


Answer = Reply | Fault | Hang
Script = Callable[["Request"], Answer]


def pieces(text: str) -> list[str]:
    """Cut text into stream deltas: several even when it is short, and few when it is long."""
    size = max(8, len(text) // 20)
    return [text[start : start + size] for start in range(0, len(text), size)]
