"""Answers the plugin. Hermes's history is never compacted: each request is patched, in its provider's format."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

from better_compact.core.host_state import SHELL_RECALL_HINT, HostState
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.session import Session
from better_compact.engine.session_cache import SessionCache
from better_compact.errors import InvalidInput
from better_compact.formats import Patches, caching
from better_compact.formats.conversation import Conversation
from better_compact.formats.model_table import UNKNOWN_WINDOW, known_window
from better_compact.hosts.bridge.child import SESSIONS_HELD, Mirrors, repeat, serve
from better_compact.hosts.bridge.protocol import Event, Method, Request
from better_compact.hosts.commands import Commands
from better_compact.hosts.hermes.format import hermes_format
from better_compact.hosts.hermes.host import DATABASE, RECALL_TOOL, SHIM, settings_in
from better_compact.settings import SettingsSource

_APIS = {
    "chat_completions": ("openai-chat", "messages"),
    "anthropic_messages": ("anthropic", "messages"),
    "codex_responses": ("openai-responses", "input"),
}
_CHAT = hermes_format("openai-chat")


class Facts(Event):
    """Every call carries these."""

    session: str
    home: str
    project: str | None = None
    local: bool = False
    """Whether its tools work on this machine's files, and not in a container or over SSH."""
    api: str | None = None


class Prepare(Facts):
    request: dict[str, Any] = {}  # noqa: RUF012
    model: str = ""
    window: int | None = None
    repeats: bool = False
    """Whether the plugin can send a request beside the session's own."""
    provider: str | None = None
    oauth: bool = False
    """Whether Claude is reached through a login, and not with a key."""
    speed: str | None = None


class Observe(Facts):
    usage: int | None = None
    cached: int = 0
    """Tokens read from the prompt cache or written to it."""
    overflowed: bool = False


class Archive(Facts):
    messages: list[Any] = []  # noqa: RUF012


class Command(Facts):
    words: str = ""


class Answer(TypedDict, total=False):
    covers: bool
    key: str
    """Which part of the request the patches are for."""
    patches: Patches
    fits: bool
    text: str
    warnings: Sequence[str]


class Service:
    def __init__(self, mirrors: Mirrors) -> None:
        self._store, self._held = mirrors.store, SessionCache[Session](SESSIONS_HELD)
        self._states = WeakKeyDictionary[Session, HostState]()
        """Each is as of its session's latest request."""
        self._repeat = partial(repeat, mirrors.peer)
        self._settings_in = cache(settings_in)

    def methods(self) -> dict[str, Method]:
        return {name: getattr(self, name) for name in ("prepare", "observe", "covers", "archive", "command")}

    def covers(self, request: Request) -> Answer:
        """Whether Hermes can do without its own summary."""
        facts = request.read(Facts)
        return {"covers": True} if self._source(facts).load().settings.automatic and facts.api in _APIS else {}

    def prepare(self, request: Request) -> Answer:
        event = request.read(Prepare)
        if event.api not in _APIS:
            raise InvalidInput(f"Hermes's {event.api} mode is not supported.")
        (format, key), body, loaded = _APIS[event.api], event.request, self._source(event).load()
        session, tools = self._session(event, format), json.dumps(body.get("tools"))
        with session.lock:
            session.configure(loaded.settings.options, loaded)
            session.conversation.update(body[key], owned=True)
            self._states[session] = state = HostState(
                window=event.window or known_window(event.model) or UNKNOWN_WINDOW,
                model=event.model,
                now=time.time(),
                overhead=overhead_tokens(body.get("system"), body.get("instructions"), body.get("tools")),
                has_cache=caching.has_cache(event.model, session.counts.newest_first),
                cache_ttl=3_600 if '"ttl": "1h"' in json.dumps(body[key][-1:]) else None,
                subscription=event.oauth,
                chatgpt_plan=event.provider == "openai-codex",
                speed=event.speed or "",
                why_no_note=self._why_no_note(session, event),
                recall_hint=f"call {RECALL_TOOL} with a ref or a query" if RECALL_TOOL in tools else SHELL_RECALL_HINT,
            )
            outcome = session.prepare(
                state, own_model=partial(self._repeat, session), cancellation=request.cancellation
            )
            fits = outcome.error is None and outcome.report.tokens_after <= outcome.report.window
            warnings = (f"{outcome.error} Hermes may summarize instead.",) if outcome.error else outcome.report.warnings
            return {"key": key, "patches": outcome.patches, "fits": fits, "warnings": warnings}

    def observe(self, request: Request) -> None:
        event = request.read(Observe)
        session = self._session(event)
        session.observe(event.usage, overflowed=event.overflowed)
        session.counts.add(caching.Counted(event.usage or 0, event.cached))

    def archive(self, request: Request) -> None:
        """What Hermes is about to summarize, which it holds in the format of chat completions."""
        event = request.read(Archive)
        session = self._session(event)
        with session.lock:
            session.observe(None)
            session.archive(Conversation(_CHAT, event.messages))

    def command(self, request: Request) -> Answer:
        event = request.read(Command)
        name, _, arguments = event.words.strip().partition(" ")
        source, session = self._source(event), self._session(event)
        with session.lock:
            loaded, state = source.load(), self._states.get(session)
            session.configure(loaded.settings.options, loaded)
            commands = Commands(
                session=session,
                source=source,
                host=state and replace(state, now=time.time()),
                spelling=lambda name: f"/better-compact {name}",
                project=event.project,
                own_model=partial(self._repeat, session),
                cancellation=request.cancellation,
            )
            text, outcome = commands.run(name or "status", arguments)
            return {"text": text, "warnings": outcome.report.warnings if outcome else ()}

    def _why_no_note(self, session: Session, event: Prepare) -> str:
        if not event.repeats:
            return "Hermes cannot repeat its last request here"
        return caching.why_no_note(session.counts.newest_first)

    def _source(self, facts: Facts) -> SettingsSource:
        return self._settings_in(Path(facts.home))

    def _session(self, facts: Facts, format: str | None = None) -> Session:
        """With no `format`, in that of its latest request. A change of provider may change it."""

        def make() -> Session:
            chosen = hermes_format(format) if format else _CHAT
            workspace = facts.project if facts.local else None
            database = Path(facts.home, DATABASE)
            # An id with a slash could not be read back from such a path.
            is_stored = database.is_file() and (database / facts.session).parent == database
            source = str(database / facts.session) if is_stored else ""
            return Session(
                self._store, facts.session, chosen, project=facts.project, workspace=workspace, source=source
            )

        session = self._held.get(facts.session, make)
        if format not in (None, session.conversation.format.name):
            self._held.close(facts.session)
            was_queued, session = session.controls.take_queued_cut(), self._held.get(facts.session, make)
            if was_queued:
                session.controls.queue_cut()
        return session


if __name__ == "__main__":
    serve(SHIM, _CHAT, lambda mirrors: Service(mirrors).methods())
