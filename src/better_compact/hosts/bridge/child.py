"""The process that a shim starts."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import better_compact
from better_compact.core.history import Kind
from better_compact.engine import handover
from better_compact.engine.recall import run_tool_call
from better_compact.engine.session import Session
from better_compact.engine.session_cache import SessionCache
from better_compact.errors import BetterCompactError, InvalidInput, StoreError
from better_compact.formats import Format, Message, Patches
from better_compact.hosts.bridge.installation import Shim
from better_compact.hosts.bridge.peer import Peer
from better_compact.hosts.bridge.protocol import VERSION, BridgeError, Code, Event, Method, PatchChanges, Request
from better_compact.hosts.retention import tidy_in_background
from better_compact.hosts.status_text import WRITING_THE_NOTE
from better_compact.store import Store
from better_compact.store.folder import FolderStore
from better_compact.store.leases import Lease, Process, end_leases, hold
from better_compact.summaries.exchange import Cancelled, SummaryError, SummaryReply, SummaryRequest, reply_from

SESSIONS_HELD = 32
"""One that is dropped costs its next request a full history."""
_HOST_EXIT_SECONDS, _TIDYING_SECONDS = 2, 10
_OBJECTS_PER_COLLECTION = 50_000

Reception = Callable[["Mirror", Message], Message]
"""Gives a new or changed message as plans are to see it."""


class Delta(Event):
    """The messages that differ from the child's copy at the revision `base`."""

    revision: int
    length: int
    changed: dict[str, Any]
    base: int | None = None


class AboutSession(Event):
    session: str
    project: str | None = None
    source: str | None = None
    is_unsaved: bool = False
    """Whether the host keeps nothing of it, so that its archive must end with it."""
    delta: Delta | None = None


class Recall(Event):
    session: str
    arguments: dict[str, Any] | None = None


class Mirror(Session):
    """A session whose history is a copy of the host's."""

    def __init__(self, store: Store, id: str, format: Format, peer: Peer, *, project: str | None, source: str) -> None:
        super().__init__(store, id, format, project=project, workspace=project, source=source, reuses_patches=True)
        self.store = store
        self.state: dict[str, Any] = {}
        """For the host's own use. A restart of the child empties it."""
        self.source = source
        self._peer = peer
        self._revision: int | None = None
        self._sent: Patches = {}

    def catch_up(self, delta: Delta, received: Reception | None = None) -> None:
        base, length, changed = delta.base, delta.length, delta.changed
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
        self.conversation.update(messages, owned=True)
        self._revision = delta.revision

    def changes_to(self, patches: Patches) -> PatchChanges:
        """How `patches` differ from those that the shim holds. Return it under the key "patches"."""
        sent, self._sent = self._sent, patches
        if patches is sent:
            return {}
        changes: PatchChanges = dict.fromkeys(sent.keys() - patches.keys())
        for at, patch in patches.items():
            if patch != sent.get(at):
                changes[at] = _for_the_shim(patch, self.conversation.messages[at])
        return changes

    def hosts_model(self, request: SummaryRequest) -> SummaryReply:
        """The side model that the shim lends."""
        return _ask(self._peer, "summarize", request, session=self.id)

    def own_model(self, request: SummaryRequest) -> SummaryReply:
        """The call under way must have carried the history."""
        return repeat(self._peer, self, request)


def repeat(peer: Peer, session: Session, request: SummaryRequest) -> SummaryReply:
    """Has the shim send the session's last request again, with a question."""
    messages = session.conversation.messages
    patches = {at: _for_the_shim(patch, messages[at]) for at, patch in (request.patches or {}).items()}
    more = {"patches": patches, "progress": WRITING_THE_NOTE, "seconds": handover.TIMEOUT}
    return _ask(peer, "repeat", request, session=session.id, **more)


def _for_the_shim(patch: list[Message], original: Message) -> list[Message | None]:
    return [None if message is original else message for message in patch]


def _ask(peer: Peer, method: str, request: SummaryRequest, **more: object) -> SummaryReply:
    try:
        answer = peer.call(method, {**request.as_dict(), **more}, request.cancellation)
    except BridgeError as error:
        raise SummaryError(str(error)) from error
    return reply_from(answer if isinstance(answer, dict) else {})


class Place(NamedTuple):
    """Where a host keeps a session: in a file, or at `DATABASE/SESSION-ID`. With neither field set, it is not known."""

    source: str = ""
    is_unsaved: bool = False


def _as_the_shim_says(event: AboutSession) -> Place:
    return Place(event.source or "", event.is_unsaved)


