"""The process that the plugin starts, and the calls that it answers."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from time import time
from typing import Any

from better_compact.core import markup
from better_compact.core.history import Kind
from better_compact.core.host_state import CacheUse, HostState
from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.engine.outcome import Rewrite
from better_compact.engine.report import Report
from better_compact.engine.session import Session
from better_compact.errors import InvalidInput
from better_compact.formats import apply_patches
from better_compact.formats.model_table import UNKNOWN_WINDOW
from better_compact.hosts import settings_dialog, status_text
from better_compact.hosts.bridge.child import AboutSession, Mirrors, Place, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.commands import Commands
from better_compact.hosts.opencode.database import has_session
from better_compact.hosts.opencode.events import (
    Answer,
    Command,
    Dialog,
    Facts,
    Messages,
    Outline,
    Project,
    Replay,
    Save,
    Sessions,
)
from better_compact.hosts.opencode.folders import database_path, settings_for
from better_compact.hosts.opencode.format import FORMAT
from better_compact.hosts.opencode.host import RECALL_TOOL, SHIM
from better_compact.hosts.opencode.state import Call, Model
from better_compact.hosts.opencode.v1.export import in_context
from better_compact.settings import SettingsSource
from better_compact.summaries.summarizer import LEAST_WINDOW

_NAMES = {"": "compact", "stats": "status"}
_TITLE = re.compile(r"Better Compact summary \(process (\d{1,9})\)")


def methods(sessions: Mirrors) -> dict[str, Method]:
    sources = cache(settings_for)

    def source(request: Request) -> SettingsSource:
        return sources(Path(request.read(Project).project))

    @contextmanager
    def called(request: Request) -> Iterator[Call]:
        facts = request.read(Facts)
        loaded, model = source(request).load(), Model.described_in(facts)
        with sessions.synced(request) as session:
            # A scratch session that reached OpenCode's threshold would be compacted itself.
            room = model.native_threshold or model.window
            call = Call(session, source(request), loaded.settings, model, facts, time())
            session.configure(
                call.options, loaded, lent=session.hosts_model, model=model.key, window=room and max(room, LEAST_WINDOW)
            )
            _point_to_the_archive(call)
            yield call

    def about_a_session(answer: Callable[[Call, Request], Answer]) -> Method:
        def method(request: Request) -> Answer:
            with called(request) as call:
                result = answer(call, request)
                return {**result, "warnings": [*result.get("warnings", ()), *call.session.warnings.take()]}

        return method

    def glance(request: Request) -> dict[str, Any]:
        """For the terminal UI, whose process holds no history."""
        with called(request) as call:
            state = HostState(window=call.model.window or UNKNOWN_WINDOW, model=call.model.name, now=call.now)
            state = replace(state, cache_ttl=call.model.cache_lifetime(call.settings), speed=call.model.speed)
            return call.session.status(state).glance()._asdict() if call.is_served else {}

    def dialog(request: Request) -> Dialog:
        return {"rows": settings_dialog.rows(source(request)), "warnings": source(request).load().problems}

    def save(request: Request) -> str:
        event = request.read(Save)
        return settings_dialog.change(source(request), event.name, event.text)

    def visible(request: Request) -> list[int]:
        event = request.read(Outline)
        return in_context(event.outline, event.revert)

    return {
        "glance": glance,
        "start": lambda request: {"commands": source(request).load().settings.commands_enabled},
        "in_context": visible,
        "prompt": about_a_session(prompt),
        "prepare": about_a_session(prepare),
        "replay": about_a_session(replay),
        "idle": about_a_session(idle),
        "command": about_a_session(run_command),
        "native_input": about_a_session(summary_input),
        "leftovers": lambda request: leftovers(request.read(Sessions).sessions),
        "dialog": dialog,
        "save": save,
    }


def run_command(call: Call, request: Request) -> Answer:
    if not call.settings.commands_enabled:
        return {"text": "Better Compact's commands are off: `commands.enabled` is false."}
    word, _, arguments = request.read(Command).arguments.strip().partition(" ")
    name = _NAMES.get(word.lower(), word)
    if name in ("compact", "status", "context") and not call.session.conversation.history.items:
        return {"text": "This session holds nothing yet."}
    # OpenCode's model is lent only for a request, so the next one sets the summaries to be written.
    call.session.configure(call.options, call.source.load())
    commands = Commands(
        session=call.session,
        source=call.source,
        host=call.state,
        spelling=_spelling,
        project=call.facts.project,
        refusal=call.refusal,
        is_busy=call.facts.busy,
        own_model=call.session.own_model,
        cancellation=request.cancellation,
    )
    try:
        text, outcome = commands.run(name, arguments)
    except InvalidInput as error:
        return {"text": str(error)}
    if outcome is None:
        return {"text": text}
    return {"text": text, "patches": call.session.changes_to(outcome.patches), "warnings": outcome.report.warnings}


def _spelling(name: str) -> str:
    spellings = {
        "compact": "/better-compact",
        "status": "/better-compact stats",
        "settings": "/better-compact-settings",
    }
    return spellings.get(name, f"/better-compact {name}")


def prompt(call: Call, request: Request) -> Answer:
    """OpenCode would judge a new prompt by the last reply's usage, which can be from a model with a larger window."""
    return {"goes_first": call.options.automatic}


