"""`sessions` and `savings`."""

import json
import shutil
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import Progress

from better_compact.analysis.paid import Bill, Catalog, Found, Paid, Till, in_order_of_counting, paid_for, usage_in
from better_compact.analysis.savings import CAVEAT, NO_COMPACTION, Row, Savings
from better_compact.cli import printable, ttl, window
from better_compact.core.ledger import Balance, age, money, saving
from better_compact.core.policy import PRESETS, Options
from better_compact.errors import InvalidInput
from better_compact.formats.models import is_assumed
from better_compact.hosts import host_named, project_sessions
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
        click.echo(json.dumps(list(map(_session_facts, rows)), indent=2))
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


def _session_facts(paid: Paid) -> dict[str, Any]:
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


# What the sessions would have cost under each preset.

_BAR = 24
_WORTH_IT = 0.98
"""A preset that would cost more of what was paid is not recommended: the replay is no more exact."""


@click.command("savings")
@click.argument("names", metavar="[ID_OR_FILE]...", nargs=-1)
@every_project
@window
@ttl
@as_json
def savings(names: tuple[str, ...], everywhere: bool, window: int | None, ttl: int | None, as_json: bool) -> None:
    """Show what sessions cost, why, and what each preset would have cost. Default: this project's sessions.

    It changes nothing and calls no model.
    """
    catalog = Catalog(FolderStore())
    savings = Savings(catalog, window, ttl)
    go_through(choose(catalog, names, everywhere), savings.add, "Replaying", catalog.problems, strict=bool(names))
    savings.rows.sort(key=lambda row: -row.dollars)
    if as_json:
        click.echo(json.dumps(_facts(savings), indent=2))
        return
    # The sessions come first, so that however many there are, the last screen holds the answer.
    sections = _sessions(savings), _paid(savings), _presets(savings), _wrapped(*_notes(savings)), _next(savings)
    click.echo("\n\n".join(filter(None, map("\n".join, sections))))


def _sessions(savings: Savings) -> list[str]:
    ids = short_ids([row.paid for row in savings.rows])
    lines = [["Session", "Host", "Title", "Paid", *PRESETS]]
    for row in savings.rows:
        changes = (_change(row.dollars_under(name), row.dollars, row.presets[name].ratio) for name in PRESETS)
        lines.append([ids[row.paid.id], row.paid.found.host, row.paid.title, _amount(row.dollars), *changes])
    changes = (_total_change(savings, name) for name in PRESETS)
    return table([*lines, ["Total", "", "", _amount(savings.dollars), *changes]], words=3)


def _paid(savings: Savings) -> list[str]:
    bill, days = savings.bill, sorted(date.fromtimestamp(min(row.paid.last_used, 1e11)) for row in savings.rows)
    if not bill.dollars:
        return []
    span = " to ".join(dict.fromkeys(map(str, (days[0], days[-1]))))
    share = f", {bill.subagents / bill.dollars:.0%} of it for subagents" if bill.subagents else ""
    heading = f"You paid {money(bill.dollars)} for {_some(len(savings.rows), 'session')} ({span}){share}."
    causes = [(f"  {cause}", money(part), f"{part / bill.dollars:.0%}") for cause, part in bill.causes.items()]
    bars = ("█" * round(_BAR * part / bill.dollars) for part in bill.causes.values())
    return [*_wrapped(heading), *(f"{line}  {bar}".rstrip() for line, bar in zip(table(causes, 1), bars, strict=True))]


def _presets(savings: Savings) -> list[str]:
    lines = [["With preset", "Bill", "Change", "Input", "Dearer in", "Cuts", "Re-reads"]]
    lines.append(["  none, as paid", _amount(savings.dollars), *[""] * 5])
    for name in PRESETS:
        total = savings.totals[name]
        bill = _amount(savings.dollars_under(name)), _total_change(savings, name), _change(0, 0, total.bill_over_paid)
        dearer = f"{total.dearer_sessions:,} of {len(savings.rows):,}"
        lines.append([f"  {name}", *bill, dearer, f"{total.compactions:,}", f"{total.rereads:,}"])
    return table(lines, words=1)


