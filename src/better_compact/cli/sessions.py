"""`sessions`, and what `savings` shares with it: choosing sessions, going through them, and tables."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import Progress

from better_compact.analysis.catalog import Catalog, Found, in_order_of_counting
from better_compact.analysis.paid import Paid, Till, paid_for, usage_in
from better_compact.cli.terminal import printable
from better_compact.core.glance import age, money
from better_compact.errors import InvalidInput
from better_compact.hosts import project_sessions
from better_compact.store.folder import FolderStore

_SHORTEST_ID, _NARROWEST_TITLE = 8, 8

every_project = click.option("--all", "everywhere", is_flag=True, help="Every project's sessions, on every host.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")


@click.command("sessions")
@every_project
@as_json
def sessions(everywhere: bool, as_json: bool) -> None:
    """List this project's sessions on any host, newest first, with their size, cuts and cost."""
    catalog, till, rows = Catalog(FolderStore()), Till(), list[Paid]()

    def add(found: Found, advance: Callable[[float], object]) -> None:
        file = found.open()
        rows.append(paid_for(catalog, found, file, usage_in(found, file), till))
        advance(1)

    try:
        chosen = choose(catalog, (), everywhere)
    except InvalidInput:
        if not as_json:
            raise
        chosen = []
    go_through(chosen, add, "Reading", catalog.problems, strict=False)
    rows.sort(key=lambda paid: -paid.last_used)
    if as_json:
        click.echo(json.dumps(list(map(_facts, rows)), indent=2))
        return
    now, ids = time.time(), short_ids(rows)
    lines = [("Id", "Host", "Title", "Age", "Tokens", "Cuts", "Cost")]
    for paid in rows:
        size, cost = f"{paid.size:,}" if paid.size else "", money(paid.bill.dollars) if paid.bill.dollars else "unknown"
        cuts = f"{len(paid.account.cuts):,}"
        lines.append((ids[paid.id], paid.found.host, paid.title, age(now - paid.last_used), size, cuts, cost))
    click.echo("\n".join(table(lines, words=3)))


def identity_of(paid: Paid) -> dict[str, Any]:
    host, file = paid.found.host or None, str(paid.found.path)
    return {"id": paid.id, "host": host, "title": paid.title, "file": file, "project": paid.project}


def _facts(paid: Paid) -> dict[str, Any]:
    cuts = [{"at": cut.at, "reason": cut.reason, "before": cut.before, "after": cut.after} for cut in paid.account.cuts]
    return {
        **identity_of(paid),
        "last_used": paid.last_used,
        "tokens": paid.size,
        "cuts": cuts,
        "saved": paid.account.balance.saved,
        "cost": paid.bill.dollars if paid.bill.models - paid.bill.unpriced else None,
    }


def choose(catalog: Catalog, names: Sequence[str], everywhere: bool) -> list[Found]:
    """Those that are named, or all, or else this project's. Never empty."""
    if not (names or everywhere):
        return in_order_of_counting([catalog.at(path, readable=False) for path in project_sessions(Path.cwd())])
    chosen = [*map(catalog.named, names), *(catalog.everything() if everywhere else ())]
    if not chosen:
        raise InvalidInput(" ".join([*catalog.problems, "No session was found on any host. Name a session's file."]))
    return in_order_of_counting(chosen)


def go_through(
    chosen: Sequence[Found],
    add: Callable[[Found, Callable[[float], object]], object],
    doing: str,
    problems: list[str],
    *,
    strict: bool,
) -> None:
    """With a progress bar. Unless `strict`, a file that cannot be read joins the `problems`, which are told last."""
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task(doing, total=len(chosen))
        for done, found in enumerate(chosen):
            progress.update(task, completed=done, description=f"{doing} session {done + 1:,} of {len(chosen):,}")
            try:
                add(found, partial(progress.advance, task))
            except InvalidInput as error:
                if strict:
                    raise
                problems.append(str(error))
    for problem in problems:
        click.echo(printable(f"Skipped: {problem}"), err=True)


def short_ids(rows: Sequence[Paid]) -> dict[str, str]:
    """The start of each id, long enough to tell it from the others. A file with no id goes by its name."""
    lengths = {paid.id: _SHORTEST_ID + paid.id.find("_", 0, 4) + 1 for paid in rows}
    for pair in pairwise(sorted(lengths)):
        for id in pair:
            lengths[id] = max(lengths[id], len(commonprefix(pair)) + 1)  # noqa: RUF071
    return {paid.id: paid.id[: lengths[paid.id]] if paid.found.host else paid.found.path.name for paid in rows}


def table(rows: Sequence[Sequence[str]], words: int) -> list[str]:
    """The first columns hold `words`, and the rest figures. Only the last column of words is ever shortened."""
    cells = [[printable(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    excess = sum(widths) + 2 * (len(widths) - 1) - shutil.get_terminal_size().columns
    widths[words - 1] = min(widths[words - 1], max(widths[words - 1] - excess, _NARROWEST_TITLE))

    def laid_out(cell: str, column: int) -> str:
        width = widths[column]
        if column >= words:
            return cell.rjust(width)
        return set_cell_size(cell, width) if cell_len(cell) <= width else f"{set_cell_size(cell, width - 1)}…"

    return ["  ".join(map(laid_out, row, range(len(row)))).rstrip() for row in cells]
