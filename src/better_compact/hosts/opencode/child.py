"""The process that the plugin starts, and the calls that it answers."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import time
from typing import Any

from better_compact.core.cache import CacheUse, Check, cache_expiry
from better_compact.core.policy import HostState, Reason
from better_compact.engine.session import Session
from better_compact.engine.status import Report
from better_compact.formats.base import apply_patches
from better_compact.formats.models import UNKNOWN_WINDOW
from better_compact.hosts.bridge.child import Mirrors, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.opencode import commands
from better_compact.hosts.opencode.commands import compacted, dialog_rows, may_we, save_row
from better_compact.hosts.opencode.format import FORMAT, in_context
from better_compact.hosts.opencode.host import RECALL_TOOL, SHIM, database_path, settings_for
from better_compact.hosts.opencode.state import Call, Model
from better_compact.settings import SettingsSource
from better_compact.summaries.summarizer import LEAST_WINDOW

_TITLE = re.compile(r"Better Compact summary \(process (\d{1,9})\)")


def methods(sessions: Mirrors) -> dict[str, Method]:
    sources = cache(settings_for)

    def source(request: Request) -> SettingsSource:
        return sources(Path(request.need("project", str)))

    @contextmanager
    def called(request: Request) -> Iterator[Call]:
        loaded, model = source(request).load(), Model.described_in(request)
        with sessions.synced(request) as session:
            # A scratch session that reached OpenCode's threshold would be compacted itself.
            room = model.native_threshold or model.window
            session.configure(
                loaded, lent=session.hosts_model, model=model.key, window=room and max(room, LEAST_WINDOW)
            )
            call = Call(session, source(request), loaded.settings, model, bool(request.maybe("parent", str)), time())
            if call.refusal:
                session.options = replace(session.options, automatic=False)
            yield call

    def about_a_session(answer: Callable[[Call, Request], dict[str, Any]]) -> Method:
        def method(request: Request) -> dict[str, Any]:
            with called(request) as call:
                result = answer(call, request)
                return {**result, "warnings": [*result.get("warnings", ()), *call.session.warnings.take()]}

        return method

    def glance(request: Request) -> dict[str, Any]:
        """For the terminal UI, whose process holds no history."""
        with called(request) as call:
            state = HostState(window=call.model.window or UNKNOWN_WINDOW, model=call.model.name, now=call.now)
            state = replace(state, cache_ttl=call.model.cache_lifetime(call.settings))
            return call.session.glance(state)._asdict() if call.is_served else {}

    return {
        "glance": glance,
        "start": lambda request: {"commands": source(request).load().settings.commands_enabled},
        "in_context": lambda request: in_context(request.need("outline", list), request.maybe("revert", dict)),
        "prompt": about_a_session(prompt),
        "prepare": about_a_session(prepare),
        "idle": about_a_session(idle),
        "command": about_a_session(commands.run_command),
        "native_context": about_a_session(summary_context),
        "native_input": about_a_session(summary_input),
        "leftovers": lambda request: leftovers(request.need("sessions", list)),
        "dialog": lambda request: dialog_rows(source(request)),
        "save": lambda request: save_row(source(request), request.need("name", str), request.need("text", str)),
    }


# What happens before each request to the model, and while the session waits for the next.


def prompt(call: Call, request: Request) -> dict[str, Any]:
    """OpenCode would judge a new prompt by the last reply's usage, which can be from a model with a larger window."""
    return {"goes_first": call.session.options.automatic}


def prepare(call: Call, request: Request) -> dict[str, Any]:
    session, settings = call.session, call.settings
    session.state.pop("use", None)
    if not call.is_served:
        session.cancel_summaries()
        return {"patches": session.changes_to({}), "hide_recall": not settings.enabled}
    was_asked = session.state.pop("asked", False) and not call.refusal
    outcome = session.prepare(call.state, Reason.MANUAL if was_asked else None)
    if not call.model.window:
        session.warnings.add(call.refusal)
    report = outcome.report
    if not call.is_subagent:
        session.state["use"] = CacheUse(call.now, call.model.key)
    return {
        "patches": session.changes_to(outcome.patches),
        "notice": compacted(report) if report.compacted else _question(call, report),
        "warnings": report.warnings,
        "variants": call.model.variant_by_effort(),
        "log": settings.debug and report.as_dict(),
    }


