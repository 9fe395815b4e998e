"""The command line. A command's module is imported only when it runs."""

from importlib import import_module
from typing import Any

import click

from better_compact import __version__
from better_compact.cli.terminal import printable
from better_compact.errors import BetterCompactError, Warnings
from better_compact.registry import hosts_offering, part_of

_COMMANDS = {
    "demo": ("demo", "Show a made-up session before and after a cut."),
    "compact": ("closed_sessions", "Compact a session file or a list of messages."),
    "restore": ("closed_sessions", "Undo every compaction of a session."),
    "recall": ("archive", "Print exactly what a ref stands for."),
    "search": ("archive", "Find archived content."),
    "fit": ("fit", "Bring a history within a hard token budget."),
    "savings": ("savings", "Show what your sessions cost, why, and what each preset would save."),
    "sessions": ("spending", "List sessions, with their size, cuts and cost."),
    "context": ("analysis", "Show where a session's tokens are."),
    "statusline": ("upkeep", "Show context, cache and cost in Claude Code's status line."),
    "report": ("analysis", "Write an HTML page about a session's compaction."),
    "install": ("upkeep", "Add Better Compact to a host."),
    "uninstall": ("upkeep", "Remove Better Compact from a host."),
    "doctor": ("upkeep", "Check hosts, settings and the store."),
    "gc": ("gc", "Show what the store holds, and free space."),
    "proxy": ("servers", "Compact any agent's requests on their way to the provider."),
    "mcp": ("servers", "Serve recall and search to an MCP client."),
}


def _hosts_commands(opening: str = "") -> dict[str, click.Command]:
    """A host's command is named by the start of the host's name."""
    commands = (part_of(host, "command") for host in hosts_offering("command") if host.startswith(opening))
    return {command.name: command for command in commands}


_QUICK_COMMANDS = {"recall", "search", "statusline", "fit", "demo", "gc", "mcp", "proxy"}
_QUICK_FLAGS = {"--dry-run", "--hook", "--store", "--help", "-h"}
"""These free no old archive as they start: they must be quick, only show, or do it in the background."""


def _tidy(*, may_expire: bool) -> None:
    """A failure here is no reason to refuse the command."""
    from better_compact.store.folder import FolderStore

    store = FolderStore()
    try:
        if may_expire:
            from better_compact.hosts.retention import tidy

            tidy(store)
        elif any(store.home.glob("leases/*")):
            from better_compact.store.leases import end_leases

            end_leases(store)
    except (BetterCompactError, OSError) as error:
        click.echo(printable(f"Warning: Archives that are due could not be removed. {error}"), err=True)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *_hosts_commands()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return _hosts_commands(cmd_name).get(cmd_name)
        module = import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}")
        return next(each for each in vars(module).values() if isinstance(each, click.Command) and each.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        found = super().resolve_command(ctx, args)
        if not ctx.resilient_parsing:
            _tidy(may_expire=args[0] not in _QUICK_COMMANDS and _QUICK_FLAGS.isdisjoint(args))
        return found

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            hosts = [
                (name, (command.help or "").partition(":")[0] + ".") for name, command in _hosts_commands().items()
            ]
            formatter.write_dl([*((name, about) for name, (_, about) in _COMMANDS.items()), *hosts])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (BetterCompactError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            from better_compact.store.folder import FolderStore

            raise click.ClickException(printable(Warnings(FolderStore().log).explain(error))) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Keep a coding agent's context small without losing anything."""
