"""`sessions`, and how it and `savings` choose sessions, go through them and lay out a table."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from better_compact.analysis.bill import Deduplicator
from better_compact.analysis.catalog import Catalog, Found, in_order_of_counting
from better_compact.analysis.paid import Paid, paid_for, quota_in_words, usage_in
from better_compact.cli.terminal import printable
from better_compact.core.ledger_text import age, money
from better_compact.errors import InvalidInput
from better_compact.hosts import project_sessions
from better_compact.store.folder import FolderStore

_SHORTEST_ID, _NARROWEST_TITLE = 8, 8
_SECONDS_BETWEEN_LINES = 3

every_project = click.option("--all", "everywhere", is_flag=True, help="Every project's sessions, on every host.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")


@click.command("sessions")
@every_project
@as_json
def sessions(everywhere: bool, as_json: bool) -> None:
    """List this project's sessions on any host, newest first, with their size, cuts and cost."""
    catalog, counted, rows = Catalog(FolderStore()), Deduplicator(), list[Paid]()

    def add(found: Found, advance: Callable[[float], object]) -> None:
        file = found.open()
        rows.append(paid_for(catalog, found, file, usage_in(found, file), counted))
        advance(1)

    try:
        chosen = choose(catalog, (), everywhere)
    except InvalidInput:
        if not as_json:
            raise
        chosen = []
    go_through(chosen, add, "Reading", catalog.problems, strict=False, as_json=as_json)
    rows.sort(key=lambda paid: -paid.last_used)
    if as_json:
        click.echo(json.dumps(list(map(_session_facts, rows)), indent=2))
        return
    now, ids = time.time(), short_ids(rows)
    lines: list[tuple[str, ...]] = [("Id", "Host", "Title", "Age", "Tokens", "Cuts", "Cost")]
    for paid in rows:
        size, cost = f"{paid.size:,}" if paid.size else "", money(paid.bill.dollars) if paid.bill.dollars else "unknown"
        cuts = f"{paid.account.cuts_made:,}"
        lines.append((ids[paid.id], paid.found.host, paid.title, age(now - paid.last_used), size, cuts, cost))
    if any(paid.quota for paid in rows):
        used = ["Quota used", *(quota_in_words(paid.quota) for paid in rows)]
        lines = [(*line, cell) for line, cell in zip(lines, used, strict=True)]
    click.echo("\n".join(table(lines, words=3)))


def common_facts(paid: Paid) -> dict[str, Any]:
    return {
        "id": paid.id,
        "host": paid.found.host or None,
        "title": paid.title,
        "file": str(paid.found.path),
        "project": paid.project,
        "refetches": paid.account.balance.refetched.calls,
        "subscription": paid.account.weights is not None,
        "quota_used": [{"minutes": minutes, "percent": percent} for minutes, percent in paid.quota.items()],
    }


def _session_facts(paid: Paid) -> dict[str, Any]:
    balance, weights = paid.account.balance, paid.account.weights
    cuts = [{"at": cut.at, "reason": cut.reason, "before": cut.before, "after": cut.after} for cut in paid.account.cuts]
    return {
        **common_facts(paid),
        "last_used": paid.last_used,
        "tokens": paid.size,
        "cuts": cuts,
        "saved": None if weights else balance.saved,
        "quota_change": sorted(balance.quota_changes(weights)) if weights else None,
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
    as_json: bool,
) -> None:
    """Unless `strict`, a file that cannot be read joins the `problems`, which are told last.

    A terminal gets a progress bar. Elsewhere a long run says now and then how far it is, unless a program reads it.
    """
    errors, told_at = Console(stderr=True), time.monotonic()
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task(doing, total=len(chosen))
        for done, found in enumerate(chosen):
            description = f"{doing} session {done + 1:,} of {len(chosen):,}"
            progress.update(task, completed=done, description=description)
            if not (errors.is_terminal or as_json) and time.monotonic() > told_at + _SECONDS_BETWEEN_LINES:
                click.echo(description, err=True)
                told_at = time.monotonic()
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
    cells = [[Text(printable(" ".join(cell.splitlines())), no_wrap=True) for cell in row] for row in rows]
    columns = [Column(justify="left" if at < words else "right", no_wrap=at != words - 1) for at in range(len(rows[0]))]
    grid = Table.grid(*columns, padding=(0, 2))
    for row in cells:
        grid.add_row(*row)
    # To fit a narrow terminal rich would shorten ids and figures too, so the table may be wider than one.
    columns[words - 1].max_width = _NARROWEST_TITLE
    narrowest = Console(width=sys.maxsize).measure(grid).maximum
    columns[words - 1].max_width = None
    console = Console(width=max(shutil.get_terminal_size().columns, narrowest))
    return ["".join(segment.text for segment in line).rstrip() for line in console.render_lines(grid)]