def idle(call: Call, request: Request) -> dict[str, Any]:
    """Gives the seconds to `wait`, or says that it is `due` and wants to be called again with the history."""
    state = call.session.state
    has_history = request.maybe("delta", dict) is not None
    if "use" not in state:
        return {}
    # Another process may have gone on with the session.
    uses = call.cache_uses if has_history else [state["use"]]
    state["use"] = uses[-1] if uses else state["use"]
    expiry = cache_expiry(uses, call.model.key, call.session.cache(call.state).lifetime)
    host = replace(call.state, cache_expiry=math.inf if expiry is None else expiry)
    check = call.session.cache(host).while_idle(busy=bool(request.maybe("busy", bool)))
    if check == Check():
        return {}
    if not (check.compact and has_history):
        return {"wait": check.wait, "due": check.compact}
    del state["use"]
    outcome = call.session.compact(call.state, Reason.COLD_CACHE)
    report = outcome.report
    return {
        "patches": call.session.changes_to(outcome.patches),
        "notice": compacted(report) if report.compacted else "",
        "warnings": report.warnings,
    }


def _question(call: Call, report: Report) -> str:
    """A plugin cannot hold a request for an answer, so it asks once and the command says yes."""
    settings, state = call.settings, call.session.state
    is_due = settings.permission == "ask" and settings.automatic and report.tokens_after > report.trigger
    was_due, state["due"] = state.get("due"), is_due
    return may_we(report) if is_due and not was_due else ""


# OpenCode's own compaction, which stays on as a last resort. No plan is made from what it shows us.


def summary_context(call: Call, request: Request) -> dict[str, Any]:
    """Lines for its summary's prompt, and whether to call `summary_input`."""
    if not _is_ours_to_rescue(call):
        return {"context": []}
    transcript = call.session.store.archive.location(call.session.record.transcript)
    line = (
        "End the summary with this note, word for word: The full earlier conversation is archived. "
        f"To get any of it back, call {RECALL_TOOL} with a query, or grep {transcript}"
    )
    return {"context": [line]}


def summary_input(call: Call, request: Request) -> dict[str, Any]:
    """Archive all that the summary will replace. Under plans it may have grown to many windows, so make it fit one."""
    if not _is_ours_to_rescue(call):
        return {}
    live, model = call.session, call.model
    session = Session(live.store, live.id, FORMAT, options=live.options, project=request.need("project", str))
    session.update(messages := request.need("messages", list), owned=True)
    session.archive_all()
    room = model.native_threshold or model.window
    if not room or session.conversation.history.tokens <= room // 2:
        return {}
    options = replace(live.options, target_tokens=room // 2)
    outcome = session.rewrite(replace(call.state, calibration=None), Reason.OVERFLOW, options=options)
    return {"messages": apply_patches(messages, outcome.patches)}


def _is_ours_to_rescue(call: Call) -> bool:
    """A session that our plans let outgrow the window is, even where we have been told to keep out since."""
    return (call.is_served and call.settings.permission != "deny") or bool(call.session.record.plans)


# Summaries are written in scratch sessions. The plugin deletes each one, unless OpenCode is killed first.


def leftovers(sessions: list[dict[str, Any]]) -> list[str]:
    """The ids of the scratch sessions whose process is gone."""
    import psutil

    titles = ((each["id"], _TITLE.fullmatch(each["title"])) for each in sessions if each.get("parentID"))
    return [id for id, title in titles if title and not psutil.pid_exists(int(title[1]))]


if __name__ == "__main__":
    serve(SHIM, FORMAT, methods, lambda session: database_path() / session.id)
