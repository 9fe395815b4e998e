"""What the person reads. OpenCode shows it as plain text."""

from collections.abc import Iterator, Sequence

from better_compact.engine.breakdown import Breakdown, Share
from better_compact.engine.calibration import Calibration
from better_compact.engine.report import Report
from better_compact.history.text import one_line
from better_compact.hosts.opencode.situation import Situation
from better_compact.plan.model import Plan

_BAR = 16
_NAME = 28
_TOOLS = 6
_HELP = """\
Better Compact prunes old context in stages and archives all that it removes.

/better-compact            compact now
/better-compact context    where the tokens are
/better-compact stats      the active plan
/better-compact help       this text
/better-compact-settings   change the settings (terminal UI)

The model sees none of these. It gets archived content back with its recall tool."""


def help(unknown: str) -> str:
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


def context(situation: Situation, breakdown: Breakdown, plan: Plan | None) -> str:
    sections = {"By kind": breakdown.kinds, "By tool": breakdown.tools[:_TOOLS], "Largest": breakdown.largest}
    lines = list(_size(situation, breakdown))
    for title, shares in sections.items():
        if shares:
            lines += ["", f"{title:<{_NAME + 2}}{'sent':>9}{'raw' if plan else '':>10}".rstrip()]
            lines += _rows(shares, breakdown.sent, with_raw=plan is not None)
    return "\n".join(lines)


def stats(situation: Situation, breakdown: Breakdown, plan: Plan | None) -> str:
    lines = [*_size(situation, breakdown), _terms(situation), _cache(situation), ""]
    if plan is None:
        return "\n".join([*lines, "No plan is active."])
    stubs = sum(edit.text is not None for edit in plan.edits)
    lines += [
        f"The active plan saves {breakdown.raw - breakdown.sent:,} of {breakdown.raw:,} tokens on each request.",
        f"Stubs: {stubs}. Removed: {len(plan.edits) - stubs}. Records: {len(plan.folds)}, "
        f"of which {sum(bool(fold.summary) for fold in plan.folds)} summarized.",
        *(["Freed by its latest cut:"] if plan.stages else []),
        *(f"  {name:<{_NAME}}{round(freed * situation.calibration.scale):>9,}" for name, freed in plan.stages),
    ]
    if (report := situation.session.state.get("report")) and report.summary_spending.calls:
        lines.append(f"Summaries since OpenCode started: {report.summary_spending}.")
    return "\n".join([*lines, f"Archived in {plan.transcript}"])


def _size(situation: Situation, breakdown: Breakdown) -> Iterator[str]:
    window = situation.model.window
    of_window = f" of {window:,} ({breakdown.sent / window:.0%})" if window else ""
    yield f"Context: about {breakdown.sent:,} tokens{of_window}."
    if situation.calibration == Calibration():
        yield "The system prompt and tools are not counted until the next reply."


def _terms(situation: Situation) -> str:
    policy = situation.policy
    if situation.refusal:
        return situation.refusal
    if not policy.automatic:
        return f"Preset {policy.preset.name}: compacts only on /better-compact."
    return f"Preset {policy.preset.name}: compacts at {policy.trigger:,}, down to {policy.target():,}."


def _cache(situation: Situation) -> str:
    if (expiry := situation.expiry) is None:
        return "Prompt cache: not known."
    minutes, seconds = divmod(round(expiry - situation.now), 60)
    return f"Prompt cache: {minutes}:{seconds:02} left." if expiry > situation.now else "Prompt cache: expired."


def _rows(shares: Sequence[Share], total: int, *, with_raw: bool) -> Iterator[str]:
    for share in shares:
        name = "".join(letter if letter.isprintable() else "?" for letter in share.name)
        # The end of a path says more than its start.
        name = name if len(name) <= _NAME else f"{name[:11]}…{name[12 - _NAME :]}"
        raw = f"{share.raw:>10,}" if with_raw else ""
        yield f"  {name:<{_NAME}}{share.sent:>9,}{raw}  {'█' * round(_BAR * share.sent / max(total, 1))}".rstrip()