def _notes(savings: Savings) -> Iterator[str]:
    bill, rows = savings.bill, savings.rows
    if cuts := sum(len(row.paid.account.cuts) for row in rows):
        yield f"Cuts really made: {cuts:,}. {saving(_balance(savings))}"
    if unmetered := sum(not row.paid.bill.requests and bool(row.estimated) for row in rows):
        yield f"With no usage on file, and so estimated: {_some(unmetered, 'session')}."
    if bill.unrecorded_summaries >= 0.005:
        yield f"The host's summaries took about {money(bill.unrecorded_summaries)} more, which no file records."
    if assumed := sorted(filter(is_assumed, bill.models - bill.unpriced)):
        yield f"Priced as the newest known model of its family: {', '.join(assumed)}."
    if unpriced := sorted(bill.unpriced | {row.model for row in rows if not row.is_priced and not row.dollars}):
        yield f"Left out, with no known price: {', '.join(name or 'an unnamed model' for name in unpriced)}."
    yield (
        "These are list prices. On a subscription, money stands in for quota. The presets are a replay of the same "
        "actions, re-reads included, and not a measure of task success."
    )


def _next(savings: Savings) -> list[str]:
    default, rows = Options().preset.name, savings.rows
    ratios = {name: savings.totals[name].bill_over_paid or 1 for name in PRESETS}
    best = default if ratios[default] <= _WORTH_IT else min(ratios, key=ratios.__getitem__)
    steps = []
    if ratios[best] <= _WORTH_IT:
        for row in {row.paid.found.host: row for row in rows if row.paid.found.host}.values():
            host, reader = host_named(row.paid.found.host), row.paid.found.reader
            if reader and reader.live_command:
                steps.append((f"better-compact {reader.live_command}", f"runs {host.title} with cuts"))
            elif not host.is_installed():
                steps.append((f"better-compact install {host.name}", f"turns cuts on in {host.title}"))
        steps += [(f'"preset": "{best}"', "in your settings")] if best != default else []
    if rows and rows[0].paid.found.id:
        steps.append(
            (f"better-compact report {short_ids([row.paid for row in rows])[rows[0].paid.id]}", "draws the dearest")
        )
    verdict = [] if ratios[best] <= _WORTH_IT else ["No preset would have lowered this bill."]
    return verdict + table([("" if at else "Next:", *step) for at, step in enumerate(steps)], 3) if steps else verdict


def _facts(savings: Savings) -> dict[str, Any]:
    totals = {
        name: {
            **{key: getattr(total, key) for key in ("tokens", "largest_request", "dollars", "compactions", "rereads")},
            "bill_over_paid": total.bill_over_paid,
            "whole_bill": savings.dollars_under(name),
            "dearer_sessions": total.dearer_sessions,
        }
        for name, total in savings.totals.items()
    }
    estimated = savings.dollars - savings.bill.dollars
    return {
        "paid": _bill_facts(savings.bill, estimated) | {"replayed_input": savings.totals[NO_COMPACTION].priced.paid},
        "totals": totals,
        "sessions": len(savings.rows),
        "requests": savings.requests,
        "edits": savings.edits,
        "unpriced_sessions": sum(not row.is_priced for row in savings.rows),
        "assumptions": list(dict.fromkeys(row.conditions for row in savings.rows)),
        "by_session": list(map(_row_facts, savings.rows)),
        "caveat": CAVEAT,
    }


def _row_facts(row: Row) -> dict[str, Any]:
    ratios = {name: row.presets[name].ratio for name in PRESETS}
    return identity_of(row.paid) | {"paid": _bill_facts(row.paid.bill, row.estimated), "bill_over_paid": ratios}


def _bill_facts(bill: Bill, estimated: float) -> dict[str, Any]:
    return {
        "dollars": bill.dollars + estimated,
        "causes": bill.causes,
        "estimated": estimated,
        "tokens": bill.tokens,
        "requests": bill.requests,
        "subagents": bill.subagents,
        "unrecorded_summaries": bill.unrecorded_summaries,
        "unpriced_models": sorted(bill.unpriced),
    }


def _balance(savings: Savings) -> Balance:
    balances = [row.paid.account.balance for row in savings.rows]
    return Balance(sum(each.saved for each in balances), sum(each.unsent for each in balances))


def _total_change(savings: Savings, preset: str) -> str:
    return _change(savings.dollars_under(preset), savings.dollars, savings.totals[preset].bill_over_paid)


def _change(dollars: float, paid: float, ratio: float | None) -> str:
    """Of the whole bill. Where that has no price, `ratio` gives that of the input."""
    ratio = dollars / paid if paid else ratio
    return "" if ratio is None else f"{ratio - 1:+.0%}" if round(ratio, 2) != 1 else "0%"


def _amount(dollars: float) -> str:
    return money(dollars) if dollars else "unknown"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _wrapped(*paragraphs: str) -> list[str]:
    width = max(min(shutil.get_terminal_size().columns, 100), 40)
    return [line for paragraph in paragraphs for line in textwrap.wrap(printable(paragraph), width)]
