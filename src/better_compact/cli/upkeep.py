"""`install`, `uninstall`, `statusline` and `doctor`."""

import os
import platform
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import chain
from pathlib import Path

import click
from rich.filesize import decimal

from better_compact import __version__
from better_compact.cli.options import store_url
from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput, StoreError
from better_compact.files.mending import Loss, mend_files
from better_compact.hosts import Finding, all_hosts, host_named
from better_compact.hosts.claude_code.status_line_setting import add_status_line, remove_status_line
from better_compact.hosts.claude_code.statusline import draw
from better_compact.hosts.doctor import after_install, diagnose
from better_compact.registry import HOSTS
from better_compact.settings import SettingsSource
from better_compact.settings.files import global_file
from better_compact.store import Store, open_store
from better_compact.store.folder import FolderStore
from better_compact.store.inventory import inventory_of
from better_compact.store.soundness import Census, faults_of, folder_fault


@click.command("install")
@click.argument("host", type=click.Choice(list(HOSTS)))
def install(host: str) -> None:
    """Add Better Compact to HOST. Running it again is harmless."""
    for line in host_named(host).install():
        click.echo(printable(line))
    for text, remedy in after_install(host_named(host)):
        if remedy:
            raise InvalidInput(f"{text} {remedy}")
        click.echo(printable(text))


@click.command("uninstall")
@click.argument("host", type=click.Choice(list(HOSTS)))
def uninstall(host: str) -> None:
    """Remove Better Compact from HOST. Archives stay.

    A session that has outgrown its window is compacted, so that HOST alone can still open it.
    """
    from better_compact.hosts.outgrown import shrink_outgrown
    from better_compact.hosts.stubbed import still_stubbed

    store, chosen = FolderStore(), host_named(host)
    for line in chain(chosen.uninstall(), shrink_outgrown(store, chosen)):
        click.echo(printable(line))
    for line in still_stubbed(store, chosen):
        click.echo(printable(line))


@click.command("statusline")
@click.option("--follow", metavar="COMMAND", help="Run this status line first, on the same input.")
@click.option("--install", "action", flag_value="install", help="Add it to Claude Code, after any that you have.")
@click.option("--uninstall", "action", flag_value="uninstall", help="Remove it, and put yours back.")
def statusline(follow: str | None, action: str | None) -> None:
    """Claude Code's status line: context size, the cache's time left, the next message's cost, and the saving."""
    # A redraw does not come through here, but straight from `__main__`.
    if action:
        done = add_status_line(follow) if action == "install" else remove_status_line()
        click.echo(printable(done or "It was not installed."))
    elif sys.stdin.isatty():
        raise InvalidInput("Claude Code runs this command. To add it there: better-compact statusline --install")
    else:
        draw(follow)


@click.command("doctor")
@store_url
def doctor(store: str | None) -> None:
    """Check each host, the settings and the store. It exits with 1 if it finds a fault.

    It changes nothing, but that it puts back from a backup what an archive has lost.
    """
    opened = open_store(url=store)
    click.echo(printable(f"Better Compact {__version__}, Python {platform.python_version()}"))
    hosts = all_hosts()
    with ThreadPoolExecutor() as pool:
        faults = sum(map(_show, (host.title for host in hosts), pool.map(diagnose, hosts)))
    faults += _show("Global settings", _settings()) + _show("Store", _store(opened))
    _show("Log", [_log(FolderStore().log_file)])
    click.echo(f"\nFaults: {faults}." if faults else "\nNo faults.")
    sys.exit(1 if faults else 0)


def _settings() -> list[Finding]:
    loaded = SettingsSource().load()
    read = [Finding(f"{path} applies") for path in loaded.files]
    problems = [Finding(problem, "Correct the file. Until then the default applies.") for problem in loaded.problems]
    return (read or [Finding(f"{global_file().path} does not exist, so the defaults apply")]) + problems


def _store(store: Store) -> list[Finding]:
    if isinstance(store, FolderStore):
        return _folder(store)
    from better_compact.store.postgres.inventory import PostgresInventory

    inventory = inventory_of(store)
    assert isinstance(inventory, PostgresInventory)
    try:
        return [Finding(*fault) for fault in inventory.faults()] or [_sound(store)]
    except StoreError as error:
        return [Finding("The server cannot be used", str(error))]
    finally:
        store.close()


def _folder(store: FolderStore) -> list[Finding]:
    if fault := folder_fault(store):
        return [Finding(*fault)]
    census = Census(store)
    faults = [*map(_loss, mend_files(store, census)), *(Finding(*fault) for fault in faults_of(store, census))]
    torn = [
        Finding(f"{size:,} bytes of {path} are not whole records, as after a write that was cut short")
        for path, size in census.torn.items()
    ]
    return (faults or [_sound(store)]) + torn


def _sound(store: Store) -> Finding:
    inventory = inventory_of(store)
    holdings = inventory.holdings()
    size = decimal(sum(holding.size for holding in holdings))
    return Finding(f"{inventory.place} is sound. Archives: {len(holdings)}, taking {size}")


def _loss(loss: Loss) -> Finding:
    where = "" if loss.session == str(loss.file) else f", in {loss.file}"
    text = f"Session {loss.session} had dead refs{where}: {loss.dead:,}"
    if not loss.left:
        return Finding(text, "All are mended now. Nothing more is needed.")
    if loss.can_restore:
        remedy = f"`better-compact restore {shlex.quote(str(loss.file))}` brings the whole file back."
    else:
        remedy = f"No backup has them. To give them up: `better-compact gc --erase {shlex.quote(loss.session)}`."
    return Finding(text, f"Still dead: {loss.left:,}. {remedy}")


def _log(path: Path) -> Finding:
    if not os.path.isfile(path):  # noqa: PTH113
        return Finding(f"No failure has been logged. The log is {path}")
    return Finding(
        f"{path} has tracebacks of failures, the last on {datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M}"
    )


def _show(title: str, findings: list[Finding]) -> int:
    click.echo(f"\n{title}")
    for text, remedy in findings:
        click.echo(printable(f"  FAULT {text}\n        {remedy}" if remedy else f"  -     {text}"))
    return sum(bool(finding.remedy) for finding in findings)
