"""The command line. Each command is `command` in the module of its name, imported only when it runs."""

from importlib import import_module
from typing import Any

import click

from better_compact.cli.terminal import printable
from better_compact.errors import BetterCompactError

_COMMANDS = {
    "demo": "Compact a made-up session in a temporary home, and recall from it.",
    "claude": "Compact a closed Claude Code session.",
    "codex": "Compact a closed Codex session.",
    "compact": "Compact a session file or a list of messages.",
    "restore": "Undo every compaction of a session.",
    "recall": "Print exactly what a ref stands for.",
    "search": "Find archived content.",
    "fit": "Bring a history within a hard token budget.",
    "savings": "Replay your sessions and estimate what each preset saves.",
    "context": "Show where a session's tokens are.",
    "report": "Write an HTML page about a session's compaction.",
    "install": "Add Better Compact to a host.",
    "uninstall": "Remove Better Compact from a host.",
    "doctor": "Check hosts, settings and the store.",
    "gc": "Show what the store holds, and free space.",
    "proxy": "Compact any agent's requests on their way to the provider.",
    "mcp": "Serve recall and search to an MCP client.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(_COMMANDS.items())

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (BetterCompactError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="better-compact")
def main() -> None:
    """Keep a coding agent's context small without losing anything."""
