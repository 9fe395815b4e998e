"""`savings`, `context` and `report`."""

import json
import math
import os
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from better_compact.analysis.replay import Recording
from better_compact.analysis.report import archived_in, report_page
from better_compact.analysis.savings import CAVEAT, NO_COMPACTION, Savings
from better_compact.cli.terminal import printable, ttl, window
from better_compact.core.policy import PRESETS, HostState
from better_compact.engine.session import Session
from better_compact.engine.status import Share, Status
from better_compact.errors import InvalidInput
from better_compact.files.base import SessionFile
from better_compact.files.compaction import USUAL_WINDOW
from better_compact.files.reading import read_session, reading_errors
from better_compact.files.writing import write_copy
from better_compact.hosts import project_sessions
from better_compact.store.folder import FolderStore

_BAR = 24
_MOST_ROWS = 8


@click.command("savings")
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(path_type=Path))
@window
@ttl
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def savings(files: tuple[Path, ...], window: int | None, ttl: int | None, as_json: bool) -> None:
    """Replay sessions under each preset, and estimate what it saves. Default: this project's sessions.

    It changes nothing and calls no model.
    """
    paths = files or project_sessions(Path.cwd())
    savings, store, errors = Savings(), FolderStore(), Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Replaying", total=len(paths))
        for path in paths:
            try:
                recording = Recording.read(store, path)
            except InvalidInput as error:
                if files:
                    raise
                errors.print(printable(f"Skipped: {error}"), markup=False, highlight=False, emoji=False)
                continue
            savings.add(recording, recording.state(window=window, cache_ttl=ttl), partial(progress.advance, task))
    if as_json:
        click.echo(json.dumps({**asdict(savings), "caveat": CAVEAT}, indent=2))
    else:
        _show(savings)


def _show(savings: Savings) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Sessions: {savings.sessions:,}. Requests: {savings.requests:,}. Edits: {savings.edits:,}.\n")
    table = Table("Preset", box=None, pad_edge=False)
    for heading in ("Input tokens", "Largest request", "Input bill", "Saved", "Compactions", "Re-reads risked"):
        table.add_column(heading, justify="right")
    whole = savings.totals[NO_COMPACTION].dollars
    for name, total in savings.totals.items():
        bill = f"${total.dollars:,.2f}" if whole else "unknown"
        saved = f"{1 - total.dollars / whole:.0%}" if whole and name != NO_COMPACTION else ""
        counts = f"{total.compactions:,}", f"{total.rereads:,}"
        table.add_row(name, f"{total.tokens:,}", f"{total.largest_request:,}", bill, saved, *counts)
    console.print(table, "", *(printable(f"Replayed with {each}.") for each in savings.assumptions), sep="\n")
    if savings.unpriced_sessions:
        console.print(f"Sessions left out of the bill, as their model has no known price: {savings.unpriced_sessions}.")
    console.print(
        'The bill is an estimate at list prices. "none" sends the whole history, even past the window. '
        f"A re-read is risked when an edit replaces a line that had left the view. {CAVEAT}"
    )


@click.command("context")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@window
@ttl
def context(file: Path | None, window: int | None, ttl: int | None) -> None:
    """Show where a session's tokens are, its plan and its cache. Default: this folder's newest, on any host."""
    session = read_session(file or project_sessions(Path.cwd())[0])
    status = _status_of(session, ttl)
    breakdown, plan = status.breakdown, status.plan
    window = window or (plan.window if plan else session.window) or USUAL_WINDOW
    console = Console(markup=False, highlight=False, emoji=False, safe_box=True)

    about = ", ".join(filter(None, (session.format.name, session.model)))
    console.print(printable(f"{session.path} ({about})\n"), soft_wrap=True)
    console.print(f"Context {_bar(breakdown.sent, window)} about {breakdown.sent:,} of {window:,} tokens")
    console.print(f"Cache   {_cache(status)}")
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


def _status_of(file: SessionFile, ttl: float | None) -> Status:
    session, ttl = Session(FolderStore(), file.session, file.format), ttl or file.cache_ttl
    with reading_errors(file.path):
        session.update(file.messages, owned=True)
        history, calibration = session.conversation.history, file.calibration(session.conversation)
        times = [file.time_of(file.messages[history.items[step].place.message]) for step in list(history.steps)[-1:]]
    last = session.last_request
    used = max(filter(None, [*times, last.at if last else None]), default=None)
    state = HostState(
        window=file.window or USUAL_WINDOW,
        # Usage in the file is of what was sent under the plan, which only the live session has allowed for.
        model=last.model if last and session.stored_plan() else None,
        now=time.time(),
        overhead=file.overhead,
        calibration=calibration,
        cache_ttl=ttl,
        cache_expiry=math.inf if used is None else used + (ttl or 0),
    )
    return session.status(state)


def _cache(status: Status) -> str:
    if status.cache_left is None:
        return "not known: the file has no times."
    ttl = status.cache_ttl
    left = min(round(status.cache_left), ttl or 0)
    if ttl is None:
        return f"last used {timedelta(seconds=-left)} ago. Its lifetime is not known; give it with --ttl."
    if left <= 0:
        return f"{_bar(0, ttl)} expired {timedelta(seconds=-left)} ago; a cut is free"
    return f"{_bar(left, ttl)} {timedelta(seconds=left)} left of {timedelta(seconds=ttl)}"


def _plan(status: Status) -> str:
    if plan := status.plan:
        raw = f"{status.breakdown.raw:,} tokens without it"
        return f"active: {len(plan.edits):,} items pruned, {len(plan.folds):,} archive records; {raw}"
    stubs = sum(1 for item in status.history.items if archived_in(item))
    return f"written into the file: {stubs:,} stubs and records" if stubs else "none"


@click.command("report")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="better-compact-report.html",
    metavar="PAGE",
    help="Default: better-compact-report.html.",
)
@click.option("--preset", type=click.Choice(list(PRESETS)), default="light", help="Default: light.")
@window
@ttl
def report(file: Path, output: Path, preset: str, window: int | None, ttl: int | None) -> None:
    """Replay the session in FILE, and write one self-contained HTML page about its compaction."""
    store = FolderStore()
    recording = Recording.read(store, file)
    if output.exists() and output.samefile(file):
        raise InvalidInput(f"The output is the session itself, {file}. Name another file.")
    state = recording.state(window=window, cache_ttl=ttl)
    write_copy(output, [report_page(store, recording, state, PRESETS[preset])])
    click.echo(printable(f"Wrote {output}. It holds the session's tool output, so read it before you share it."))
