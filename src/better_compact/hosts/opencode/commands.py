"""`/better-compact` and its subcommands. None of them calls the model."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from better_compact.core.glance import ledger_lines
from better_compact.core.policy import Calibration, Reason
from better_compact.core.text import one_line
from better_compact.engine.status import Report, Share, Status
from better_compact.errors import BetterCompactError, InvalidInput
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.commands import cap_text, max_tokens, pin
from better_compact.hosts.opencode.state import Call
from better_compact.settings import SettingsSource
from better_compact.settings.model import ABOUT, RULES, Choice, Flag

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