class Mirrors:
    def __init__(
        self,
        store: FolderStore,
        format: Format,
        peer: Peer,
        place_of: Callable[[AboutSession], Place] = _as_the_shim_says,
    ) -> None:
        self._place_of = place_of
        self.store = store
        self.peer = peer
        self._host_pid = os.getppid()
        self._host: Process | None = None
        """It is looked up for the first session that the host does not save."""
        self._format = format
        self._held = SessionCache[Mirror](SESSIONS_HELD)

    @contextmanager
    def synced(self, request: Request, received: Reception | None = None) -> Iterator[Mirror]:
        """The session that `session` names, locked, with the call's `delta` applied if it has one.

        The first call for a session may give its `project` folder and its `source` file.
        """
        event = request.read(AboutSession)
        session = self._session(event)
        with session.lock:
            if request.cancellation.cancelled:
                raise Cancelled
            if event.delta:
                session.catch_up(event.delta, received)
            yield session

    def held(self, id: str) -> Mirror | None:
        return next((session for session in self._held if session.id == id), None)

    def close(self, id: str) -> None:
        self._held.close(id)

    def end(self, id: str) -> None:
        """Erase a session that the host did not save."""
        with self._held.without([id]):
            end_leases(self.store, session=id)

    def end_with_the_host(self) -> None:
        """The pipe closes a moment before a host is gone. One that only replaces this child keeps its sessions."""
        deadline = time.monotonic() + _HOST_EXIT_SECONDS
        while self._host and time.monotonic() < deadline:
            if self._host.has_ended:
                with self._held.without([session.id for session in self._held]), suppress(StoreError):
                    end_leases(self.store)
                return
            time.sleep(0.02)

    def _session(self, event: AboutSession) -> Mirror:
        id, project = event.session, event.project

        def make() -> Mirror:
            source, is_unsaved = self._place_of(event)
            if is_unsaved:
                self._host = self._host or Process.of(self._host_pid)
                hold(self.store, Lease(id, self._host))
            return Mirror(self.store, id, self._format, self.peer, project=project, source=source)

        return self._held.get(id, make)


def serve(
    shim: Shim,
    format: Format,
    methods: Callable[[Mirrors], Mapping[str, Method]],
    place_of: Callable[[AboutSession], Place] = _as_the_shim_says,
) -> None:
    """Answer the shim until it closes the pipe or dies."""
    # Ctrl-C in the host's terminal reaches this process too, and is meant for the host.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A history is many objects that all stay, and at its usual pace the collector would walk them again and again.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    store = FolderStore()
    peer = Peer(sys.stdout.buffer, store.log)
    sys.stdout = sys.stderr
    release = _release()
    for folder in sys.argv[1:]:
        with suppress(BetterCompactError):
            shim.refresh(Path(folder))
    sessions = Mirrors(store, format, peer, place_of)
    offered = {**common_methods(sessions), **methods(sessions)}
    offered["recall"] = _adopting(offered["recall"], sessions)
    with suppress(StoreError):
        end_leases(store)
    is_tidy = tidy_in_background(store)
    peer.listen(sys.stdin.buffer, {name: _unless_replaced(method, release) for name, method in offered.items()})
    sessions.end_with_the_host()
    is_tidy.wait(_TIDYING_SECONDS)
    # Threads that still wait for a side model have nobody left to answer them.
    os._exit(0)


def common_methods(sessions: Mirrors) -> dict[str, Method]:
    def recall(request: Request) -> dict[str, Any]:
        scope = sessions.store.scope(request.read(Recall).session)
        arguments = request.read(Recall).arguments or {}
        text, pictures = run_tool_call(sessions.store, arguments, scope)
        return {"text": text, "images": [{"mimeType": each.media_type, "data": each.data} for each in pictures]}

    return {
        "hello": lambda request: {"protocol": VERSION, "pid": os.getpid()},
        "recall": recall,
        "end": lambda request: sessions.end(request.read(AboutSession).session),
        "close": lambda request: sessions.close(request.read(AboutSession).session),
    }


def _adopting(recall: Method, sessions: Mirrors) -> Method:
    """A fork that was made after the host's own summary has what came before only in its file."""

    def adopted(request: Request) -> Any:
        from better_compact.files.holdings import adopt_file

        if session := sessions.held(request.read(Recall).session):
            with session.lock:
                records = (item for item in session.conversation.history.items if item.kind is Kind.RECORD)
                if not session.state.get("adopted") and any(records) and session.source:
                    session.state["adopted"] = True
                    with suppress(InvalidInput):
                        adopt_file(sessions.store, Path(session.source), session.id)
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
