"""`compact` and `restore`, and what the hosts' own commands share with them."""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import click

from better_compact.cli import printable
from better_compact.core.options import LEAST_MAX_TOKENS, PRESETS
from better_compact.engine.report import Report
from better_compact.errors import InvalidInput
from better_compact.files.restoring import registered_file, restore_file
from better_compact.files.rewriting import KEEP_TOKENS, Compaction, FileOptions, compact_file
from better_compact.hosts.claude_code.sessions import sessions_named
from better_compact.store import default_home
from better_compact.store.folder import FolderStore

TOKENS = click.IntRange(1, 10**9)
max_tokens = click.option(
    "--max-tokens", type=click.IntRange(LEAST_MAX_TOKENS, 10**9), metavar="N", help="A cap on the context, in tokens."
)

_BAR = 24
_FOLDING = "--aggressive also folds old steps."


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


# A command's options, over the person's global settings.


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


# Shows what a compaction of a file did.


def show(done: Compaction, options: FileOptions, *, as_json: bool = False) -> None:
    if as_json:
        facts = {
            "file": str(done.file.path),
            "format": done.file.format.name,
            "session": done.file.session,
            "dry_run": options.dry_run,
            "written": done.written and str(done.written),
            "backup": done.backup and str(done.backup),
        }
        click.echo(json.dumps(facts | done.report.as_dict(), indent=2))
    else:
        click.echo(printable("\n".join(_lines(done, options))))
    for warning in done.report.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)


def figures(report: Report) -> list[str]:
    sizes = {"Before": report.tokens_before, "After": report.tokens_after, "Target": report.target}
    largest = max(*sizes.values(), 1)
    lines = [f"  {name:<7}{size:>10,} tokens  {'#' * round(_BAR * size / largest)}" for name, size in sizes.items()]
    if report.stages:
        lines += ["", "Freed by stage", *(f"  {name:<24}{freed:>10,}" for name, freed in report.stages.items())]
    return lines


def _lines(done: Compaction, options: FileOptions) -> list[str]:
    report = done.report
    lines = [f"{done.file.path} ({done.file.format.name})", "", *figures(report), ""]
    if report.summaries or report.summary_spending.calls:
        lines.append(f"Summaries: {report.summaries} ({report.summary_spending}).")
    if not report.compacted:
        could_fold = not options.may_fold and report.tokens_after > 3 * KEEP_TOKENS
        lines.append("Nothing to compact." + (f" {_FOLDING}" if could_fold else ""))
    elif report.tokens_after > report.target and options.target_tokens is None:
        stay = "Typed text and the latest steps stay." if options.aggressive else _FOLDING
        lines.append(f"That is above the target. {stay}")
    if options.dry_run:
        return [*lines, "Dry run: nothing was written."]
    if report.transcript:
        lines.append(f"Archived in {report.transcript}")
    if done.written and done.written.resolve() != done.file.path:
        lines.append(f"Wrote {done.written}")
    elif done.written:
        lines.append(f"To undo: better-compact restore {shlex.quote(done.file.session)}")
    return lines


# Hands the terminal to a host.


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
