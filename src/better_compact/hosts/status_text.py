"""What the person reads about a session and its cuts. Every host shows it as plain text."""

from collections.abc import Iterator, Sequence

from better_compact.core import markup
from better_compact.core.ledger import Account
from better_compact.core.ledger_text import age, ledger_lines
from better_compact.core.policy import Reason
from better_compact.engine.breakdown import Share
from better_compact.engine.report import Report
from better_compact.engine.status import Status
from better_compact.formats.model_table import UNKNOWN_WINDOW
from better_compact.settings import Loaded

WRITING_THE_NOTE = "Better Compact: the agent is writing its hand-over note"
_BAR, _NAME = 16, 28
_TOOLS_SHOWN, _LARGEST_SHOWN = 6, 5


def compacted(report: Report) -> str:
    """Empty if there was no cut."""
    if not report.compacted:
        return ""
    sizes = f"Compacted from {report.tokens_before:,} to {report.tokens_after:,} tokens"
    besides = " Summaries are being written." if report.summaries_pending else ""
    besides += " The agent left itself a note." if report.note else ""
    if report.reason == Reason.COLD_CACHE:
        return f"The prompt cache has expired. {sizes}. Nothing was lost.{besides}"
    return f"{sizes} ({report.reason}). Nothing was lost.{besides}"


def nothing_to_cut(report: Report) -> str:
    return f"Nothing to compact: the context holds {report.tokens_after:,} tokens, and what is there must stay."


def undone(report: Report) -> str:
    sizes = f"The context is back from {report.tokens_before:,} to {report.tokens_after:,} tokens"
    return f"The last cut is taken back. {sizes}, and no cut will start in this turn or the next."


def last_cut(status: Status, *, rewrites: bool = False) -> str:
    plan = status.last_cut if rewrites else status.plan
    if plan is None and rewrites and status.notice:
        return "The last cut was made on the closed file, or before this session was forked, and left no account."
    if plan is None:
        return "No cut is in force in this session."
    paragraphs = [plan.description or "The last cut was made by an earlier release, which kept no account of it."]
    cuts = status.account.cuts
    if cuts and cuts[-1].reason != Reason.UNDO:
        cut = cuts[-1]
        when = f"{age(status.cache.host.now - cut.at)} ago"
        paragraphs.insert(
            0, f"The last cut, {when} ({cut.reason}), took the context from {cut.before:,} to {cut.after:,} tokens."
        )
    if plan.without_note:
        paragraphs.append(f"It has no hand-over note of its own: {plan.without_note}.")
    if note := markup.note_in(plan.notice):
        paragraphs.append(f"The agent's note{' from an earlier cut' if plan.without_note else ''}:\n{note}")
    return printable("\n\n".join([*paragraphs, f"Nothing was lost. It is all in {plan.transcript}"]))


def printable(text: str) -> str:
    """Session text may hold the control characters that a terminal acts on."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)


def status(status: Status, loaded: Loaded, account: Account, *, refusal: str = "", rewrites: bool = False) -> str:
    opening = [
        *_size(status),
        refusal or f"Preset {loaded.settings.preset}: {status.rule}.",
        _cache(status),
        f"No hand-over notes: {status.why_no_note}." if status.why_no_note else "A warm cut asks for a hand-over note.",
        *status.remarks,
    ]
    plan = [] if rewrites else list(_plan(status))
    ledger = ledger_lines(account, status.cache.host.now) if account.cuts or rewrites else []
    settings = [*(f"Settings: {path}" for path in loaded.files), *loaded.problems]
    return "\n\n".join("\n".join(lines) for lines in (opening, plan, ledger, settings) if lines)


def context(status: Status) -> str:
    breakdown, has_plan = status.breakdown, status.plan is not None
    sections = {
        "By kind": breakdown.kinds,
        "By tool": breakdown.tools[:_TOOLS_SHOWN],
        "Largest": breakdown.largest[:_LARGEST_SHOWN],
    }
    lines = list(_size(status))
    for title, shares in sections.items():
        if shares:
            lines += ["", f"{title:<{_NAME + 2}}{'sent':>9}{'raw' if has_plan else '':>10}".rstrip()]
            lines += _rows(shares, breakdown.sent, with_raw=has_plan)
    return "\n".join(lines)


def _size(status: Status) -> Iterator[str]:
    counted, window = status.cache.host.tokens, status.report.window
    if counted == 0:
        yield f"Context: not measured until the next reply, in a window of {window:,} tokens."
        return
    tokens = counted or status.report.tokens_after
    of_window = "" if window == UNKNOWN_WINDOW else f" of {window:,} ({tokens / window:.0%})"
    yield f"Context: about {tokens:,} tokens{of_window}."


def _cache(status: Status) -> str:
    idle = f"Idle compaction is {'on' if status.cuts_when_idle else 'off'}."
    if not status.cache.host.has_cache:
        return "Prompt cache: not in use, so each request pays the full input price."
    if not status.cache.lifetime:
        return "Prompt cache: not known. Set idle.cacheTtlSeconds to compact when it has expired."
    if (left := status.cache_left) is None:
        return f"Prompt cache: nothing sent yet. {idle}"
    minutes, seconds = divmod(round(left), 60)
    return f"Prompt cache: {f'{minutes}:{seconds:02} left' if left > 0 else 'expired'}. {idle}"


def _plan(status: Status) -> Iterator[str]:
    report, plan = status.report, status.plan
    if plan is None:
        yield "No plan is active."
        return
    saved = report.raw_tokens - report.tokens_after
    yield f"The active plan keeps {saved:,} of {report.raw_tokens:,} tokens out of each request."
    yield f"Archive: {plan.transcript}"
    if report.summaries or report.summaries_pending or report.summary_spending.calls:
        spent = f"; {report.summary_spending}" if report.summary_spending.calls else ""
        yield f"Summaries: {report.summaries} in use, {report.summaries_pending} under way{spent}."


def _rows(shares: Sequence[Share], total: int, *, with_raw: bool) -> Iterator[str]:
    for share in shares:
        name = printable(share.name)
        # The end of a path says more than its start.
        name = name if len(name) <= _NAME else f"{name[:11]}…{name[12 - _NAME :]}"
        raw = f"{share.raw:>10,}" if with_raw else ""
        yield f"  {name:<{_NAME}}{share.sent:>9,}{raw}  {'█' * round(_BAR * share.sent / max(total, 1))}".rstrip()
