import json
from pathlib import Path

import click

from better_compact.cli.terminal import printable
from better_compact.engine.recall import format_hit, search_archive
from better_compact.store import Store


@click.command("search")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--all", "everywhere", is_flag=True, help="Search every project, and not only this one.")
@click.option("--session", metavar="ID", help="Search only this session.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=10, metavar="N", help="Show at most N. Default: 10.")
@click.option("--json", "as_json", is_flag=True, help="Print the matches as JSON.")
def command(words: tuple[str, ...], everywhere: bool, session: str | None, limit: int, as_json: bool) -> None:
    """Find archived content by its words or an exact string, best first. `recall REF` prints a match whole."""
    store, query = Store(), " ".join(words)
    project = None if everywhere or session else str(Path.cwd())
    hits = search_archive(store, query, project=project, session=session, limit=limit)
    if as_json:
        click.echo(json.dumps([hit._asdict() for hit in hits], indent=2))
    elif hits:
        click.echo(printable("\n".join(map(format_hit, hits))))
    else:
        where = " in this project. --all searches every project" if project else ""
        click.echo(printable(f"Nothing archived matches {query!r}{where}."), err=True)
