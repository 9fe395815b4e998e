import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

from better_compact.cli.outcome import show
from better_compact.cli.terminal import printable
from better_compact.cli.terms import with_settings
from better_compact.errors import InvalidInput
from better_compact.files.compaction import Compaction, Terms, compact_file
from better_compact.hosts.claude_code.sessions import find_session, resume_arguments
from better_compact.ladder.presets import PRESETS
from better_compact.store import Store


@click.command("claude")
@click.argument("session", metavar="[ID]", required=False)
@click.option("--resume", is_flag=True, help="Reopen the session afterwards.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records, behind a boundary.")
@click.option("--from-backup", is_flag=True, help="Start again from the original, with the turns added since.")
@click.option(
    "--keep-tokens", type=click.IntRange(0, 10**9), metavar="N", help="Leave the last N tokens raw. Default: 25000."
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting, or light.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    session: str | None,
    resume: bool,
    aggressive: bool,
    from_backup: bool,
    keep_tokens: int | None,
    preset: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compact a closed Claude Code session: the one with this ID, else this folder's newest.

    Every message stays unless you say --aggressive. `restore ID` undoes it.
    """
    path = find_session(session, Path.cwd())
    terms = Terms(aggressive=aggressive, from_backup=from_backup, keep_tokens=keep_tokens, dry_run=dry_run)
    terms = with_settings(terms, preset, in_claude_code=True)
    done = compact_file(Store(), path, terms)
    show(done, terms, as_json=as_json)
    arguments = resume_arguments(path.stem, done.file.model, done.report.tokens_after)
    if resume and not dry_run:
        _reopen(done, arguments)
    elif not as_json and (resume or done.written):
        click.echo(printable(f"To carry on: {shlex.join(['claude', *arguments])}"))


def _reopen(done: Compaction, arguments: list[str]) -> None:
    program = shutil.which("claude")
    if not program:
        raise InvalidInput(f"`claude` is not on the PATH. To carry on: {shlex.join(['claude', *arguments])}")
    program = str(Path(program).absolute())
    if "CLAUDE_CONFIG_DIR" in os.environ and os.environ["CLAUDE_CONFIG_DIR"].startswith("."):
        os.environ["CLAUDE_CONFIG_DIR"] = str(Path(os.environ["CLAUDE_CONFIG_DIR"]).absolute())
    if done.file.project and os.path.isdir(done.file.project):  # noqa: PTH112
        os.chdir(done.file.project)
    sys.stdout.flush()
    if os.name == "posix":
        os.execv(program, [program, *arguments])
    sys.exit(subprocess.call([program, *arguments]))
