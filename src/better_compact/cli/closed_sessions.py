"""`compact` and `restore`, and what the hosts' own commands share with them."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import click

from better_compact.cli.compaction_text import show
from better_compact.cli.terminal import printable
from better_compact.core.options import LEAST_MAX_TOKENS, PRESETS
from better_compact.errors import InvalidInput
from better_compact.files.restoring import registered_file, restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.hosts.claude_code.sessions import sessions_named
from better_compact.store import default_home
from better_compact.store.folder import FolderStore

TOKENS = click.IntRange(1, 10**9)
max_tokens = click.option(
    "--max-tokens", type=click.IntRange(LEAST_MAX_TOKENS, 10**9), metavar="N", help="A cap on the context, in tokens."
)


@click.command("compact")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, and leave FILE as it is.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting, or light.")
@click.option("--window", type=TOKENS, metavar="N", help="The context window. Default: the model's, else 200000.")
@max_tokens
@click.option("--target-tokens", type=TOKENS, metavar="N", help="Aim at this size, and let every stage run.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def compact(
    file: Path,
    output: Path | None,
    preset: str | None,
    window: int | None,
    max_tokens: int | None,
    target_tokens: int | None,
    aggressive: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compact FILE: a Claude Code, Codex or pi session, an OpenCode export, or Anthropic or OpenAI messages.

    All that is removed is archived first. `restore FILE` undoes it.
    """
    options = FileOptions(
        window=window, max_tokens=max_tokens, target_tokens=target_tokens, aggressive=aggressive, dry_run=dry_run
    )
    options = with_settings(options, preset)
    show(compact_file(FolderStore(), file, options, output), options, as_json=as_json)


@click.command("restore")
@click.argument("session", metavar="[ID_OR_FILE]", required=False)
@click.option("--all", "every", is_flag=True, help="Restore every closed session that holds stubs, on any host.")
def restore(session: str | None, every: bool) -> None:
    """Undo every compaction of a session. Turns that were added since are kept."""
    if every == (session is not None):
        raise click.UsageError("Give a session's id or file, or --all.")
    store = FolderStore()
    if session is None:
        from better_compact.hosts.stubbed import restore_all

        sys.exit(0 if restore_all(store, lambda line: click.echo(printable(line))) else 1)
    path = _file_of(store, session)
    restored = restore_file(store, path)
    click.echo(printable(f"Restored {path}" if restored else f"{path} has no compaction to undo."))


def _file_of(store: FolderStore, session: str) -> Path:
    if os.path.isfile(session):  # noqa: PTH113
        return Path(session)
    registered, named = session and registered_file(store, session), sessions_named(session)
    # The record can name a copy that was written with --output, and a plugin's compaction leaves it no file.
    path = named[0] if named and registered not in [each.resolve() for each in named] else registered
    if not path:
        raise InvalidInput(f"{session!r} is neither a file nor the id of a compacted session. Give the session's file.")
    return path


def with_settings(options: FileOptions, preset: str | None, *, in_claude_code: bool = False) -> FileOptions:
    # Most people have no settings, and reading none would cost a tenth of the command's time.
    if any(default_home().expanduser().glob("settings.*")):
        options = _configured(options, in_claude_code)
    return replace(options, preset=PRESETS[preset]) if preset else options


def _configured(options: FileOptions, in_claude_code: bool) -> FileOptions:
    from better_compact.hosts.claude_code.project import settings_for
    from better_compact.settings import SettingsSource
    from better_compact.settings.side_model import summarizer_for

    loaded = (settings_for(Path.cwd()) if in_claude_code else SettingsSource()).load()
    for problem in loaded.problems:
        click.echo(printable(f"Warning: {problem}"), err=True)
    settings = loaded.settings
    return replace(
        options,
        preset=settings.chosen_preset if "preset" in loaded.origins else options.preset,
        max_tokens=options.max_tokens or settings.options.max_tokens,
        keep=settings.keep,
        summarizer=summarizer_for(settings) if options.may_fold and not options.dry_run else None,
        relevance_threshold=settings.relevance_threshold if settings.relevance_filtering else None,
    )


def reopen(command: list[str], project: str | None, home_variable: str) -> None:
    """Run `command` in the session's folder. `home_variable` names the host's home, which may be a relative path."""
    import shutil
    import subprocess

    found = shutil.which(command[0])
    if not found:
        raise InvalidInput(f"`{command[0]}` is not on the PATH. To carry on: {shlex.join(command)}")
    program = str(Path(found).absolute())
    if home := os.environ.get(home_variable):
        os.environ[home_variable] = str(Path(home).expanduser().absolute())
    if project and os.path.isdir(project):  # noqa: PTH112
        os.chdir(project)
    sys.stdout.flush()
    if os.name == "posix":
        os.execv(program, [program, *command[1:]])
    sys.exit(subprocess.call([program, *command[1:]]))
