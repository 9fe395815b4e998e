"""Answers the plugin. Hermes's history is never compacted: each request is patched, in its provider's format."""

import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import structs

from better_compact.core.history import Kind, Part
from better_compact.core.layout import Note
from better_compact.core.policy import SHELL_WAY_BACK, HostState, Reason
from better_compact.core.text import lazy, overhead_tokens
from better_compact.engine.session import Session, SessionCache
from better_compact.errors import DoesNotFit, InvalidInput
from better_compact.formats import Conversation, Format, Message, format_named, without
from better_compact.formats.models import UNKNOWN_WINDOW, known_window
from better_compact.hosts.bridge.child import SESSIONS_HELD, Mirrors, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.hermes.host import RECALL_TOOL, SHIM, settings_in
from better_compact.hosts.interface import max_tokens, pin
from better_compact.hosts.pi import extension
from better_compact.settings import SettingsSource

# Hermes sends a provider's own format, but wraps what each tool returns in JSON.

_DECODER = json.JSONDecoder()


class _Unwrapped(Part, frozen=True):
    """The ladder reads the file or the output. The archive and the count keep to what was sent."""

    sent: Part = Part(Kind.RESULT)

    @lazy
    def content(self) -> str:
        return self.sent.content

    @lazy
    def tokens(self) -> int:
        return self.sent.tokens


@cache
def hermes_format(name: str) -> Format:
    wire = format_named(name)

    def parts(_: Format, message: Message) -> list[Part]:
        return [_unwrapped(part) if part.kind is Kind.RESULT else part for part in wire.parts(message)]

    def note(_: Format, note: Note, beside: Message) -> Message:
        # Hermes checks a request after we have changed it, and refuses a user's message that has a type.
        return without(wire.note(note, beside), ["type"])

    format: Format = type("HermesFormat", (type(wire),), {"parts": parts, "note": note})()
    return format


def _unwrapped(part: Part) -> Part:
    try:
        result, end = _DECODER.raw_decode(part.text)
    except (ValueError, RecursionError):
        return part
    match result:
        case {"content": str(text), "total_lines": _}:
            text += "\n[truncated]" * bool(result.get("truncated"))
        case {"output": str(output), "exit_code": int(code)}:
            text = f"Exit code: {code}\nOutput:\n{output}"
        case _:
            return part
    # What follows the JSON can be a message from the person.
    same = structs.asdict(part)
    return _Unwrapped(**{**same, "text": text + part.text[end:]}, sent=part)


# The plugin's calls.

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
            return {"text": extension.save_setting(source, verb, value.strip(), extension.ROWS)}
        if verb == "max-tokens":
            return {"text": max_tokens(source, value)}
        if verb in ("pin", "unpin"):
            with session.lock:
                return {"text": pin(session, value, keep=verb == "pin")}
        if verb == "settings":
            rows = extension.settings_rows(source.load().settings, extension.ROWS)
            return {"text": extension.rows_as_text(rows, Path(request.need("home", str)))}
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
                return {"text": extension.report_text(session.status(host), source.load())}
            report = session.compact(host, Reason.MANUAL).report
            return {"text": extension.compacted(report) or extension.nothing_to_do(report), "warnings": report.warnings}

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
