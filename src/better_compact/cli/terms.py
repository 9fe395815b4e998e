"""The terms for compacting a file: a command's options, over the person's global settings."""

from dataclasses import replace

import click

from better_compact.cli.terminal import printable
from better_compact.files.compaction import Terms
from better_compact.ladder.presets import PRESETS
from better_compact.store import default_home


def with_settings(terms: Terms, preset: str | None, *, in_claude_code: bool = False) -> Terms:
    # Most people have no settings, and reading none would cost a tenth of the command's time.
    if any(default_home().expanduser().glob("settings.*")):
        terms = _configured(terms, in_claude_code)
    return replace(terms, preset=PRESETS[preset]) if preset else terms


def _configured(terms: Terms, in_claude_code: bool) -> Terms:
    from better_compact.settings import SettingsSource, claude_code_files
    from better_compact.settings.side_model import summarizer_for

    loaded = SettingsSource(claude_code_files() if in_claude_code else []).load()
    for problem in loaded.problems:
        click.echo(printable(f"Warning: {problem}"), err=True)
    settings = loaded.settings
    return replace(
        terms,
        preset=settings.chosen_preset,
        summarizer=summarizer_for(settings) if terms.may_fold and not terms.dry_run else None,
        relevance_threshold=settings.relevance_threshold if settings.relevance_filtering else None,
    )
