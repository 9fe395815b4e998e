"""`context`, `report` and `demo`: a session before and after a cut."""

import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from better_compact.analysis.catalog import Catalog
from better_compact.analysis.context import Context, archived_in, context_of
from better_compact.cli import printable, ttl, window
from better_compact.core.history import Item, Kind
from better_compact.core.ladder.ranking import is_own_record
from better_compact.core.ledger_text import ledger_lines
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.options import PRESETS, Options
from better_compact.core.refs import REF
from better_compact.core.text import base_name
from better_compact.demo import write_session
from better_compact.demo.project import SESSION_ID
from better_compact.engine.breakdown import Share
from better_compact.errors import InvalidInput
from better_compact.files.reading import read_session
from better_compact.files.restoring import restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.files.writing import write_copy
from better_compact.formats import Conversation
from better_compact.hosts import project_sessions
from better_compact.store import EVERYWHERE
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


# The same for a made-up session.

_AS_A_LIVE_CUT = FileOptions(preset=PRESETS["auto"], aggressive=True, keep_tokens=4_000)
_WIDTH = 100
_SPEAKERS = {Kind.PROMPT: "you", Kind.SPEECH: "agent", Kind.REASONING: "thinking"}


@click.command("demo")
def command() -> None:
    """Show a made-up session before and after a cut, recall from it, and undo it. It runs in a temporary home."""
    with tempfile.TemporaryDirectory(prefix="better-compact-demo-") as folder:
        store, path = FolderStore(Path(folder, "home")), write_session(Path(folder, f"{SESSION_ID}.jsonl"))
        original, before = path.read_bytes(), _items(path)
        report = compact_file(store, path, _AS_A_LIVE_CUT).report
        after = _items(path)

        _heading(f"1. Before: a made-up day's work takes {report.tokens_before:,} tokens. Its first turn:")
        _quote(_first_turn(before))
        _heading(f"2. After a cut it takes {report.tokens_after:,}. The same turn, as the model now sees it:")
        _quote(_first_turn(after))
        is_kept = all(item.content in _words(after) for item in _conversation(before))
        click.echo(f"\nEvery prompt and final reply is still there, word for word: {_verdict(is_kept)}")

        notice = next(item for item in after if item.part.name == NOTICE_TOPIC).part.text
        _heading("3. In place of old reads and edits, it sees the files in work as they stand:")
        _quote([*notice[notice.index("\n<file ") + 1 :].split("\n")[:6], "..."])

        failed = next(item for item in before if item.failed)
        record = REF.findall(next(item for item in after if is_own_record(item)).part.text)[0]
        listed = next(line for line in store.archive.text(record, EVERYWHERE).split("\n") if line.endswith("(failed)"))
        _heading(f"4. Nothing is lost. `better-compact recall {record}` lists the record's steps:")
        _quote(["...", listed, "..."])
        recalled = store.archive.text(listed.split()[0], EVERYWHERE)
        click.echo("\nand recalling that ref gives the step back:\n")
        _quote(["...", *recalled.split("\n")[-2:]])
        click.echo(f"\nIt holds exactly the original output: {_verdict(failed.body.text in recalled)}")

        _heading("5. `better-compact restore` undoes the cut")
        restore_file(store, path)
        click.echo(f"The file is the original, byte for byte: {_verdict(path.read_bytes() == original)}")
    click.echo("\nNothing of yours was touched. To see what your own sessions would save: better-compact savings")


def _items(path: Path) -> Sequence[Item]:
    file = read_session(path)
    return Conversation(file.format, file.messages).history.items


def _conversation(items: Sequence[Item]) -> list[Item]:
    working = {item.step for item in items if item.kind is Kind.CALL}
    return [item for item in items if item.kind in (Kind.PROMPT, Kind.SPEECH) and item.step not in working]


def _words(items: Sequence[Item]) -> set[str]:
    return {item.content for item in _conversation(items)}


def _first_turn(items: Sequence[Item]) -> Iterator[str]:
    first, second = [at for at, item in enumerate(items) if item.kind is Kind.PROMPT][:2]
    for item in items[first:second]:
        if item.kind is Kind.CALL:
            call = f"{item.part.name} {base_name(item.action.subject)}{' (failed)' if item.failed else ''}"
            yield f"{'tool':<9}{call:<40}{item.tokens:>6,} tokens"
        else:
            lines = item.part.text.split("\n")
            yield from (f"{'' if at else _SPEAKERS.get(item.kind, 'record'):<9}{line}" for at, line in enumerate(lines))


def _heading(text: str) -> None:
    click.secho(f"\n{text}\n", bold=True)


def _quote(lines: Iterable[str]) -> None:
    click.echo(
        "\n".join(f"  | {line if len(line) <= _WIDTH else line[: _WIDTH - 3] + '...'}".rstrip() for line in lines)
    )


def _verdict(holds: bool) -> str:
    if not holds:
        raise click.ClickException("The demo's own check failed. Please report this.")
    return "yes"
