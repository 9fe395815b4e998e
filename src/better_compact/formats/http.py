"""A request's body, cut into pieces that stay JSON text. What is not replaced goes out as it came."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Raw

from better_compact.core.patterns import regex
from better_compact.core.prices import SHORT_TTL
from better_compact.errors import InvalidInput
from better_compact.formats import Message, Patches
from better_compact.formats.models import family_of, usual_cache_ttl
from better_compact.formats.refusals import MAX_MESSAGES, MAX_VALUES

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ELEMENTS = msgspec.json.Decoder(list[Raw])
_SERVER_STATE = ("previous_response_id", "conversation")
_OVERHEAD = ("system", "instructions", "tools", "functions")
_STATED_LIFETIME = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_MARKER = re.compile(rb'"cache_control"\s*:\s*\{')
_MARKED_MESSAGES = 4


class Api(NamedTuple):
    format: str
    history_key: str
    model: str | None = None
    """Where the path names it, and the body does not."""


_APIS = {
    "/v1/messages": Api("anthropic", "messages"),
    "/chat/completions": Api("openai-chat", "messages"),
    "/responses": Api("openai-responses", "input"),
}
_BEDROCK = regex(r"/model/(.{1,300})/invoke(?:-with-response-stream)?$")
_VERTEX = regex(r"/publishers/(anthropic|mistralai)/models/(?!count-tokens)([^/:]{1,200}):(?:r|streamR)awPredict$")


def api_at(path: str) -> Api | None:
    """The API that a POST to this path asks for a reply from."""
    if found := _VERTEX.search(path):
        return Api("anthropic" if found[1] == "anthropic" else "openai-chat", "messages", found[2])
    if found := _BEDROCK.search(path):
        # Each maker's models have a body of their own. A profile's ARN names no maker.
        is_claude = family_of(found[1]) == "claude" or "application-inference-profile" in found[1]
        return Api("anthropic", "messages", found[1]) if is_claude else None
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
            relies_on_server = any(map(body.field, _SERVER_STATE)) or _continues_a_thread(body.field("thread"))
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
        return model[:200] if isinstance(model, str) else self.api.model

    @property
    def reply_tokens(self) -> int:
        """The room that it asks for the reply, or 0."""
        asked = map(self.field, ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        return next((tokens for tokens in asked if type(tokens) is int and tokens > 0), 0)

    @property
    def speed(self) -> str:
        """Anthropic's fast mode, or OpenAI's service tier."""
        asked = map(self.field, ("speed", "service_tier"))
        return next((speed[:20] for speed in asked if isinstance(speed, str)), "")

    @property
    def overhead(self) -> list[Raw]:
        """The system prompt and the tool definitions."""
        return [self.fields[name] for name in _OVERHEAD if name in self.fields]

    @property
    def marks_its_history(self) -> bool:
        """Whether a cache marker covers most of the messages."""
        later = self.history[len(self.history) // 2 :]
        return bool(self.field("cache_control")) or any(map(_MARKER.search, reversed(later)))

    @property
    def cache_lifetime(self) -> float | None:
        """Seconds for which the provider keeps this prompt. Makers that imitate a dialect ignore its markers."""
        family = family_of(self.model)
        if family not in ("", "claude", "gpt"):
            return usual_cache_ttl(self.model)
        marked = [self.fields[key] for key in ("system", "cache_control", "prompt_cache_options") if key in self.fields]
        stated = [
            int(number) * (3_600 if unit == b"h" else 60)
            for piece in (*marked, *self.history[-_MARKED_MESSAGES:])
            for number, unit in _STATED_LIFETIME.findall(piece)
        ]
        # A tool's argument can look like a marker. Too long a lifetime costs little, and too short a one the cache.
        if self.api.format == "anthropic":
            return max([*stated, SHORT_TTL]) if family != "gpt" else usual_cache_ttl(self.model)
        return max(stated, default=usual_cache_ttl(self.model))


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


def _continues_a_thread(thread: object) -> bool:
    """Only the request that creates a thread holds all of its messages."""
    return bool(thread) and not (isinstance(thread, dict) and thread.get("type") == "create")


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
