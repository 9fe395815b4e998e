"""The process that the plugin starts, and the calls that it answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import time
from typing import Any

from better_compact.formats.opencode import FORMAT
from better_compact.formats.opencode.context import in_context
from better_compact.hosts.bridge.child import serve
from better_compact.hosts.bridge.peer import Method
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.bridge.sessions import Sessions
from better_compact.hosts.opencode import commands, dialog, fallback, requests, scratch
from better_compact.hosts.opencode.model import Model
from better_compact.hosts.opencode.places import settings_for
from better_compact.hosts.opencode.plugin import SHIM
from better_compact.hosts.opencode.situation import Situation
from better_compact.settings import SettingsSource
from better_compact.summaries.summarizer import LEAST_WINDOW


def methods(sessions: Sessions) -> dict[str, Method]:
    sources = cache(settings_for)

    def source(request: Request) -> SettingsSource:
        return sources(Path(request.need("project", str)))

    @contextmanager
    def situated(request: Request) -> Iterator[Situation]:
        loaded, model = source(request).load(), Model.described_in(request)
        with sessions.synced(request) as session:
            # A scratch session that reached OpenCode's threshold would be compacted itself.
            room = model.native_threshold or model.window
            session.use_settings(loaded, model=model.key, window=room and max(room, LEAST_WINDOW))
            yield Situation(session, loaded.settings, model, bool(request.maybe("parent", str)), time())

    def about_a_session(answer: Callable[[Situation, Request], dict[str, Any]]) -> Method:
        def method(request: Request) -> dict[str, Any]:
            with situated(request) as situation:
                result = answer(situation, request)
                return {**result, "warnings": situation.session.news(result.get("warnings", ()))}

        return method

    return {
        "start": lambda request: {"commands": source(request).load().settings.commands_enabled},
        "in_context": lambda request: in_context(request.need("outline", list), request.maybe("revert", dict)),
        "prompt": about_a_session(requests.prompt),
        "prepare": about_a_session(requests.prepare),
        "idle": about_a_session(requests.idle),
        "command": about_a_session(commands.run),
        "native_context": about_a_session(fallback.context),
        "native_input": about_a_session(fallback.summary_input),
        "leftovers": lambda request: scratch.leftovers(request.need("sessions", list)),
        "dialog": lambda request: dialog.contents(source(request)),
        "save": lambda request: dialog.save(source(request), request.need("name", str), request.need("text", str)),
    }


if __name__ == "__main__":
    serve(SHIM, FORMAT, methods)
