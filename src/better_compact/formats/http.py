"""What surrounds a history on the wire: the request's body, the provider's usage, and its refusals."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Raw

from better_compact.core.history import Payload, Rule
from better_compact.core.ledger import SHORT_TTL
from better_compact.errors import InvalidInput
from better_compact.formats import Message, Patches
from better_compact.formats.models import family_of, usual_cache_ttl

# What a provider's refusal asks for, in any of the wordings that are in use.

_NUMBER = r"(\d{1,3}(?:,\d{3}){1,3}|\d{1,10})"
_LEAST_WINDOW = 1_000
_FEW_PICTURES = 20
"""Above this many, Anthropic accepts only small ones."""


def _any_of(*wordings: str) -> re.Pattern[str]:
    """`#` stands for the number that is wanted."""
    return re.compile("|".join(wordings).replace("#", _NUMBER), re.IGNORECASE)


_TOO_LONG = _any_of(
    r"(?:prompt|input|conversation|messages?)(?: is| are)? too long",
    r"context (?:length|window|limit|size)|context_?(?:length|window)_?exceeded|exceed_context_size",
    r"maximum (?:number of tokens|(?:allowed )?(?:prompt|input) (?:length|tokens))",
    r"(?:prompt|input) exceeds max",
    r"(?:prompt|input) (?:token count|tokens|length)\b.{0,60}(?:exceed|longer than|should be|must be)",
    r"exceed(?:s|ed)\b.{0,30}token limit|token limit (?:exceeded|reached)|too many (?:input |prompt )?tokens",
    r"reduce the length of the (?:messages|prompt|input)",
    r"max_prompt_tokens_exceeded|maximum model length|`inputs` tokens \+",
    r"request too large for .{0,200}tokens per minute",
)
_NOT_ITS_SIZE = _any_of(r"rate.?limit (?:reached|exceeded)|throttl|too many requests|please wait")
_STATED_WINDOW = _any_of(
    r"tokens > # maximum",
    r"context limit: \d+ \+ \d+ > #",
    r"with # maximum context",
    r"should be \[\d+, ?#\]",
    r"must be (?:<=|less than) #",
    # MiniMax's "limit (2013)" is an error code.
    r"(?:(?:context|input|prompt|model) (?:length|size|window|tokens)|tokens allowed|limit(?! \())"
    r"(?: is| of|:)? (?:only )?\(?#"
    r"(?![\d,]*\)?(?: tokens\)?)? (?:exceeds|is longer))",
    r"\bn_ctx\W{1,3}#",
)
_COUNTS_THE_REPLY = _any_of(r"max_(?:new_|completion_)?tokens|in the (?:completion|output)|for the completion|\d \+ \d")

_MANY_PICTURES = _any_of(
    r"too (?:many|much) (?:images|media)|number of images|image count|images? (?:limit|per (?:request|prompt))",
    r"(?:at most|up to|maximum of|more than) \d+ image",
)
_MOST = _any_of(r"> #", r"(?:maximum|max|limit|at most|up to|more than)\D{0,40}#")
_MANY_PAGES = _any_of(r"maximum of # PDF pages")
_LARGE_PICTURE = _any_of(
    r"image (?:exceeds|dimensions? exceeds?|(?:file )?size exceeds|is too (?:large|big)|too large)"
)
_MANY_BYTES = _any_of(
    r"request_too_large|(?:entity|payload|body|request)(?: is)? too (?:large|big)",
    r"(?:body|payload|request)(?: size)? (?:exceeds|exceeded|is larger)|total image size",
)
_BYTES = re.compile(rf"{_NUMBER}(?:\.\d+)? ?(bytes|Ki?B|Mi?B)", re.IGNORECASE)
_STALE_THINKING = _any_of(r"signature.{0,20}thinking|thinking.{0,80}prefix")
_BROKEN_RULES = {
    Rule.ROLES_ALTERNATE: _any_of(r"unexpected role .{1,3}user.{1,3} after role .{1,3}tool|roles must alternate"),
    Rule.REASONING_STAYS_WITH_REPLY: _any_of(
        r"(?:reasoning_content|thinking).{0,60}must be passed back|missing .?reasoning_content"
    ),
}


class TooLong(NamedTuple):
    window: int | None = None
    """The limit in tokens, where the provider named it."""
    counts_reply: bool = False
    """Whether the room that the request asked for its reply comes out of that limit."""


class TooManyBytes(NamedTuple):
    limit: int | None = None


class StaleThinking(NamedTuple):
    """It is bound to another prefix."""


Refusal = TooLong | TooManyBytes | Payload | StaleThinking | Rule
"""One that another request can answer."""


def refusal_in(status: int, body: bytes) -> Refusal | None:
    text = body.decode(errors="replace").replace("\\u003e", ">").replace("\\u003c", "<")
    if payload := _payload_in(text):
        return payload
    if _TOO_LONG.search(text) and not _NOT_ITS_SIZE.search(text):
        stated = (number for found in _STATED_WINDOW.finditer(text) if (number := _number(found)) >= _LEAST_WINDOW)
        return TooLong(next(stated, None), bool(_COUNTS_THE_REPLY.search(text)))
    if status == 413 or _MANY_BYTES.search(text):
        return TooManyBytes(_least_bytes(text))
    if _STALE_THINKING.search(text):
        return StaleThinking()
    return next((rule for rule, wording in _BROKEN_RULES.items() if wording.search(text)), None)


def _payload_in(text: str) -> Payload | None:
    if found := _MANY_PAGES.search(text):
        return Payload("application/pdf", most=_number(found))
    if "many-image" in text:
        return Payload("image/", most=_FEW_PICTURES)
    if found := _MANY_PICTURES.search(text):
        stated = _MOST.search(text, max(found.start() - 30, 0))
        # With no number, any that is too high: fewer than are in view are kept.
        return Payload("" if "document" in text else "image/", most=_number(stated) if stated else 10**9)
    if _LARGE_PICTURE.search(text):
        # Pixels are not known here, so a limit on them takes every picture.
        return Payload("image/", largest=_least_bytes(text) or 0)
    return None


def _number(found: re.Match[str]) -> int:
    return int("".join(found.groups("")).replace(",", ""))


def _least_bytes(text: str) -> int | None:
    """Of the sizes that a refusal names, the least is the limit."""
    units = {"b": 1, "k": 1_000, "m": 1_000_000}
    sizes = (int(number.replace(",", "")) * units[unit[0].lower()] for number, unit in _BYTES.findall(text))
    return min(filter(None, sizes), default=None)


MAX_VALUES = 5_000_000
MAX_MESSAGES = 100_000

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ELEMENTS = msgspec.json.Decoder(list[Raw])
_SERVER_STATE = ("previous_response_id", "conversation")
_OVERHEAD = ("system", "instructions", "tools", "functions")
_STATED_LIFETIME = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_MARKED_MESSAGES = 4

_LONGEST_EVENT = 8_000_000
_BEDROCK_CHUNK = b'{"bytes":"'
_CACHED_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


# A request's body, cut into pieces that stay JSON text. What is not rewritten is neither parsed nor spelled anew.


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
_BEDROCK = re.compile(r"/model/(.{1,300})/invoke(?:-with-response-stream)?$")
_VERTEX = re.compile(r"/publishers/(anthropic|mistralai)/models/(?!count-tokens)([^/:]{1,200}):(?:r|streamR)awPredict$")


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
        return model[:200] if isinstance(model, str) else self.api.model

    @property
    def reply_tokens(self) -> int:
        """The room that it asks for the reply, or 0."""
        asked = map(self.field, ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        return next((tokens for tokens in asked if type(tokens) is int and tokens > 0), 0)

    @property
    def overhead(self) -> list[Raw]:
        """The system prompt and the tool definitions."""
        return [self.fields[name] for name in _OVERHEAD if name in self.fields]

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


# What a provider's answer says about the size of the request.


class UsageReader:
    """Fed an answer as it passes, whole or as a stream of events. Holds one event at most."""

    def __init__(self, content_type: str) -> None:
        self.input_tokens: int | None = None
        """The whole prompt, cached parts too."""
        self.too_long = False
        """OpenAI can refuse inside a stream that began well."""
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
            if b'put_tokens"' in event or b'"prompt_tokens"' in event or b'"error"' in event:
                self._read(json.loads(event.removeprefix(b"data:")))

    def _read(self, event: Any) -> None:
        answer = event.get("response") or (event.get("message") if event.get("type") == "message_start" else event)
        if error := answer.get("error") or (answer.get("type") == "error" and answer):
            self.too_long |= isinstance(refusal_in(200, json.dumps(error).encode()), TooLong)
        usage = answer.get("usage") or {}
        # Tools that run on the server add each of their rounds to the count. Anthropic's first figure is before them.
        ran_tools = any((usage.get("server_tool_use") or {}).values())
        if ran_tools or (self.input_tokens and event.get("type") == "message_delta"):
            return
        count = usage.get("prompt_tokens") or sum(usage.get(key) or 0 for key in ("input_tokens", *_CACHED_COUNTS))
        if isinstance(count, int) and 0 < count < 10**9:
            self.input_tokens = count
