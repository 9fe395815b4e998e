"""`better-compact claude`: compacting a closed session, at once or on exit."""

import shlex
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from better_compact.cli.closed_sessions import max_tokens, reopen, with_settings
from better_compact.cli.compaction_text import show
from better_compact.cli.terminal import printable
from better_compact.core.options import PRESETS
from better_compact.errors import BetterCompactError
from better_compact.files.rewriting import Compaction, FileOptions, compact_file
from better_compact.hosts.claude_code.sessions import find_session, resume_arguments
from better_compact.hosts.claude_code.wrapper import enqueue, instructions_in, once_closed, run_wrapped
from better_compact.store.folder import FolderStore


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """All that follows --run is Claude Code's, --resume and --help too. So is all that follows --."""
        own = next((at + (word == "--run") for at, word in enumerate(args) if word in ("--run", "--")), len(args))
        ctx.meta[__name__] = args[own + 1 :] if args[own : own + 1] == ["--"] else args[own:]
        return super().parse_args(ctx, args[:own])


@click.command("claude", cls=_Command)
@click.argument("session", metavar="[ID]", required=False)
@click.option("--resume", is_flag=True, help="Reopen the session afterwards.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records, behind a boundary.")
@click.option("--from-backup", is_flag=True, help="Start again from the original, with the turns added since.")
@click.option(
    "--keep-tokens", type=click.IntRange(0, 10**9), metavar="N", help="Leave the last N tokens raw. Default: 25000."
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting, or light.")
@max_tokens
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--run",
    is_flag=True,
    help="Start Claude Code with the arguments that follow. A session queued by /better-compact:compact is compacted "
    "on exit and reopened.",
)
# The plugin's own calls.
@click.option("--hook", is_flag=True, hidden=True)
@click.option("--queue", is_flag=True, hidden=True)
@click.option("--when-closed", is_flag=True, hidden=True)
def command(
    session: str | None,
    resume: bool,
    aggressive: bool,
    from_backup: bool,
    keep_tokens: int | None,
    preset: str | None,
    max_tokens: int | None,
    dry_run: bool,
    as_json: bool,
    run: bool,
    hook: bool,
    queue: bool,
    when_closed: bool,
) -> None:
    """Compact a closed Claude Code session: the one with this ID, else this folder's newest.

    Your prompts and the replies stay, and old work goes to the archive. `restore ID` undoes it. Flags after -- go to
    Claude Code when --resume reopens the session.
    """
    options = FileOptions(
        aggressive=aggressive, from_backup=from_backup, keep_tokens=keep_tokens, max_tokens=max_tokens, dry_run=dry_run
    )
    passed_on = click.get_current_context().meta[__name__]
    if hook:
        from better_compact.hosts.claude_code.hook import answer

        click.echo(answer(sys.stdin.buffer))
    elif run:
        if session or resume or as_json:
            raise click.UsageError("ID, --resume and --json do not go before --run. Use: --run --resume ID")
        sys.exit(run_wrapped(passed_on, partial(_compact_queued, options, preset)))
    elif queue or when_closed:
        _queue(session or "", options, is_waiter=when_closed)
    else:
        if passed_on and not resume:
            raise click.UsageError("What follows -- is for Claude Code, which only --resume starts.")
        options = with_settings(options, preset, in_claude_code=True)
        _compact(find_session(session, Path.cwd()), options, passed_on, resume=resume, as_json=as_json)


def _queue(session: str, options: FileOptions, *, is_waiter: bool) -> None:
    if not is_waiter:
        click.echo(printable(enqueue(session)))
        return
    with once_closed(FolderStore().home, session) as is_ours:
        if is_ours:
            _compact_queued(options, None, session)


def _compact_queued(options: FileOptions, preset: str | None, session: str) -> Compaction | None:
    try:
        path = find_session(session, Path.cwd())
        options = with_settings(replace(options, instructions=instructions_in(path)), preset, in_claude_code=True)
        done = compact_file(FolderStore(), path, options)
    except BetterCompactError as error:
        click.echo(printable(f"Not compacted: {error}"), err=True)
        return None
    show(done, options)
    return done


def _compact(path: Path, options: FileOptions, passed_on: list[str], *, resume: bool, as_json: bool) -> None:
    done = compact_file(FolderStore(), path, options)
    show(done, options, as_json=as_json)
    names_model = any(word.partition("=")[0] == "--model" for word in passed_on)
    model = None if names_model else done.file.model
    arguments = [*resume_arguments(path.stem, model, done.report.tokens_after), *passed_on]
    if resume and not options.dry_run:
        reopen(["claude", *arguments], done.file.project, "CLAUDE_CONFIG_DIR")
    elif not as_json and (resume or done.written):
        click.echo(printable(f"To carry on: {shlex.join(['claude', *arguments])}"))
