"""The child's copy of each history, kept in step by deltas."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from better_compact.engine.live import LiveSession
from better_compact.errors import InvalidInput
from better_compact.formats.base import Format, Message, Patches
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import BridgeError, Code, Request
from better_compact.settings import Loaded
from better_compact.settings.side_model import summarizer_for
from better_compact.store import Store
from better_compact.summaries.cancellation import Cancelled
from better_compact.summaries.exchange import SummaryError, SummaryReply, SummaryRequest, reply_from

SESSIONS_HELD = 32
"""One that is dropped costs its next request a full history."""

Reception = Callable[["Session", Message], Message]
"""Gives a new or changed message as plans are to see it."""


class Session:
    def __init__(self, live: LiveSession, peer: Peer) -> None:
        self.live = live
        self.lock = threading.Lock()
        self.state: dict[str, Any] = {}
        """For the host's own use. A restart of the child empties it."""
        self._peer = peer
        self._revision: int | None = None
        self._sent: Patches = {}
        self._side_terms: object = None
        self._problems: list[str] = []
        self._told: set[str] = set()

    def catch_up(self, delta: Request, received: Reception | None = None) -> None:
        base, length, changed = delta.maybe("base", int), delta.need("length", int), delta.need("changed", dict)
        if base is not None and base != self._revision:
            raise BridgeError("The child does not hold this history.", Code.RESYNC)
        messages: list[Any] = [] if base is None else self.live.conversation.messages[: max(length, 0)]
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
        self.live.conversation.update(messages, owned=True)
        self._revision = delta.need("revision", int)

    def changes_to(self, patches: Patches) -> dict[int, list[Message | None] | None]:
        """How `patches` differ from those that the shim holds. Return it under the key "patches"."""
        sent, self._sent, messages = self._sent, patches, self.live.conversation.messages
        if patches is sent:
            return {}
        changes: dict[int, list[Message | None] | None] = dict.fromkeys(sent.keys() - patches.keys())
        for at, patch in patches.items():
            if patch != sent.get(at):
                changes[at] = [None if message is messages[at] else message for message in patch]
        return changes

    def use_settings(self, loaded: Loaded, *, model: str = "", window: int | None = None, lent: bool = True) -> None:
        """Choose the side model: the one in the settings, else, if `lent`, the shim's handler, which runs `model`."""
        if self._side_terms == (terms := (loaded, model, window, lent)):
            return
        self._side_terms = terms
        self._problems += loaded.problems
        try:
            summarizer = summarizer_for(loaded.settings, self._summarize if lent else None)
        except InvalidInput as error:
            summarizer = None
            self._problems.append(str(error))
        if summarizer and summarizer.transport == self._summarize:
            summarizer.window = window
        self.live.summarizer = summarizer

    def news(self, warnings: Iterable[str] = ()) -> list[str]:
        """Of these and the settings' problems, the ones that the person has not been told."""
        fresh = [text for text in dict.fromkeys([*self._problems, *warnings]) if text not in self._told]
        self._problems = []
        self._told.update(fresh)
        return fresh

    def _summarize(self, request: SummaryRequest) -> SummaryReply:
        try:
            answer = self._peer.call("summarize", {**request.as_dict(), "session": self.live.id}, request.cancellation)
        except BridgeError as error:
            raise SummaryError(str(error)) from error
        return reply_from(answer if isinstance(answer, dict) else {})


class Sessions:
    def __init__(self, store: Store, format: Format, peer: Peer) -> None:
        self.store = store
        self.peer = peer
        self._format = format
        self._held: dict[str, Session] = {}
        self._lock = threading.Lock()

    @contextmanager
    def synced(self, request: Request, received: Reception | None = None) -> Iterator[Session]:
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

    def close(self, id: str) -> None:
        with self._lock:
            session = self._held.pop(id, None)
        if session:
            session.live.cancel_summaries()

    def _session(self, request: Request) -> Session:
        id = request.need("session", str)
        project, source = request.maybe("project", str), request.maybe("source", str) or ""
        with self._lock:
            if id in self._held:
                session = self._held.pop(id)
            else:
                session = Session(LiveSession(self.store, id, self._format, project=project, source=source), self.peer)
            self._held[id] = session
            surplus = list(self._held)[:-SESSIONS_HELD]
        for oldest in surplus:
            self.close(oldest)
        return session
