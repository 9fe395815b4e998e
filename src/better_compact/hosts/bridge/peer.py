"""The child's end of the pipe. Each call runs on a thread of its own, so none waits for another."""

import itertools
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from better_compact.errors import Log, Warnings
from better_compact.hosts.bridge.protocol import BridgeError, Code, Method, Request, decode, encode, lines_in
from better_compact.summaries.exchange import Cancellation, Cancelled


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
