"""`savings`: what the sessions cost, and what they would have cost under each preset."""

import json
import re
import shutil
import textwrap
import time
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from typing import Any

import click

from better_compact.analysis.bill import Bill
from better_compact.analysis.catalog import Catalog
from better_compact.analysis.fixed_part import FixedPart
from better_compact.analysis.paid import fixed_part_of, quota_in_words
from better_compact.analysis.replay_cache import ReplayCache
from better_compact.analysis.savings import CAVEAT, NO_COMPACTION, Replayed, Row, Savings, Total
from better_compact.cli.options import ttl, window
from better_compact.cli.spending import as_json, choose, common_facts, every_project, go_through, short_ids, table
from better_compact.cli.terminal import printable
from better_compact.core.ledger_text import counted, harm, money, percent_range, saving
from better_compact.core.options import PRESETS, Options
from better_compact.core.prices import CHATGPT_WEIGHTS, CLAUDE_WEIGHTS, Weights
from better_compact.errors import InvalidInput
from better_compact.formats.model_table import is_assumed
from better_compact.hosts import host_named
from better_compact.settings import SettingsSource
from better_compact.store.folder import FolderStore

_BAR = 24
_WORTH_IT = 0.98
"""A preset that would cost more of what was paid is not recommended: the replay is no more exact."""
_PAYERS = {None: "by the token", CLAUDE_WEIGHTS: "Claude plan", CHATGPT_WEIGHTS: "ChatGPT plan"}
_SECONDS = {"h": 3_600, "d": 86_400, "w": 7 * 86_400}


def _moment(_context: click.Context, _option: click.Parameter, given: str | None) -> float:
    if given is None:
        return 0
    if span := re.fullmatch(r"([0-9]{1,5}) ?(h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)", given.strip().lower()):
        return time.time() - int(span[1]) * _SECONDS[span[2][0]]
    try:
        return datetime.fromisoformat(given.strip()).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter("Give a date such as 2026-03-01, or a span such as 12h, 7d or 2w.") from None


@click.command("savings")
@click.argument("names", metavar="[ID_OR_FILE]...", nargs=-1)
@every_project
@click.option("--since", metavar="WHEN", callback=_moment, help="Count only requests since a date, or 12h, 7d, 2w ago.")
@click.option(
    "--subscription/--no-subscription", default=None, help="Whether a subscription pays. Default: what the host shows."
)
@window
@ttl
@as_json
def savings(
    names: tuple[str, ...],
    everywhere: bool,
    since: float,
    subscription: bool | None,
    window: int | None,
    ttl: int | None,
    as_json: bool,
) -> None:
    """Show what sessions cost, why, and what each preset would have cost. Default: this project's sessions.

    It changes no session and calls no model.
    """
    catalog, loaded = Catalog(FolderStore()), SettingsSource().load()
    for problem in loaded.problems:
        click.echo(printable(f"Warning: {problem}"), err=True)
    cache = ReplayCache(catalog.store.home, Replayed)
    savings = Savings(catalog, loaded.settings.options, cache, window, ttl, since, subscription)
    chosen = [found for found in choose(catalog, names, everywhere) if not 0 < found.last_written < since]
    go_through(chosen, savings.add, "Replaying", catalog.problems, strict=bool(names), as_json=as_json)
    cache.drop_old_entries()
    total = Total(sorted(savings.rows, key=lambda row: -row.dollars))
    fixed = fixed_part_of(catalog, [row.paid for row in total.rows])
    if as_json:
        click.echo(json.dumps(_facts(total) | {"fixed_part": _fixed_facts(fixed, total)}, indent=2))
        return
    if since and not total.rows:
        raise InvalidInput(
            f"No session was used since {datetime.fromtimestamp(since):%Y-%m-%d %H:%M}. Go further back."
        )
    # The sessions come first, so that however many there are, the last screen holds the answer.
    sections = [_sessions(total), _meters(total.rows), _fixed(fixed, total)]
    for weights, part in total.by_payer().items():
        sections += [_paid(part, weights, since), _quota_presets(part) if weights else _presets(part)]
        sections.append(_wrapped(*_real_cuts(part, weights)))
    sections += [_wrapped(*_notes(total)), _next(total)]
    click.echo("\n\n".join(filter(None, map("\n".join, sections))))


def _sessions(total: Total) -> list[str]:
    ids, parts = short_ids([row.paid for row in total.rows]), total.by_payer()

    def figures(part: Total) -> list[str]:
        return [_amount(part.dollars), *(_change(part, name) for name in PRESETS)]

    lines = [["Session", "Host", "Title", "List price" if any(parts) else "Paid", *PRESETS]]
    lines += ([ids[row.paid.id], row.paid.found.host, row.paid.title, *figures(Total([row]))] for row in total.rows)
    lines += (["Total", _PAYERS[payer] if len(parts) > 1 else "", "", *figures(part)] for payer, part in parts.items())
    return table(lines, words=3)


