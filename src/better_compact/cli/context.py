import os
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from better_compact.cli import options
from better_compact.cli.terminal import printable
from better_compact.engine.breakdown import Share
from better_compact.files.compaction import USUAL_WINDOW
from better_compact.files.reading import read_session
from better_compact.hosts.discovery import project_sessions
from better_compact.insight.status import Status
from better_compact.store import Store

_BAR = 24
_MOST_ROWS = 8


@click.command("context")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@options.window
@options.ttl
def command(file: Path | None, window: int | None, ttl: int | None) -> None:
    """Show where a session's tokens are, its plan and its cache. Default: this folder's newest, on any host."""
    session = read_session(file or project_sessions(Path.cwd())[0])
    status = Status.of(Store(), session)
    breakdown, plan = status.breakdown, status.plan
    window = window or (plan.window if plan else session.window) or USUAL_WINDOW
    console = Console(markup=False, highlight=False, emoji=False, safe_box=True)

    about = ", ".join(filter(None, (session.format.name, session.model)))
    console.print(printable(f"{session.path} ({about})\n"), soft_wrap=True)
    console.print(f"Context {_bar(breakdown.sent, window)} about {breakdown.sent:,} of {window:,} tokens")
    console.print(f"Cache   {_cache(status.last_request, ttl or session.cache_ttl)}")
    console.print(f"Plan    {_plan(status)}")
    project = f"{session.project or Path.cwd()}{os.sep}"
    sections = {
        "Freed by the plan's last cut": [Share(name, freed, freed) for name, freed in status.stages.items()],
        "By kind": breakdown.kinds,
        "By tool": breakdown.tools[:_MOST_ROWS],
        "Largest items": [share._replace(name=share.name.replace(project, "")) for share in breakdown.largest],
    }
    for title, shares in sections.items():
        if shares:
            console.print(f"\n{title}", style="bold")
            console.print(_bars(shares, max(share.sent for share in shares), console.width))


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


def _cache(last_request: float | None, ttl: float | None) -> str:
    if last_request is None:
        return "not known: the file has no times."
    idle = max(round(time.time() - last_request), 0)
    if ttl is None:
        return f"last used {timedelta(seconds=idle)} ago. Its lifetime is not known; give it with --ttl."
    if idle >= ttl:
        return f"{_bar(0, ttl)} expired {timedelta(seconds=idle - ttl)} ago; a cut is free"
    return f"{_bar(ttl - idle, ttl)} {timedelta(seconds=ttl - idle)} left of {timedelta(seconds=ttl)}"


def _plan(status: Status) -> str:
    if plan := status.plan:
        raw = f"{status.breakdown.raw:,} tokens without it"
        return f"active: {len(plan.edits):,} items pruned, {len(plan.folds):,} archive records; {raw}"
    return f"written into the file: {status.stubs:,} stubs and records" if status.stubs else "none"
