"""A request's body, cut into pieces that stay JSON text. What is not rewritten is neither parsed nor spelled anew."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Raw

from better_compact.errors import InvalidInput
from better_compact.formats.base import Message, Patches

MAX_VALUES = 5_000_000
MAX_MESSAGES = 100_000

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ELEMENTS = msgspec.json.Decoder(list[Raw])
_SERVER_STATE = ("previous_response_id", "conversation")
_OVERHEAD = ("system", "instructions", "tools", "functions")
_STATED_LIFETIME = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_MARKED_MESSAGES = 4


class Api(NamedTuple):
    format: str
    history_key: str


_APIS = {
    "/v1/messages": Api("anthropic", "messages"),
    "/chat/completions": Api("openai-chat", "messages"),
    "/responses": Api("openai-responses", "input"),
}


def api_at(path: str) -> Api | None:
    """The API that a POST to this path asks for a reply from."""
    path = "/v1/messages" if path == "/messages" else path.rstrip("/")
    return next((api for ending, api in _APIS.items() if path.endswith(ending)), None)


@dataclass(frozen=True)
class RequestBody:
    api: Api
    fields: dict[str, Raw]
    history: Sequence[Raw]

    @classmethod
    def split(cls, api: Api, data: bytes) -> Self | None:
        """None for a request that does not carry its whole history. Raises InvalidInput for one that is unreadable."""
        if len(data) > MAX_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
            raise InvalidInput(f"A request holds more than {MAX_VALUES:,} commas and brackets.")
        try:
            try:
                fields = _FIELDS.decode(data)
                history = _ELEMENTS.decode(fields[api.history_key]) if _is_list(fields.get(api.history_key)) else []
            except msgspec.DecodeError:
                fields, history = _split_slowly(data, api.history_key)
            body = cls(api, fields, history)
            relies_on_server = any(map(body.field, _SERVER_STATE))
        except RecursionError:
            raise InvalidInput("A request nests too deeply to be read.") from None
        except ValueError:
            raise InvalidInput("A request's body is not a JSON object.") from None
        if len(history) > MAX_MESSAGES:
            raise InvalidInput(f"A request holds more than {MAX_MESSAGES:,} messages.")
        return body if history and not relies_on_server else None

    def field(self, name: str) -> Any:
        return parse(self.fields[name]) if name in self.fields else None

    @property
    def model(self) -> str | None:
        model = self.field("model")
        return model[:200] if isinstance(model, str) else None

    @property
    def overhead(self) -> list[Raw]:
        """The system prompt and the tool definitions."""
        return [self.fields[name] for name in _OVERHEAD if name in self.fields]

    @property
    def cache_lifetime(self) -> float | None:
        """Seconds for which the provider keeps this prompt, where the request says."""
        marked = [self.fields[key] for key in ("system", "cache_control", "prompt_cache_options") if key in self.fields]
        stated = [
            int(number) * (3_600 if unit == b"h" else 60)
            for piece in (*marked, *self.history[-_MARKED_MESSAGES:])
            for number, unit in _STATED_LIFETIME.findall(piece)
        ]
        # A tool's argument can look like a marker. Too long a lifetime costs little, and too short a one the cache.
        return max([*stated, 300]) if self.api.format == "anthropic" else max(stated, default=None)


class Splicer:
    """Puts patches into the bodies of one conversation. While they are the same object, they are spelled once."""

    def __init__(self) -> None:
        self._patches: Patches = {}
        self._opening: list[Raw | int] = []
        """What stands for the messages up to the last that is patched: new text, or the index of a piece."""
        self._stop = 0

    def splice(self, body: RequestBody, messages: Sequence[Message], patches: Patches) -> bytes | None:
        """`messages` are the body's, parsed. None where there is nothing to change."""
        if not patches:
            return None
        if patches is not self._patches:
            stop = max(patches) + 1
            outgoing = ((at, new) for at in range(stop) for new in patches.get(at, [messages[at]]))
            self._opening = [at if new is messages[at] else spell(new) for at, new in outgoing]
            self._patches, self._stop = patches, stop
        history = [body.history[each] if isinstance(each, int) else each for each in self._opening]
        return msgspec.json.encode({**body.fields, body.api.history_key: [*history, *body.history[self._stop :]]})


def parse(piece: Raw) -> Any:
    return json.loads(bytes(piece))


def spell(value: Any) -> Raw:
    # JavaScript hosts can cut an emoji in half; keep that half as an escape.
    return Raw(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "backslashreplace"))


def _is_list(piece: Raw | None) -> bool:
    return piece is not None and bytes(memoryview(piece)[:1]) == b"["


def _split_slowly(data: bytes, history_key: str) -> tuple[dict[str, Raw], list[Raw]]:
    """Only the standard library reads half of an emoji."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("not an object")
    history = fields.get(history_key)
    pieces = {key: spell(None if key == history_key else value) for key, value in fields.items()}
    return pieces, list(map(spell, history)) if isinstance(history, list) else []
