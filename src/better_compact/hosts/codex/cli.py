"""`better-compact codex`: compacting a closed session, or running Codex behind the proxy."""

import shlex
import sys
import time
from pathlib import Path

import click

from better_compact.cli.closed_sessions import max_tokens, reopen, with_settings
from better_compact.cli.compaction_text import show
from better_compact.cli.terminal import printable
from better_compact.core.options import PRESETS
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.hosts.codex.host import HOST
from better_compact.hosts.codex.locks import wait_for_release
from better_compact.hosts.codex.run import run_wrapped
from better_compact.hosts.codex.sessions import find_session
from better_compact.hosts.outgrown import shrink_outgrown
from better_compact.store.folder import FolderStore


def _say(line: str) -> None:
    click.echo(printable(line), err=True)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """All that follows --run is Codex's."""
        if "--run" not in args:
            return super().parse_args(ctx, args)
        at = args.index("--run")
        rest = super().parse_args(ctx, args[:at])
        ctx.params["run"] = args[at + 1 + (args[at + 1 : at + 2] == ["--"]) :]
        return rest


@click.command("codex", cls=_Command)
@click.argument("session", metavar="[ID]", required=False)
@click.option("--resume", is_flag=True, help="Reopen the session afterwards.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records.")
@click.option(
    "--keep-tokens", type=click.IntRange(0, 10**9), metavar="N", help="Leave the last N tokens raw. Default: 25000."
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="How deeply to cut. Default: your setting, else light, or auto with --run.",
)
@max_tokens
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--run", flag_value=True, default=None, help="Run Codex through a proxy, with the arguments that follow.")
def command(
    session: str | None,
    resume: bool,
    aggressive: bool,
    keep_tokens: int | None,
    preset: str | None,
    max_tokens: int | None,
    dry_run: bool,
    as_json: bool,
    run: list[str] | None,
) -> None:
    """Compact a closed Codex session: the one with this ID, else this folder's newest.

    Its file is only added to, so its forks stay valid. `restore ID` undoes it.
    With --run, compact a live one instead.
    """
    if run is not None:
        if session or resume or aggressive or dry_run or as_json or keep_tokens is not None:
            raise click.UsageError("Only --preset and --max-tokens go before --run. Put Codex's arguments after it.")
        flags = ["--preset", preset] if preset else []
        flags += ["--max-tokens", str(max_tokens)] if max_tokens else []
        started = time.time()
        status = run_wrapped(run, flags, _say)
        # The next start may be plain `codex resume`.
        for line in shrink_outgrown(FolderStore(), HOST, used_since=started):
            _say(f"Better Compact: {line}")
        sys.exit(status)
    path = find_session(session, Path.cwd())
    options = with_settings(
        FileOptions(aggressive=aggressive, keep_tokens=keep_tokens, max_tokens=max_tokens, dry_run=dry_run), preset
    )
    if not dry_run:
        wait_for_release(path, lambda line: click.echo(line, err=True))
    done = compact_file(FolderStore(), path, options)
    show(done, options, as_json=as_json)
    carry_on = ["codex", "resume", done.file.session]
    if resume and not dry_run:
        reopen(carry_on, done.file.project, "CODEX_HOME")
    elif not as_json and (resume or done.written):
        click.echo(printable(f"To carry on: {shlex.join(carry_on)}"))
