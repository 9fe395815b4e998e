"""The lines that a shim and its child exchange. Either side may call the other."""

import itertools
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from queue import SimpleQueue
from typing import IO, Any, TypeVar

import msgspec

from better_compact.errors import BetterCompactError, Log, Warnings
from better_compact.summaries.exchange import Cancellation, Cancelled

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


# The child's end of the pipe. Each call runs on a thread of its own, so none waits for another.


Method = Callable[[Request], Any]
"""Returns what JSON can hold. The text of a BetterCompactError reaches the person."""


class Peer:
    def __init__(self, output: IO[bytes], log: Log | None = None) -> None:
        self._failures = Warnings(log)
        self._output = output
        self._writing = threading.Lock()
        self._ids = itertools.count(1)
        self._awaited: dict[int, SimpleQueue[dict[str, Any] | None]] = {}
        self._running: dict[int, tuple[threading.Thread, Cancellation]] = {}

    def call(self, method: str, params: Mapping[str, Any], cancellation: Cancellation) -> Any:
        """Run one of the shim's handlers and wait for it. Raises BridgeError, or Cancelled after aborting it."""
        id = next(self._ids)
        answers = self._awaited[id] = SimpleQueue()
        try:
            self._write(encode(id=id, method=method, params=params))
            with cancellation.calling(lambda: answers.put(None)):
                answer = answers.get()
        finally:
            del self._awaited[id]
        if answer is None:
            self._write(encode(id=id, cancel=True))
            raise Cancelled
        if error := answer.get("error"):
            raise BridgeError(str(error.get("message") if isinstance(error, dict) else error), Code.FAILED)
        return answer.get("result")

    def listen(self, input: IO[bytes], methods: Mapping[str, Method]) -> None:
        """Answer calls until the input ends."""
        for line in lines_in(input):
            try:
                self._take(decode(line), methods)
            except BridgeError as error:
                self._write(_refusal(error.id, error))
        for answers in list(self._awaited.values()):
            answers.put(None)
        for thread, cancellation in list(self._running.values()):
            cancellation.cancel()
            thread.join(1)

    def _take(self, fields: dict[str, Any], methods: Mapping[str, Method]) -> None:
        id, name, params = fields["id"], fields.get("method"), fields.get("params", {})
        if fields.get("cancel"):
            if running := self._running.get(id):
                running[1].cancel()
        elif name is None:
            if answers := self._awaited.get(id):
                answers.put(fields)
        elif not (isinstance(name, str) and name in methods and isinstance(params, dict)):
            raise BridgeError("The plugin made a call that this release does not know. Restart this program.", id=id)
        else:
            request = Request(params)
            thread = threading.Thread(target=self._answer, args=(id, methods[name], request), daemon=True)
            self._running[id] = thread, request.cancellation
            thread.start()

    def _answer(self, id: int, method: Method, request: Request) -> None:
        try:
            line = encode(id=id, result=method(request))
        except Cancelled:
            line = _refusal(id, BridgeError("Cancelled.", Code.FAILED))
        except Exception as error:
            line = _refusal(id, error, self._failures.explain(error))
        self._write(line)
        self._running.pop(id, None)

    def _write(self, line: bytes) -> None:
        # A host that has gone also closes the input, which ends the child.
        with self._writing, suppress(OSError):
            self._output.write(line)
            self._output.flush()


def _refusal(id: int | None, error: Exception, message: str = "") -> bytes:
    code = error.code if isinstance(error, BridgeError) else Code.FAILED
    return encode(id=id, error={"code": code, "message": message or str(error)})
