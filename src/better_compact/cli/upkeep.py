"""`install`, `uninstall`, `statusline`, `doctor` and `gc`."""

import os
import platform
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import click
from rich.filesize import decimal

from better_compact.cli import printable
from better_compact.errors import InvalidInput
from better_compact.files.holdings import Loss, former_names, is_archive_of, mend_files, sessions_of_file, sources_of
from better_compact.files.rewriting import one_at_a_time
from better_compact.hosts import Finding, all_hosts, diagnose, host_named, session_folders
from better_compact.hosts.claude_code.host import add_status_line, remove_status_line
from better_compact.hosts.claude_code.statusline import draw
from better_compact.registry import HOSTS
from better_compact.settings import SettingsSource, global_file
from better_compact.store import key_of, trunk_of
from better_compact.store.folder import FolderStore
from better_compact.store.lineage import conversations_of, erase, relatives_of
from better_compact.store.upkeep import (
    Census,
    Holding,
    State,
    faults_of,
    files_that_need,
    folder_fault,
    holdings_of,
    remove,
    sweep,
)

_DAY = 86_400
_MOST_NAMED = 5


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
    from better_compact.hosts.stubbed import still_stubbed

    for line in [*host_named(host).uninstall(), *still_stubbed(FolderStore(), host_named(host))]:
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
def doctor() -> None:
    """Check each host, the settings and the store. It exits with 1 if it finds a fault.

    It changes nothing, but that it puts back from a backup what an archive has lost.
    """
    click.echo(printable(f"Better Compact {version('better-compact')}, Python {platform.python_version()}"))
    hosts = all_hosts()
    with ThreadPoolExecutor() as pool:
        faults = sum(map(_show, (host.title for host in hosts), pool.map(diagnose, hosts)))
    faults += _show("Global settings", _settings()) + _show("Store", _store(FolderStore()))
    _show("Log", [_log(FolderStore().log_file)])
    click.echo(f"\nFaults: {faults}." if faults else "\nNo faults.")
    sys.exit(1 if faults else 0)


def _settings() -> list[Finding]:
    loaded = SettingsSource().load()
    read = [Finding(f"{path} applies") for path in loaded.files]
    problems = [Finding(problem, "Correct the file. Until then the default applies.") for problem in loaded.problems]
    return (read or [Finding(f"{global_file().path} does not exist, so the defaults apply")]) + problems


def _store(store: FolderStore) -> list[Finding]:
    if fault := folder_fault(store):
        return [Finding(*fault)]
    census = Census(store)
    faults = [*map(_loss, mend_files(store, census)), *(Finding(*fault) for fault in faults_of(store, census))]
    torn = [
        Finding(f"{size:,} bytes of {path} are not whole records, as after a write that was cut short")
        for path, size in census.torn.items()
    ]
    if faults:
        return faults + torn
    holdings = holdings_of(store)
    size = decimal(sum(holding.size for holding in holdings))
    return [Finding(f"{store.home} is sound. Archives: {len(holdings)}, taking {size}"), *torn]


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
@click.option("--yes", is_flag=True, help="Erase without asking. It takes only a whole id, or a file.")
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
        return
    if days is not None and not dry_run:
        store.sessions.sweep(time.time() - days * _DAY)
    if not (holdings := holdings_of(store)):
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


