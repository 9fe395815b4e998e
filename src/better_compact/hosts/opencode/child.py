"""The process that the plugin starts, and the calls that it answers."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import time
from typing import Any

from better_compact.core.ledger import ledger_lines
from better_compact.core.policy import CacheUse, Calibration, Check, HostState, Reason, cache_expiry
from better_compact.core.text import one_line
from better_compact.engine.session import Session
from better_compact.engine.status import Report, Share, Status
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.formats import apply_patches
from better_compact.formats.models import UNKNOWN_WINDOW
from better_compact.hosts.bridge.child import Mirrors, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.interface import cap_text, max_tokens, pin
from better_compact.hosts.opencode.format import FORMAT, in_context
from better_compact.hosts.opencode.host import RECALL_TOOL, SHIM, database_path, settings_for
from better_compact.hosts.opencode.state import Call, Model
from better_compact.settings import SettingsSource
from better_compact.settings.model import ABOUT, RULES, Choice, Flag
from better_compact.summaries.summarizer import LEAST_WINDOW

# `/better-compact` and its subcommands. None of them calls the model.

_BAR = 16
_NAME = 28
_TOOLS = 6
_HELP = """\
Better Compact keeps the conversation, and moves old work to an archive.

/better-compact                     compact now
/better-compact context             where the tokens are
/better-compact stats               when it compacts, and the active plan
/better-compact preset [NAME]       auto, light, moderate, max or custom
/better-compact max-tokens [N|off]  cap the context, as in 150k
/better-compact pin [REF|FILE]      keep it in view through every cut
/better-compact unpin REF|FILE      let it go
/better-compact help                this text
/better-compact-settings            change the settings (terminal UI)

