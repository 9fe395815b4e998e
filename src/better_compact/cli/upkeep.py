"""`install`, `uninstall`, `doctor` and `gc`."""

import platform
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from importlib.metadata import version

import click
from rich.filesize import decimal

from better_compact.cli.terminal import printable
from better_compact.files.writing import one_at_a_time
from better_compact.hosts import Finding, all_hosts, diagnose, host_named, session_folders
from better_compact.registry import HOSTS
from better_compact.settings import SettingsSource
from better_compact.settings.layouts import global_file
from better_compact.store.folder import FolderStore
from better_compact.store.upkeep import Holding, State, faults_of, holding_named, holdings_of, remove, sweep

_DAY = 86_400


@click.command("install")
@click.argument("host", type=click.Choice(list(HOSTS)))
def install(host: str) -> None:
    """Add Better Compact to HOST. Running it again is harmless."""
    for line in host_named(host).install():
        click.echo(printable(line))


@click.command("uninstall")
@click.argument("host", type=click.Choice(list(HOSTS)))
def uninstall(host: str) -> None:
    """Remove Better Compact from HOST. Archives stay."""
    for line in host_named(host).uninstall():
        click.echo(printable(line))


@click.command("doctor")
def doctor() -> None:
    """Check each host, the settings and the store. It changes nothing, and exits with 1 if it finds a fault."""
    click.echo(printable(f"Better Compact {version('better-compact')}, Python {platform.python_version()}"))
    hosts = all_hosts()
    with ThreadPoolExecutor() as pool:
        faults = sum(map(_show, (host.title for host in hosts), pool.map(diagnose, hosts)))
    faults += _show("Global settings", _settings()) + _show("Store", _store(FolderStore()))
    click.echo(f"\nFaults: {faults}." if faults else "\nNo faults.")
    sys.exit(1 if faults else 0)


def _settings() -> list[Finding]:
    loaded = SettingsSource().load()
    read = [Finding(f"{path} applies") for path in loaded.files]
    problems = [Finding(problem, "Correct the file. Until then the default applies.") for problem in loaded.problems]
    return (read or [Finding(f"{global_file().path} does not exist, so the defaults apply")]) + problems


def _store(store: FolderStore) -> list[Finding]:
    if faults := [Finding(*fault) for fault in faults_of(store)]:
        return faults
    holdings = holdings_of(store)
    size = decimal(sum(holding.size for holding in holdings))
    return [Finding(f"{store.home} is sound. Archives: {len(holdings)}, taking {size}")]


def _show(title: str, findings: list[Finding]) -> int:
    click.echo(f"\n{title}")
    for text, remedy in findings:
        click.echo(printable(f"  FAULT {text}\n        {remedy}" if remedy else f"  -     {text}"))
    return sum(bool(finding.remedy) for finding in findings)


@click.command("gc")
@click.option(
    "--older-than",
    "days",
    type=click.IntRange(0, 100_000),
    metavar="DAYS",
    help="Free what deleted sessions left, if it has been unused this long.",
)
@click.option(
    "--untracked", is_flag=True, help="With --older-than: also sessions that have no file, such as a proxy's."
)
@click.option("--erase", "session", metavar="ID_OR_FILE", help="Erase this session's archive, even if it is in use.")
@click.option("--yes", is_flag=True, help="Erase without asking.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
def gc(days: int | None, untracked: bool, session: str | None, yes: bool, dry_run: bool) -> None:
    """Show what the store holds. Nothing is removed without --older-than or --erase."""
    if session is not None and days is not None:
        raise click.UsageError("Give --erase or --older-than, not both.")
    if untracked and days is None:
        raise click.UsageError("--untracked needs --older-than DAYS.")
    store = FolderStore()
    if session is not None:
        _erase(store, session, yes=yes, dry_run=dry_run)
    elif not (holdings := holdings_of(store)):
        click.echo(printable(f"The store in {store.home} is empty."))
    elif days is None:
        _list(f"{store.home} holds", holdings)
        click.echo("\n`gc --older-than DAYS` frees what is gone. `gc --erase ID` erases one session.")
    else:
        _free(store, time.time() - days * _DAY, untracked=untracked, dry_run=dry_run)


def _free(store: FolderStore, unused_since: float, *, untracked: bool, dry_run: bool) -> None:
    with one_at_a_time(store.home):
        holdings = holdings_of(store)
        found = sweep(store, holdings, unused_since=unused_since, untracked=untracked, host_folders=session_folders())
        for holding in () if dry_run else found.removable:
            remove(store, holding)
    _list("Would free" if dry_run else "Freed", found.removable)
    if found.referred_to:
        _list("\nKept, because another session refers to it:", found.referred_to)


def _erase(store: FolderStore, session: str, *, yes: bool, dry_run: bool) -> None:
    holding = holding_named(holdings_of(store), session)
    _list("Would erase" if dry_run else "To erase:", [holding])
    if holding.state is not State.GONE:
        click.echo(
            "Its refs will stop working, and a compacted file can no longer be restored. The host's own copy stays, "
            "and a session that goes on is archived again."
        )
    if not dry_run and (yes or click.confirm("Erase it for good?", abort=True)):
        with one_at_a_time(store.home):
            remove(store, holding_named(holdings_of(store), session))
        click.echo("Erased.")


def _list(heading: str, holdings: list[Holding]) -> None:
    count = f"{len(holdings)} archive{'' if len(holdings) == 1 else 's'}"
    click.echo(printable(f"{heading} {decimal(sum(holding.size for holding in holdings))} in {count}"))
    for holding in holdings:
        day = datetime.fromtimestamp(holding.last_used).date()
        ids = ", ".join(record.id for record in holding.records) or holding.name
        project = holding.records[0].project if holding.records else ""
        click.echo(printable(f"  {day}  {decimal(holding.size):>9}  {holding.state:<7}  {ids}  {project}".rstrip()))