def _meters(rows: Sequence[Row]) -> list[str]:
    ids = short_ids([row.paid for row in rows])
    lines = [(ids[row.paid.id], row.paid.title, quota_in_words(row.paid.quota)) for row in rows if row.paid.quota]
    return table([("Session", "Title", "Quota used, by the host's meter"), *lines], words=2) if lines else []


def _fixed(fixed: FixedPart, total: Total) -> list[str]:
    saved = fixed.saving(in_money=not any(total.by_payer()))
    return [*map(printable, fixed.in_words(time.time())), *(["", *_wrapped(saved)] if saved else [])]


def _paid(total: Total, weights: Weights | None, since: float) -> list[str]:
    bill, days = total.bill, sorted(date.fromtimestamp(min(row.paid.last_used, 1e11)) for row in total.rows)
    if not bill.dollars:
        return []
    span = " to ".join(dict.fromkeys(map(str, (date.fromtimestamp(since) if since > 0 else days[0], days[-1]))))
    share = f", {bill.subagents / bill.dollars:.0%} of it for subagents" if bill.subagents else ""
    sessions = counted(len(total.rows), "session")
    heading = f"You paid {money(bill.dollars)} for {sessions} ({span}){share}."
    if weights:
        heading = (
            f"{sessions} ran on a {_PAYERS[weights]} ({span}). At list prices that is {money(bill.dollars)}{share}."
        )
    causes = [(f"  {cause}", money(part), f"{part / bill.dollars:.0%}") for cause, part in bill.causes.items()]
    bars = ("█" * round(_BAR * part / bill.dollars) for part in bill.causes.values())
    return [*_wrapped(heading), *(f"{line}  {bar}".rstrip() for line, bar in zip(table(causes, 1), bars, strict=True))]


def _presets(total: Total) -> list[str]:
    lines = [["With preset", "Bill", "Change", "Input", "Higher in", "Cuts", "Re-reads"]]
    lines.append(["  none, as paid", _amount(total.dollars), *[""] * 5])
    for name in PRESETS:
        bill = _amount(total.dollars_under(name)), _change(total, name), _percent(total.bill_over_paid(name))
        lines.append([f"  {name}", *bill, *_counts(total, name)])
    return table(lines, words=1)


def _quota_presets(total: Total) -> list[str]:
    lines = [["With preset", "Quota, estimated", "Higher in", "Cuts", "Re-reads"]]
    return table([*lines, *([f"  {name}", _change(total, name), *_counts(total, name)] for name in PRESETS)], words=1)


def _counts(total: Total, preset: str) -> list[str]:
    figures = total.figures(preset)
    cuts, rereads = sum(each.compactions for each in figures), sum(each.rereads for each in figures)
    costlier = sorted(set(total.costlier_by_weight(preset))) or [total.costlier_sessions(preset)]
    return [f"{' to '.join(map('{:,}'.format, costlier))} of {len(total.rows):,}", f"{cuts:,}", f"{rereads:,}"]


def _real_cuts(total: Total, weights: Weights | None) -> Iterator[str]:
    if cuts := sum(row.paid.account.cuts_made for row in total.rows):
        yield f"Cuts really made: {cuts:,}. {saving(total.balance, weights)}"
        yield harm(total.balance.refetched)


def _notes(total: Total) -> Iterator[str]:
    bill, rows = total.bill, total.rows
    if any(row.paid.account.cuts for row in rows):
        yield "Where cuts were really made, a preset is compared with what was paid under those cuts."
    if unmetered := sum(not row.paid.bill.requests and bool(row.replayed.estimated) for row in rows):
        yield f"With no usage on file, and so estimated: {counted(unmetered, 'session')}."
    if bill.unrecorded_summaries >= 0.005:
        yield f"The host's summaries took about {money(bill.unrecorded_summaries)} more, which no file records."
    if assumed := sorted(filter(is_assumed, bill.models - bill.unpriced)):
        yield f"Priced as the newest known model of its family: {', '.join(assumed)}."
    unpriced = bill.unpriced | {row.replayed.model for row in rows if not (row.replayed.is_priced or row.dollars)}
    if unpriced:
        yield f"Left out, with no known price: {', '.join(name or 'an unnamed model' for name in sorted(unpriced))}."
    if CLAUDE_WEIGHTS in total.by_payer():
        yield (
            "Anthropic does not say what a cached token counts against a subscription, so the quota is an estimate: "
            f"its range is for {CLAUDE_WEIGHTS[0]:g} to {CLAUDE_WEIGHTS[1]:g} of a new token. If you pay by the "
            "token, add --no-subscription."
        )
    yield (
        "Money is at list prices. The presets are a replay of the same actions, and not a measure of task success. "
        "Each cut is charged its hand-over note and the usual refetching."
    )


