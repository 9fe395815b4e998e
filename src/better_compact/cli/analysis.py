"""`context` and `report`: where one session's tokens are, and what became of them."""

import os
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from better_compact.analysis.catalog import Catalog
from better_compact.analysis.context import Context, archived_in, context_of
from better_compact.cli.options import ttl, window
from better_compact.cli.terminal import printable
from better_compact.core.ledger_text import ledger_lines
from better_compact.core.options import PRESETS, Options
from better_compact.engine.breakdown import Share
from better_compact.errors import InvalidInput
from better_compact.files.writing import write_copy
from better_compact.hosts import project_sessions
from better_compact.store.folder import FolderStore

_BAR = 24
_MOST_ROWS = 8
_USUAL_PRESET = Options().preset.name


@click.command("context")
@click.argument("name", metavar="[ID_OR_FILE]", required=False)
@window
@ttl
def context(name: str | None, window: int | None, ttl: int | None) -> None:
    """Show where a session's tokens are, its plan and its cache. Default: this folder's newest, on any host."""
    now = _context_named(name, window, ttl)
    file, breakdown = now.file, now.breakdown
    console = Console(markup=False, highlight=False, emoji=False, safe_box=True)

    about = ", ".join(filter(None, (file.format.name, file.model)))
    size = now.paid.size if now.is_proxied and not now.plan and now.paid.size else breakdown.sent
    lines = [
        f"{file.path} ({about})\n",
        f"Context {_bar(size, now.window)} about {size:,} of {now.window:,} tokens",
        f"Cache   {_cache(now)}",
        f"Plan    {_plan(now)}",
        *(["", *ledger_lines(now.paid.account, time.time())] if now.paid.account.cuts else []),
    ]
    if saved := now.fixed.saving(in_money=not now.paid.account.weights):
        lines += ["", saved]
    console.print(printable("\n".join(lines)), soft_wrap=True)
    project = f"{file.project or Path.cwd()}{os.sep}"
    sections = {
        "Freed by the plan's last cut": [Share(name, freed, freed) for name, freed in now.stages.items()],
        "By kind": breakdown.kinds,
        "By tool": breakdown.tools[:_MOST_ROWS],
        "Largest items": [share._replace(name=share.name.replace(project, "")) for share in breakdown.largest],
    }
    for title, shares in sections.items():
        if shares:
            console.print(f"\n{title}", style="bold")
            console.print(_bars(shares, max(share.sent for share in shares), console.width))
    if fixed := now.fixed.in_words(time.time()):
        console.print(printable("\n".join(["", *fixed])), soft_wrap=True)


def _context_named(name: str | None, window: int | None, ttl: int | None) -> Context:
    catalog = Catalog(FolderStore())
    found = catalog.at(project_sessions(Path.cwd())[0]) if name is None else catalog.named(name)
    return context_of(catalog, found, window=window, ttl=ttl)


def _bars(shares: Iterable[Share], whole: int, width: int) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True, overflow="ellipsis", width=max(min(width - _BAR - 14, 60), 10))
    table.add_column(justify="right", width=10)
    table.add_column(style="cyan")
    for share in shares:
        table.add_row(f"  {printable(share.name)}", f"{share.sent:,}", _bar(share.sent, whole))
    return table


def _bar(part: float, whole: float) -> str:
    filled = min(round(_BAR * part / max(whole, 1)), _BAR)
    return "█" * filled + "░" * (_BAR - filled)


def _cache(now: Context) -> str:
    if now.has_changed:
        return "cold: the session has been rewritten since its last request"
    if now.last_used is None:
        return "not known: the file has no times."
    ttl, idle = now.cache_ttl, max(round(time.time() - now.last_used), 0)
    if ttl is None:
        return f"last used {timedelta(seconds=idle)} ago. Its lifetime is not known; give it with --ttl."
    if idle >= ttl:
        return f"{_bar(0, ttl)} expired {timedelta(seconds=idle - ttl)} ago; a cut is free"
    return f"{_bar(ttl - idle, ttl)} {timedelta(seconds=ttl - idle)} left of {timedelta(seconds=ttl)}"


def _plan(now: Context) -> str:
    if plan := now.plan:
        raw = f"{now.breakdown.raw:,} tokens without it"
        return f"active: {len(plan.edits):,} items pruned, {len(plan.folds):,} archive records; {raw}"
    if now.is_proxied:
        return "active in the proxy. The sizes below are of the file, without it"
    stubs = sum(1 for item in now.history.items if archived_in(item))
    count = f"{stubs:,} stubs and records" if stubs > 1 else "one stub or record"
    return f"written into the file: {count}" if stubs else "none"


@click.command("report")
@click.argument("name", metavar="[ID_OR_FILE]", required=False)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="better-compact-report.html",
    metavar="PAGE",
    help="Default: better-compact-report.html.",
)
@click.option("--preset", type=click.Choice(list(PRESETS)), default=_USUAL_PRESET, help=f"Default: {_USUAL_PRESET}.")
@window
@ttl
def report(name: str | None, output: Path, preset: str, window: int | None, ttl: int | None) -> None:
    """Write one self-contained HTML page about a session: its bill, its cuts, and its context.

    Default: this folder's newest session, on any host.
    """
    from better_compact.analysis.report import report_page
    from better_compact.analysis.savings import under_preset
    from better_compact.settings import SettingsSource

    now = _context_named(name, window, ttl)
    for own in (now.file.path, now.file.path.parent):
        if output.exists() and own.exists() and output.samefile(own):
            raise InvalidInput(f"The output is the session itself, {own}. Name another file.")
    options = under_preset(SettingsSource().load().settings.options, PRESETS[preset])
    write_copy(output, [report_page(FolderStore(), now, options)])
    click.echo(printable(f"Wrote {output}. It holds the session's tool output, so read it before you share it."))
