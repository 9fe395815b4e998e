from pathlib import Path

import click

from better_compact.store import Store


@click.command("mcp")
@click.option(
    "--project",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="Search the sessions of this folder. Default: the current one.",
)
@click.option("--all", "everywhere", is_flag=True, help="Search every project's sessions.")
def command(project: Path, everywhere: bool) -> None:
    """Serve the read-only tools `recall` and `search` to an MCP client, over standard input and output."""
    from better_compact.hosts.mcp import serve

    serve(Store(), None if everywhere else str(project.absolute()))