def _next(total: Total) -> list[str]:
    default, rows = Options().preset.name, total.rows
    ratios = {name: total.bill_over_paid(name) or 1 for name in PRESETS}
    best = default if ratios[default] <= _WORTH_IT else min(ratios, key=ratios.__getitem__)
    steps = []
    if ratios[best] <= _WORTH_IT:
        for row in {row.paid.found.host: row for row in rows if row.paid.found.host}.values():
            host, reader = host_named(row.paid.found.host), row.paid.found.reader
            # One host's saving is no reason to turn cuts on in another.
            own = Total([each for each in rows if each.paid.found.host == host.name])
            if (own.bill_over_paid(best) or 1) > _WORTH_IT:
                continue
            if reader and reader.live_command:
                steps.append((f"better-compact {reader.live_command}", f"runs {host.title} with cuts"))
            elif not host.is_installed():
                steps.append((f"better-compact install {host.name}", f"turns cuts on in {host.title}"))
        steps += [(f'"preset": "{best}"', "in your settings")] if best != default else []
    if rows and rows[0].paid.found.id:
        id = short_ids([row.paid for row in rows])[rows[0].paid.id]
        steps.append((f"better-compact report {id}", "draws the costliest"))
    further = " further" if any(row.paid.account.cuts for row in rows) else ""
    verdict = [] if ratios[best] <= _WORTH_IT else [f"No preset would have lowered this bill{further}."]
    return verdict + table([("" if at else "Next:", *step) for at, step in enumerate(steps)], 3) if steps else verdict


def _facts(total: Total) -> dict[str, Any]:
    bill, replays = total.bill, [row.replayed for row in total.rows]
    return {
        "paid": _bill_facts(bill, total.dollars - bill.dollars) | {"replayed_input": total.input(NO_COMPACTION).paid},
        "totals": {name: _preset_facts(total, name) for name in (NO_COMPACTION, *PRESETS)},
        "sessions": len(total.rows),
        "requests": sum(replay.requests for replay in replays),
        "edits": sum(replay.edits for replay in replays),
        "refetches": total.balance.refetched.calls,
        "unpriced_sessions": sum(not replay.is_priced for replay in replays),
        "assumptions": list(dict.fromkeys(replay.conditions for replay in replays)),
        "by_session": list(map(_row_facts, total.rows)),
        "caveat": CAVEAT,
    }


def _fixed_facts(fixed: FixedPart, total: Total) -> dict[str, Any]:
    return {
        "dollars": fixed.dollars,
        "sources": [line._asdict() for line in fixed.by_source()],
        "unused": [line._asdict() for line in fixed.unused()],
        "saved": None if any(total.by_payer()) else fixed.saved,
        "tokens_saved": fixed.unsent,
    }


def _preset_facts(total: Total, preset: str) -> dict[str, Any]:
    figures = total.figures(preset)
    return {
        "tokens": sum(each.tokens for each in figures),
        "largest_request": max((each.largest_request for each in figures), default=0),
        "dollars": total.input(preset).replayed,
        "compactions": sum(each.compactions for each in figures),
        "rereads": sum(each.rereads for each in figures),
        "bill_over_paid": total.bill_over_paid(preset),
        "whole_bill": total.dollars_under(preset),
        "dearer_sessions": total.costlier_sessions(preset),
    }


def _row_facts(row: Row) -> dict[str, Any]:
    quota = {name: sorted(Total([row]).quota_changes(name)) for name in PRESETS} if row.paid.account.weights else None
    return common_facts(row.paid) | {
        "paid": _bill_facts(row.paid.bill, row.replayed.estimated),
        "bill_over_paid": {name: row.replayed.presets[name].comparison.ratio for name in PRESETS},
        "quota_change": quota,
    }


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


def _change(total: Total, preset: str) -> str:
    """Of the whole bill, or of a subscriber's quota. Where the model has no price, it is that of the input."""
    if changes := total.quota_changes(preset):
        return percent_range(changes)
    return _percent(total.dollars_under(preset) / total.dollars if total.dollars else total.bill_over_paid(preset))


def _percent(ratio: float | None) -> str:
    return "" if ratio is None else percent_range([ratio - 1])


def _amount(dollars: float) -> str:
    return money(dollars) if dollars else "unknown"


def _wrapped(*paragraphs: str) -> list[str]:
    width = max(min(shutil.get_terminal_size().columns, 100), 40)
    return [line for each in paragraphs for line in textwrap.wrap(printable(each), width, break_on_hyphens=False)]