The model sees none of these. It gets archived content back with its recall tool."""

_SECTIONS = {
    "Compaction": {
        "enabled": "Enabled",
        "automatic": "Compact automatically",
        "preset": "Preset",
        "max_tokens": "Max tokens",
        "idle_enabled": "Compact when the cache expires",
        "summary_effort": "Summary effort",
        "permission": "Permission",
        "allow_subagents": "Compact subagents",
    },
    "Custom preset": {
        "trigger_percent": "Trigger (% of window)",
        "target_percent": "Target (% of window)",
        "recent_tool_tokens": "Recent tool tokens",
        "summarizer_concurrency": "Summaries at once",
    },
    "Troubleshooting": {"debug": "Debug log"},
}
_FLAGS = {"on": True, "off": False}


def run_command(call: Call, request: Request) -> dict[str, Any]:
    word, value = [*request.need("arguments", str).strip().split(maxsplit=1), "", ""][:2]
    word = word.lower()
    if not call.settings.commands_enabled:
        return {"text": "Better Compact's commands are off: `commands.enabled` is false."}
    if word in ("preset", "max-tokens", "pin", "unpin"):
        return {"text": _change(call, word, value)}
    if word not in ("", "context", "stats"):
        return {"text": _help_text(unknown="" if word == "help" else word)}
    if not call.session.conversation.history.items:
        return {"text": "This session holds nothing yet."}
    if not word:
        return _compact(call, request)
    status = call.session.status(call.state)
    status = status if call.is_served else replace(status, plan=None)
    return {"text": (_context_text if word == "context" else _stats_text)(call, status)}


def _change(call: Call, word: str, value: str) -> str:
    try:
        if word == "max-tokens":
            return max_tokens(call.source, value)
        if word != "preset":
            return pin(call.session, value, keep=word == "pin")
        if not value:
            return f"Preset: {call.settings.preset}. Choose one of: {', '.join(_choices('preset'))}."
        return f"Preset: {value.lower()}. Saved in {call.source.save('preset', value.lower())}."
    except BetterCompactError as error:
        return str(error)


def _compact(call: Call, request: Request) -> dict[str, Any]:
    session = call.session
    if call.refusal:
        return {"text": call.refusal}
    if request.maybe("busy", bool):
        session.state["asked"] = True
        return {"text": "Compacting before the next request."}
    # Digests stand in until the next request sets their summaries to be written.
    summarizer, session.summarizer = session.summarizer, None
    try:
        outcome = session.compact(call.state, Reason.MANUAL)
    finally:
        session.summarizer = summarizer
    report = outcome.report
    return {
        "text": asked_for(report),
        "patches": session.changes_to(outcome.patches),
        "warnings": report.warnings,
    }


# What the person reads. OpenCode shows it as plain text.


def _help_text(unknown: str) -> str:
    return f"There is no subcommand {one_line(unknown, 40)!r}.\n\n{_HELP}" if unknown else _HELP


def compacted(report: Report) -> str:
    return f"Compacted from {report.tokens_before:,} to {report.tokens_after:,} tokens ({report.reason})."


def may_we(report: Report) -> str:
    return f"The context is {report.tokens_after / report.window:.0%} full. Run /better-compact to compact it."


def asked_for(report: Report) -> str:
    if not report.compacted:
        return f"Nothing to compact: {report.tokens_after:,} tokens, in typed text, recent steps and the system prompt."
    stages = [f"  {name:<{_NAME}}{freed:>9,} freed" for name, freed in report.stages.items()]
    return "\n".join([compacted(report), *stages, f"Archived in {report.transcript}"])


def _context_text(call: Call, status: Status) -> str:
    breakdown, plan = status.breakdown, status.plan
    sections = {"By kind": breakdown.kinds, "By tool": breakdown.tools[:_TOOLS], "Largest": breakdown.largest[:5]}
    lines = list(_size(call, status))
    for title, shares in sections.items():
        if shares:
            lines += ["", f"{title:<{_NAME + 2}}{'sent':>9}{'raw' if plan else '':>10}".rstrip()]
            lines += _rows(shares, breakdown.sent, with_raw=plan is not None)
    return "\n".join(lines)


def _stats_text(call: Call, status: Status) -> str:
    breakdown, plan = status.breakdown, status.plan
    lines = [*_size(call, status), _rule(call, status), _cache(status.cache_left), *status.remarks, ""]
    if plan is None:
        return "\n".join([*lines, "No plan is active."])
    lines += [
        f"The active plan saves {breakdown.raw - breakdown.sent:,} of {breakdown.raw:,} tokens on each request.",
        f"Stubs: {status.stubs}. Removed: {len(plan.edits) - status.stubs}. Records: {len(plan.folds)}, "
        f"of which {sum(bool(fold.summary) for fold in plan.folds)} summarized.",
        *(["Freed by its latest cut:"] if plan.stages else []),
        *(f"  {name:<{_NAME}}{freed:>9,}" for name, freed in status.stages.items()),
    ]
    if status.report.summary_spending.calls:
        lines.append(f"Summaries since OpenCode started: {status.report.summary_spending}.")
    ledger = ["", *ledger_lines(status.account, call.now)] if status.account.cuts else []
    return "\n".join([*lines, f"Archived in {plan.transcript}", *ledger])


def _size(call: Call, status: Status) -> Iterator[str]:
    window, breakdown = call.model.window, status.breakdown
    of_window = f" of {window:,} ({breakdown.sent / window:.0%})" if window else ""
    yield f"Context: about {breakdown.sent:,} tokens{of_window}."
    if status.policy.calibration == Calibration():
        yield "The system prompt and tools are not counted until the next reply."


def _rule(call: Call, status: Status) -> str:
    return call.refusal or f"Preset {call.settings.preset}: {status.rule}."


def _cache(left: float | None) -> str:
    if left is None:
        return "Prompt cache: not known."
    minutes, seconds = divmod(round(left), 60)
    return f"Prompt cache: {minutes}:{seconds:02} left." if left > 0 else "Prompt cache: expired."


def _rows(shares: Sequence[Share], total: int, *, with_raw: bool) -> Iterator[str]:
    for share in shares:
        name = "".join(letter if letter.isprintable() else "?" for letter in share.name)
        # The end of a path says more than its start.
        name = name if len(name) <= _NAME else f"{name[:11]}…{name[12 - _NAME :]}"
        raw = f"{share.raw:>10,}" if with_raw else ""
        yield f"  {name:<{_NAME}}{share.sent:>9,}{raw}  {'█' * round(_BAR * share.sent / max(total, 1))}".rstrip()


# The rows of `/better-compact-settings`, and saving one of them.


def dialog_rows(source: SettingsSource) -> dict[str, Any]:
    loaded = source.load()
    rows = [
        {
            "name": name,
            "section": section,
            "title": title,
            "about": ABOUT[name],
            "text": _text_of(name, getattr(loaded.settings, name)),
            "choices": _choices(name),
        }
        for section, titles in _SECTIONS.items()
        for name, title in titles.items()
    ]
    return {"rows": rows, "warnings": loaded.problems}


def save_row(source: SettingsSource, name: str, text: str) -> str:
    if not any(name in titles for titles in _SECTIONS.values()):
        raise InvalidInput(f"The dialog has no setting {name!r}. Restart OpenCode.")
    if name == "max_tokens":
        return max_tokens(source, text)
    path = source.save(name, _value_of(text.strip()))
    is_unused = name in _SECTIONS["Custom preset"] and source.load().settings.preset != "custom"
    return f"Saved in {path}." + (" It applies once the preset is custom." if is_unused else "")


def _choices(name: str) -> list[str]:
    rule = RULES[name]
    return list(_FLAGS) if isinstance(rule, Flag) else list(rule.options) if isinstance(rule, Choice) else []


def _text_of(name: str, value: Any) -> str:
    if name == "max_tokens":
        return cap_text(value)
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def _value_of(text: str) -> object:
    try:
        return json.loads(text.removesuffix("%"))
    except (ValueError, RecursionError):
        return _FLAGS.get(text, text)


# The plugin's calls.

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
        "command": about_a_session(run_command),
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
