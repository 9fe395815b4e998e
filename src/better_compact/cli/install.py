import click

from better_compact.cli.terminal import printable
from better_compact.hosts import NAMES, host_named


@click.command("install")
@click.argument("host", type=click.Choice(NAMES))
def command(host: str) -> None:
    """Add Better Compact to HOST. Running it again is harmless."""
    for line in host_named(host).install():
        click.echo(printable(line))