def _erase(store: FolderStore, name: str, *, yes: bool, dry_run: bool) -> None:
    holdings = _by_session(holdings_of(store))
    sessions, file = _sessions_named(store, holdings, name, exact=yes)
    former = former_names(store, sessions, file)
    needy = files_that_need(store, [holdings[id] for id in (*sessions, *former) if id in holdings], session_folders())
    needy = [path for path in needy if path != file]
    if sessions and (moved := {(id, path) for id in former for path in needy if is_archive_of(store, id, path)}):
        # That name passed to another file, of which this one is only a copy.
        former = [id for id in former if id not in dict(moved)]
        needy = [path for path in needy if path not in {path for _, path in moved}]
    if not (sessions := [*former, *sessions]):
        sources = sources_of(store, file) if file else []
        raise _no_session(name, f"Its refs lead to {', '.join(sources)}. " if sources else "")
    doomed = [holdings[id] for id in sessions if id in holdings]
    _list("Would erase" if dry_run else "To erase:", doomed)
    if any(holding.state is not State.GONE for holding in doomed):
        click.echo(
            "Its refs will stop working, and a compacted file can no longer be restored. The host's own copy stays, "
            "and a session that goes on is archived again."
        )
    for path in needy:
        click.echo(printable(f"{path} is a fork or a copy with no archive of its own. Its refs will stop working too."))
    _name_relatives(store, sessions)
    if not dry_run and (yes or click.confirm("Erase it for good?", abort=True)):
        with one_at_a_time(store.home):
            erase(store, sessions)
            for holding in doomed:
                if not holding.records:
                    remove(store, holding)
        click.echo("Erased.")


def _by_session(holdings: list[Holding]) -> dict[str, Holding]:
    """An archive that has lost its record goes by its own name."""
    found = {holding.name: holding for holding in holdings if not holding.records}
    return found | {record.id: replace(each, records=[record]) for each in holdings for record in each.records}


def _sessions_named(
    store: FolderStore, holdings: dict[str, Holding], name: str, *, exact: bool
) -> tuple[list[str], Path | None]:
    """By a whole id, else by a file, else by the start of an id. A file may be known only by its former names."""
    ids = conversations_of(store, name)
    if any(id in holdings for id in ids) or store.sessions.last_request(name):
        return ids, None
    file = Path(os.path.realpath(name)) if name and "\0" not in name else None
    for id in (name, str(file)):
        if key_of(id) in holdings:
            return [key_of(id), id], None
    if file and ((owners := sessions_of_file(store, file)) or os.path.isfile(file)):  # noqa: PTH113
        return [id for owner in owners for id in conversations_of(store, owner)], file
    starting = {trunk_of(id) if trunk_of(id).startswith(name) else id for id in holdings if id.startswith(name)}
    if not (name and starting):
        raise _no_session(name)
    if exact or len(starting) > 1:
        shown = ", ".join(sorted(starting)[:_MOST_NAMED]) + (" and more" if len(starting) > _MOST_NAMED else "")
        raise InvalidInput(
            f"The store has no session {name!r}. Nothing was removed. It is only the start of {shown}. Give a whole id."
        )
    return conversations_of(store, starting.pop()), None


def _no_session(name: str, hint: str = "") -> InvalidInput:
    return InvalidInput(
        f"The store has no session {name!r}. Nothing was removed. {hint}`better-compact gc` lists them."
    )


def _name_relatives(store: FolderStore, sessions: list[str]) -> None:
    forks, parents = relatives_of(store, sessions)
    for ids, relation in (
        (forks, "Its fork {} keeps a copy"),
        (parents, "It was forked from {}, which keeps its copy"),
    ):
        for id in ids:
            how = f"To erase that too: better-compact gc --erase {shlex.quote(id)}"
            click.echo(printable(f"{relation.format(id)} of what came before the fork. {how}"))


def _list(heading: str, holdings: list[Holding]) -> None:
    count = f"{len(holdings)} archive{'' if len(holdings) == 1 else 's'}"
    click.echo(printable(f"{heading} {decimal(sum(holding.size for holding in holdings))} in {count}"))
    for holding in holdings:
        day = datetime.fromtimestamp(holding.last_used).date()
        ids = ", ".join(record.id for record in holding.records) or holding.name
        project = holding.records[0].project if holding.records else ""
        click.echo(printable(f"  {day}  {decimal(holding.size):>9}  {holding.state:<7}  {ids}  {project}".rstrip()))