def prepare(call: Call, request: Request) -> Answer:
    session, settings = call.session, call.settings
    session.state.pop("use", None)
    if not call.is_served:
        session.side_work.cancel()
        return {"patches": session.changes_to({}), "hide_recall": not settings.enabled}
    if call.refusal:
        session.controls.take_queued_cut()
    outcome = session.prepare(call.state, own_model=session.own_model, cancellation=request.cancellation).checked()
    if not call.model.window:
        session.warnings.add(call.refusal)
    report = outcome.report
    if not call.is_subagent:
        session.state["use"] = CacheUse(call.now)
    return {
        "patches": session.changes_to(outcome.patches),
        "notice": status_text.compacted(report) or _question(call, report),
        "warnings": report.warnings,
        "variants": call.model.variant_by_effort(),
        "log": report.as_dict() if settings.debug else None,
    }


def replay(call: Call, request: Request) -> Answer:
    """For version 2's side questions and its own summary. They start as the last request did, to read its cache."""
    session, is_summary = call.session, request.read(Replay).summarizing
    if is_summary and _is_ours_to_rescue(call):
        session.archive()
        # A summary that is written ahead gets only a part of the history, which must not change the active plan.
        patches = session.conversation.patches(session.status(call.state).plan)
    else:
        patches = session.prepare(call.state, moment=Moment.BUSY).patches if call.is_served else {}
    return {"hide_recall": not call.settings.enabled, "patches": session.changes_to(patches)}


def idle(call: Call, request: Request) -> Answer:
    """Gives the seconds to `wait`, or says that it is `due` and wants to be called again with the history."""
    state = call.session.state
    has_history = call.facts.delta is not None
    if "use" not in state:
        return {}
    # Another process may have gone on with the session.
    uses = call.cache_uses if has_history else call.with_repetition([state["use"]])
    state["use"] = uses[-1] if uses else state["use"]
    moment = Moment.BUSY if call.facts.busy else Moment.IDLE
    decision = call.session.status(replace(call.state, cache_uses=uses)).next_cut(moment)
    if not (decision.cut or decision.at):
        return {}
    if not (decision.cut and has_history):
        return {"wait": decision.timer(call.now), "due": bool(decision.cut)}
    del state["use"]
    outcome = call.session.prepare(call.state, moment=Moment.IDLE)
    report = outcome.report
    return {
        "patches": call.session.changes_to(outcome.patches),
        "notice": status_text.compacted(report),
        "warnings": report.warnings,
    }


def _question(call: Call, report: Report) -> str:
    """A plugin cannot hold a request for an answer, so it asks once and the command says yes."""
    settings, state = call.settings, call.session.state
    is_due = settings.permission == "ask" and settings.automatic and report.tokens_after > report.trigger
    was_due, state["due"] = state.get("due"), is_due
    if not is_due or was_due:
        return ""
    return f"The context is {report.tokens_after / report.window:.0%} full. Run /better-compact to compact it."


def _point_to_the_archive(call: Call) -> None:
    """A line follows OpenCode's own summary, until a cut brings its notice. Version 2 forbids the summary to say this.

    It names nothing of one session, so that a fork's requests start as its parent's did.
    """
    conversation = call.session.conversation
    opening = takewhile(lambda item: item.kind not in (Kind.SPEECH, Kind.CALL), conversation.history.items)
    summary = [item for item in opening if item.kind is Kind.RECORD and not item.part.is_ours]
    if summary and call.is_served and not any(RECALL_TOOL in item.part.text for item in summary):
        line = markup.after_a_summary(f"call {RECALL_TOOL} with a query")
        conversation.offer(None, {summary[-1].place.message: line})


def summary_input(call: Call, request: Request) -> Answer:
    """Archive all that the summary will replace. Under plans it may have grown to many windows, so make it fit one."""
    if not _is_ours_to_rescue(call):
        return {}
    live, model = call.session, call.model
    session = Session(live.store, live.id, FORMAT, options=call.options, project=call.facts.project)
    session.conversation.update(messages := request.read(Messages).messages, owned=True)
    session.archive()
    room = model.native_threshold or model.window
    if not room or session.conversation.history.tokens <= room // 2:
        return {}
    rewrite = Rewrite(options=replace(call.options, target_tokens=room // 2), is_taken=lambda _: False)
    outcome = session.prepare(replace(call.state, calibration=None), Reason.OVERFLOW, rewrite=rewrite)
    return {"messages": apply_patches(messages, outcome.patches)}


def _is_ours_to_rescue(call: Call) -> bool:
    """A session that our plans let outgrow the window is, even where we have been told to keep out since."""
    return (call.is_served and call.settings.permission != "deny") or bool(call.session.status(call.state).record.plans)


def leftovers(sessions: list[dict[str, Any]]) -> list[str]:
    """The ids of the scratch sessions, in which summaries are written, that a killed OpenCode has left behind."""
    import psutil

    titles = ((each["id"], _TITLE.fullmatch(each["title"])) for each in sessions if each.get("parentID"))
    return [id for id, title in titles if title and not psutil.pid_exists(int(title[1]))]


def _place_of(event: AboutSession) -> Place:
    if os.environ.get("OPENCODE_DB") == ":memory:":
        return Place(is_unsaved=True)
    path = database_path() / event.session
    # A preview release has a database of its own, which we do not look for.
    with suppress(InvalidInput):
        return Place(str(path) if has_session(path) else "")
    return Place()


if __name__ == "__main__":
    serve(SHIM, FORMAT, methods, _place_of)
