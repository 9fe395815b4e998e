import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import click
from rich.filesize import decimal

from better_compact.cli.terminal import printable
from better_compact.hosts import NAMES, host_named
from better_compact.hosts.base import Finding
from better_compact.hosts.diagnosis import diagnose
from better_compact.settings import SettingsSource, global_file
from better_compact.store import Store
from better_compact.upkeep.health import faults_of
from better_compact.upkeep.holdings import holdings_of


@click.command("doctor")
def command() -> None:
    """Check each host, the settings and the store. It changes nothing, and exits with 1 if it finds a fault."""
    click.echo(printable(f"Better Compact {version('better-compact')}, Python {platform.python_version()}"))
    hosts = list(map(host_named, NAMES))
    with ThreadPoolExecutor() as pool:
        faults = sum(map(_show, (host.title for host in hosts), pool.map(diagnose, hosts)))
    faults += _show("Global settings", _settings()) + _show("Store", _store(Store()))
    click.echo(f"\nFaults: {faults}." if faults else "\nNo faults.")
    sys.exit(1 if faults else 0)


def _settings() -> list[Finding]:
    loaded = SettingsSource().load()
    read = [Finding(f"{path} applies") for path in loaded.files]
    problems = [Finding(problem, "Correct the file. Until then the default applies.") for problem in loaded.problems]
    return (read or [Finding(f"{global_file().path} does not exist, so the defaults apply")]) + problems


def _store(store: Store) -> list[Finding]:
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
