import click

from better_compact.cli.terminal import printable
from better_compact.hosts import NAMES, host_named


@click.command("uninstall")
@click.argument("host", type=click.Choice(NAMES))
def command(host: str) -> None:
    """Remove Better Compact from HOST. Archives stay."""
    for line in host_named(host).uninstall():
        click.echo(printable(line))
