"""`proxy` and `mcp`."""

from pathlib import Path

import click

from better_compact.cli.options import store_url
from better_compact.cli.terminal import printable
from better_compact.core.options import PRESETS
from better_compact.store import open_store


@click.command("proxy")
@click.option("--upstream", required=True, metavar="URL", help="The provider, such as https://api.anthropic.com.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8787, help="Default: 8787. 0 picks a free one.")
@click.option("--window", type=click.IntRange(min=1), help="The context window in tokens. Default: the model's.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="Default: the one in the settings.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="Keep the context under this, whatever the preset.")
@click.option(
    "--cache-ttl",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long the prompt cache lasts. Default: what the request and the model say.",
)
@click.option(
    "--project",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="Searches from this folder, or one inside it, cover what the proxy archives. Default: the current one.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    help="Give up on an upstream that is silent for this long. Default: 600, or longer if the client says it waits.",
)
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder that the agent works in. At a cut, the files that it has seen there are checked against the disk.",
)
@click.option("--shadow", is_flag=True, help="Change no request, and report what would have been saved.")
@click.option("--json", "json_logs", is_flag=True, help="Log one JSON object a line.")
@store_url
def proxy(
    upstream: str,
    port: int,
    window: int | None,
    preset: str | None,
    max_tokens: int | None,
    cache_ttl: float | None,
    project: Path,
    timeout: int | None,
    workspace: Path | None,
    shadow: bool,
    json_logs: bool,
    store: str | None,
) -> None:
    """Compact any agent's requests on their way to the provider. Give the agent the proxy's address as its base URL."""
    from better_compact.proxy.rewriter import ProxyOptions
    from better_compact.proxy.server import serve

    options = ProxyOptions(
        window=window,
        preset=preset,
        max_tokens=max_tokens,
        cache_ttl=cache_ttl,
        shadow=shadow,
        json_logs=json_logs,
        store=store,
        project=str(project.absolute()),
        workspace=workspace,
    )
    serve(upstream, port, options, lambda line: click.echo(printable(line)), timeout)


@click.command("mcp")
@click.option(
    "--project",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Reach all sessions of this folder. Default: only the calling session.",
)
@click.option("--session", metavar="ID", help="Reach this session, for a client that does not name its own.")
@click.option("--all", "everywhere", is_flag=True, help="Reach every project's sessions.")
@store_url
def mcp(project: Path | None, session: str | None, everywhere: bool, store: str | None) -> None:
    """Serve the read-only tools `recall` and `search` to an MCP client, over standard input and output."""
    from better_compact.hosts.retention import tidy_in_background
    from better_compact.mcp import Reach, serve
    from better_compact.store.folder import FolderStore

    if store is None:
        tidy_in_background(FolderStore())
    serve(open_store(url=store), Reach(str(project.absolute()) if project else None, session, everywhere))
