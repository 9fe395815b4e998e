"""The lines that a shim and its child exchange. Either side may call the other."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import IO, Any, TypeVar

import msgspec

from better_compact.errors import BetterCompactError
from better_compact.summaries.exchange import Cancellation

VERSION = 1
LONGEST_LINE = 256 * 2**20

E = TypeVar("E", bound="Event")
PatchChanges = dict[int, list[dict[str, Any] | None] | None]
"""How a request's patches differ from those that the shim holds."""
_OPENING = re.compile(rb'\{"v":\d{1,9},"id":(\d{1,15}),"method"')


class Code(StrEnum):
    FAILED = "failed"
    """The message tells the person what to do."""
    PROTOCOL = "protocol"
    RESYNC = "resync"
    """The child lacks the history that the delta builds on. The shim sends all of it."""
    RESTART = "restart"
    """The package was replaced on disk. The shim starts a new child and asks again."""


class BridgeError(BetterCompactError):
    def __init__(self, message: str, code: Code = Code.PROTOCOL, id: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.id = id


class Event(msgspec.Struct, rename="camel"):
    """The parameters of a call, or the part of them that one reader needs."""


@dataclass(frozen=True)
class Request:
    params: Mapping[str, Any]
    cancellation: Cancellation = field(default_factory=Cancellation)
    """Cancelled when the shim has stopped waiting."""

    def read(self, event: type[E]) -> E:
        try:
            return msgspec.convert(self.params, event)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise BridgeError(f"The plugin's call is malformed: {error}.") from None


def encode(**fields: Any) -> bytes:
    return json.dumps({"v": VERSION, **fields}, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any]:
    """Raises BridgeError, with the id of the call where it can be told, so that the caller need not wait."""
    opening = _OPENING.match(line)
    id = int(opening[1]) if opening else None
    if len(line) > LONGEST_LINE:
        raise BridgeError(f"The history is over {LONGEST_LINE // 2**20} MB. Start a new session.", id=id)
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        raise BridgeError("A line is not JSON, or nests too deeply.", id=id) from None
    if not isinstance(fields, dict):
        raise BridgeError("A line is not a JSON object.")
    if type(fields.get("id")) is not int:
        raise BridgeError("A line has no whole number as its id.")
    if fields.get("v") != VERSION:
        raise BridgeError(
            "The plugin and the Python package are of different releases. Restart this program.", id=fields["id"]
        )
    return fields


def lines_in(stream: IO[bytes]) -> Iterator[bytes]:
    """Of a line that is too long, only the start is held."""
    while line := stream.readline(LONGEST_LINE + 1):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = stream.readline(2**20)
        if not line.isspace():
            yield line


Method = Callable[[Request], Any]
"""Returns what JSON can hold. The text of a BetterCompactError reaches the person."""
