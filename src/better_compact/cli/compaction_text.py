"""Shows what a compaction of a file did."""

import json
import shlex

import click

from better_compact.cli.terminal import printable
from better_compact.engine.report import Report
from better_compact.files.rewriting import KEEP_TOKENS, Compaction, FileOptions

_BAR = 24
_FOLDING = "--aggressive also folds old steps."


def show(done: Compaction, options: FileOptions, *, as_json: bool = False) -> None:
    if as_json:
        facts = {
            "file": str(done.file.path),
            "format": done.file.format.name,
            "session": done.file.session,
            "dry_run": options.dry_run,
            "written": done.written and str(done.written),
            "backup": done.backup and str(done.backup),
        }
        click.echo(json.dumps(facts | done.report.as_dict(), indent=2))
    else:
        click.echo(printable("\n".join(_lines(done, options))))
    for warning in done.report.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)


def figures(report: Report) -> list[str]:
    sizes = {"Before": report.tokens_before, "After": report.tokens_after, "Target": report.target}
    largest = max(*sizes.values(), 1)
    lines = [f"  {name:<7}{size:>10,} tokens  {'#' * round(_BAR * size / largest)}" for name, size in sizes.items()]
    if report.stages:
        lines += ["", "Freed by stage", *(f"  {name:<24}{freed:>10,}" for name, freed in report.stages.items())]
    return lines


def _lines(done: Compaction, options: FileOptions) -> list[str]:
    report = done.report
    lines = [f"{done.file.path} ({done.file.format.name})", "", *figures(report), ""]
    if report.summaries or report.summary_spending.calls:
        lines.append(f"Summaries: {report.summaries} ({report.summary_spending}).")
    if not report.compacted:
        could_fold = not options.may_fold and report.tokens_after > 3 * KEEP_TOKENS
        lines.append("Nothing to compact." + (f" {_FOLDING}" if could_fold else ""))
    elif report.tokens_after > report.target and options.target_tokens is None:
        stay = "Typed text and the latest steps stay." if options.aggressive else _FOLDING
        lines.append(f"That is above the target. {stay}")
    if options.dry_run:
        return [*lines, "Dry run: nothing was written."]
    if report.transcript:
        lines.append(f"Archived in {report.transcript}")
    if done.written and done.written.resolve() != done.file.path:
        lines.append(f"Wrote {done.written}")
    elif done.written:
        lines.append(f"To undo: better-compact restore {shlex.quote(done.file.session)}")
    return lines
