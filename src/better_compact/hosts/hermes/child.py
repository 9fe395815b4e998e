"""Answers the plugin. Hermes's history is never compacted: each request is patched, in its provider's format."""

import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from better_compact.core.policy import SHELL_WAY_BACK, HostState, Reason
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.session import Session
from better_compact.engine.session_cache import SessionCache
from better_compact.errors import DoesNotFit, InvalidInput
from better_compact.formats.base import Conversation
from better_compact.formats.models import UNKNOWN_WINDOW, known_window
from better_compact.hosts.bridge.child import SESSIONS_HELD, Mirrors, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.commands import max_tokens, pin
from better_compact.hosts.hermes.host import RECALL_TOOL, SHIM, settings_in
from better_compact.hosts.hermes.results import hermes_format
from better_compact.hosts.pi import commands
from better_compact.settings import SettingsSource

Answer = dict[str, Any]

_APIS = {
    "chat_completions": ("openai-chat", "messages"),
    "anthropic_messages": ("anthropic", "messages"),
    "codex_responses": ("openai-responses", "input"),
}
_CHAT = hermes_format("openai-chat")
_HELP = """\
/better-compact                  the status of this session
/better-compact compact          compact it now
/better-compact preset [NAME]    show or set the preset
/better-compact automatic [on|off]
/better-compact max-tokens [N|off]
/better-compact pin REF_OR_FILE  keep it in view through every cut
/better-compact unpin REF_OR_FILE
/better-compact settings         list the main settings"""


class _Session(Session):
    host: HostState | None = None
    """As of its latest request."""
    is_queued = False


class Service:
    def __init__(self, mirrors: Mirrors) -> None:
        self._store, self._held = mirrors.store, SessionCache[_Session](SESSIONS_HELD)
        self._settings_in = cache(settings_in)

    def methods(self) -> dict[str, Method]:
        return {name: getattr(self, name) for name in ("prepare", "observe", "covers", "archive", "command")}

    def covers(self, request: Request) -> Answer:
        """Whether Hermes can do without its own summary."""
        is_on = self._source(request).load().settings.automatic
        return {"covers": True} if is_on and request.maybe("api", str) in _APIS else {}

    def prepare(self, request: Request) -> Answer:
        if (api := request.need("api", str)) not in _APIS:
            raise InvalidInput(f"Hermes's {api} mode is not supported.")
        (format, key), body, model = _APIS[api], request.need("request", dict), request.need("model", str)
        session, tools = self._session(request, format), json.dumps(body.get("tools"))
        with session.lock:
            session.configure(self._source(request).load())
            session.update(body[key], owned=True)
            session.host = HostState(
                window=request.maybe("window", int) or known_window(model) or UNKNOWN_WINDOW,
                model=model,
                now=time.time(),
                overhead=overhead_tokens(body.get("system"), body.get("instructions"), body.get("tools")),
                cache_ttl=3_600 if '"ttl": "1h"' in json.dumps(body[key][-1:]) else None,
                way_back=f"call {RECALL_TOOL} with a ref or a query" if RECALL_TOOL in tools else SHELL_WAY_BACK,
            )
            reason, session.is_queued = Reason.MANUAL if session.is_queued else None, False
            try:
                report = session.prepare(session.host, reason).report
                fits, warnings = report.tokens_after <= report.window, report.warnings
            except DoesNotFit as error:
                fits, warnings = False, (f"{error} Hermes may summarize instead.",)
            return {"key": key, "patches": session.patches(), "fits": fits, "warnings": warnings}

    def observe(self, request: Request) -> None:
        self._session(request).observe(request.maybe("usage", int), overflowed=bool(request.maybe("overflowed", bool)))

    def archive(self, request: Request) -> None:
        """What Hermes is about to summarize, which it holds in the format of chat completions."""
        session = self._session(request)
        with session.lock:
            session.observe(None)
            session.archive_all(Conversation(_CHAT, request.need("messages", list)))

    def command(self, request: Request) -> Answer:
        verb, _, value = request.need("words", str).strip().partition(" ")
        source, session = self._source(request), self._session(request)
        if verb in ("preset", "automatic"):
            return {"text": commands.save_setting(source, verb, value.strip(), commands.ROWS)}
        if verb == "max-tokens":
            return {"text": max_tokens(source, value)}
        if verb in ("pin", "unpin"):
            with session.lock:
                return {"text": pin(session, value, keep=verb == "pin")}
        if verb == "settings":
            rows = commands.settings_rows(source.load().settings, commands.ROWS)
            return {"text": commands.rows_as_text(rows, Path(request.need("home", str)))}
        if verb not in ("", "status", "compact"):
            return {"text": _HELP}
        with session.lock:
            session.configure(source.load())
            if session.host is None:
                session.is_queued |= verb == "compact"
                queued = " The next will be compacted." if session.is_queued else ""
                return {"text": f"This session has sent no request since Hermes started.{queued}"}
            host = replace(session.host, now=time.time())
            if verb != "compact":
                return {"text": commands.report_text(session.status(host), source.load())}
            report = session.compact(host, Reason.MANUAL).report
            return {"text": commands.compacted(report) or commands.nothing_to_do(report), "warnings": report.warnings}

    def _source(self, request: Request) -> SettingsSource:
        return self._settings_in(Path(request.need("home", str)))

    def _session(self, request: Request, format: str | None = None) -> _Session:
        """With no `format`, in that of its latest request. A change of provider may change it."""
        id, project = request.need("session", str), request.maybe("project", str)

        def make() -> _Session:
            return _Session(self._store, id, hermes_format(format) if format else _CHAT, project=project)

        session = self._held.get(id, make)
        if format not in (None, session.conversation.format.name):
            self._held.close(id)
            session, was_queued = self._held.get(id, make), session.is_queued
            session.is_queued = was_queued
        return session


if __name__ == "__main__":
    serve(SHIM, _CHAT, lambda mirrors: Service(mirrors).methods())
