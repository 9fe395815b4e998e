"""`savings`."""

import json
import shutil
import textwrap
from collections.abc import Iterator
from datetime import date
from typing import Any

import click

from better_compact.analysis.catalog import Catalog
from better_compact.analysis.paid import Bill
from better_compact.analysis.savings import CAVEAT, NO_COMPACTION, Row, Savings
from better_compact.cli.sessions import as_json, choose, every_project, go_through, identity_of, short_ids, table
from better_compact.cli.terminal import printable, ttl, window
from better_compact.core.glance import money, saving
from better_compact.core.ledger import Balance
from better_compact.core.policy import PRESETS, Options
from better_compact.formats.models import is_assumed
from better_compact.hosts import host_named
from better_compact.store.folder import FolderStore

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
