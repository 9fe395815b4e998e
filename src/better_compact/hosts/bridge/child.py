"""The process that a shim starts."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import better_compact
from better_compact.core.history import Kind
from better_compact.engine.recall import run_tool_call
from better_compact.engine.session import Session, SessionCache
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.formats import Format, Message, Patches
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.bridge.protocol import VERSION, BridgeError, Code, Method, Peer, Request
from better_compact.store import Store
from better_compact.store.folder import FolderStore
from better_compact.summaries.exchange import Cancelled, SummaryError, SummaryReply, SummaryRequest, reply_from

SESSIONS_HELD = 32
"""One that is dropped costs its next request a full history."""

Reception = Callable[["Mirror", Message], Message]
"""Gives a new or changed message as plans are to see it."""


# The child's copy of each history, kept in step by deltas.


class Mirror(Session):
    """A session whose history is a copy of the host's."""

    def __init__(self, store: Store, id: str, format: Format, peer: Peer, *, project: str | None, source: str) -> None:
        super().__init__(store, id, format, project=project, source=source)
        self.state: dict[str, Any] = {}
        """For the host's own use. A restart of the child empties it."""
        self.source = source
        self._peer = peer
        self._revision: int | None = None
        self._sent: Patches = {}

    def catch_up(self, delta: Request, received: Reception | None = None) -> None:
        base, length, changed = delta.maybe("base", int), delta.need("length", int), delta.need("changed", dict)
        if base is not None and base != self._revision:
            raise BridgeError("The child does not hold this history.", Code.RESYNC)
        messages: list[Any] = [] if base is None else self.conversation.messages[: max(length, 0)]
        for key, message in changed.items():
            at = int(key) if key.isdecimal() and len(key) < 10 else -1
            if not 0 <= at <= len(messages):
                raise BridgeError("A delta's messages are out of order.")
            if not isinstance(message, dict):
                raise BridgeError("A delta holds something that is not a message.")
            messages[at : at + 1] = [received(self, message) if received else message]
        if len(messages) != length:
            raise BridgeError("A delta's messages do not add up to its length.")
        self._revision = None
        if base is None:
            self._sent = {}
        self.update(messages, owned=True)
        self._revision = delta.need("revision", int)

    def changes_to(self, patches: Patches) -> dict[int, list[Message | None] | None]:
        """How `patches` differ from those that the shim holds. Return it under the key "patches"."""
        sent, self._sent, messages = self._sent, patches, self.conversation.messages
        if patches is sent:
            return {}
        changes: dict[int, list[Message | None] | None] = dict.fromkeys(sent.keys() - patches.keys())
        for at, patch in patches.items():
            if patch != sent.get(at):
                changes[at] = [None if message is messages[at] else message for message in patch]
        return changes

    def hosts_model(self, request: SummaryRequest) -> SummaryReply:
        """The side model that the shim lends."""
        try:
            answer = self._peer.call("summarize", {**request.as_dict(), "session": self.id}, request.cancellation)
        except BridgeError as error:
            raise SummaryError(str(error)) from error
        return reply_from(answer if isinstance(answer, dict) else {})


class Mirrors:
    def __init__(self, store: Store, format: Format, peer: Peer) -> None:
        self.store = store
        self.peer = peer
        self._format = format
        self._held = SessionCache[Mirror](SESSIONS_HELD)

    @contextmanager
    def synced(self, request: Request, received: Reception | None = None) -> Iterator[Mirror]:
        """The session that `session` names, locked, with the call's `delta` applied if it has one.

        The first call for a session may give its `project` folder and its `source` file.
        """
        session = self._session(request)
        with session.lock:
            if request.cancellation.cancelled:
                raise Cancelled
            if (delta := request.maybe("delta", dict)) is not None:
                session.catch_up(Request(delta), received)
            yield session

    def held(self, id: str) -> Mirror | None:
        return next((session for session in self._held if session.id == id), None)

    def close(self, id: str) -> None:
        self._held.close(id)

    def _session(self, request: Request) -> Mirror:
        id = request.need("session", str)
        project, source = request.maybe("project", str), request.maybe("source", str) or ""
        return self._held.get(
            id, lambda: Mirror(self.store, id, self._format, self.peer, project=project, source=source)
        )


def serve(
    shim: Shim,
    format: Format,
    methods: Callable[[Mirrors], Mapping[str, Method]],
    file_of: Callable[[Mirror], str | Path] = lambda session: session.source,
) -> None:
    """Answer the shim until it closes the pipe or dies. `file_of` says where a session's whole record can be read."""
    # Ctrl-C in the host's terminal reaches this process too, and is meant for the host.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    store = FolderStore()
    peer = Peer(sys.stdout.buffer, store.log)
    sys.stdout = sys.stderr
    release = _release()
    for folder in sys.argv[1:]:
        with suppress(BetterCompactError):
            shim.refresh(Path(folder))
    sessions = Mirrors(store, format, peer)
    offered = {**common_methods(sessions), **methods(sessions)}
    offered["recall"] = _adopting(offered["recall"], sessions, file_of)
    peer.listen(sys.stdin.buffer, {name: _unless_replaced(method, release) for name, method in offered.items()})
    # Threads that still wait for a side model have nobody left to answer them.
    os._exit(0)


def common_methods(sessions: Mirrors) -> dict[str, Method]:
    def recall(request: Request) -> dict[str, Any]:
        scope = sessions.store.scope(request.need("session", str))
        arguments = request.maybe("arguments", dict) or {}
        text, pictures = run_tool_call(sessions.store, arguments, scope)
        return {"text": text, "images": [{"mimeType": each.media_type, "data": each.data} for each in pictures]}

    return {
        "hello": lambda request: {"protocol": VERSION, "pid": os.getpid()},
        "recall": recall,
        "close": lambda request: sessions.close(request.need("session", str)),
    }


def _adopting(recall: Method, sessions: Mirrors, file_of: Callable[[Mirror], str | Path]) -> Method:
    """A fork that was made after the host's own summary has what came before only in its file."""

    def adopted(request: Request) -> Any:
        from better_compact.files.holdings import adopt_file

        if session := sessions.held(request.need("session", str)):
            with session.lock:
                records = (item for item in session.conversation.history.items if item.kind is Kind.RECORD)
                if not session.state.get("adopted") and any(records) and (path := file_of(session)):
                    session.state["adopted"] = True
                    with suppress(InvalidInput):
                        adopt_file(sessions.store, Path(path), session.id)
        return recall(request)

    return adopted


def _unless_replaced(method: Method, release: object) -> Method:
    """Modules are imported on use, so after an upgrade this process would run a mixture of two releases."""

    def guarded(request: Request) -> Any:
        if _release() != release:
            raise BridgeError("Better Compact was upgraded or removed.", Code.RESTART)
        return method(request)

    return guarded


def _release() -> object:
    try:
        status = Path(better_compact.__file__).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
