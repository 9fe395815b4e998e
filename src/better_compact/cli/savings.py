import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from better_compact.cli import options
from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput
from better_compact.hosts.discovery import project_sessions
from better_compact.insight.recording import Recording
from better_compact.insight.savings import CAVEAT, NO_COMPACTION, Savings
from better_compact.store import Store


@click.command("savings")
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(path_type=Path))
@options.window
@options.ttl
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(files: tuple[Path, ...], window: int | None, ttl: int | None, as_json: bool) -> None:
    """Replay sessions under each preset, and estimate what it saves. Default: this project's sessions.

    It changes nothing and calls no model.
    """
    paths = files or project_sessions(Path.cwd())
    savings, store, errors = Savings(), Store(), Console(stderr=True)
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
            savings.add(recording, recording.policy(window=window, cache_ttl=ttl), partial(progress.advance, task))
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
