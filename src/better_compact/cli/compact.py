from pathlib import Path

import click

from better_compact.cli.outcome import show
from better_compact.cli.terms import with_settings
from better_compact.files.compaction import Terms, compact_file
from better_compact.ladder.presets import PRESETS
from better_compact.store import Store

TOKENS = click.IntRange(1, 10**9)


@click.command("compact")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, and leave FILE as it is.")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="How deeply to cut. Default: your setting, or light.")
@click.option("--window", type=TOKENS, metavar="N", help="The context window. Default: the model's, else 200000.")
@click.option("--target-tokens", type=TOKENS, metavar="N", help="Aim at this size, and let every stage run.")
@click.option("--aggressive", is_flag=True, help="Also fold old steps into archive records.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    file: Path,
    output: Path | None,
    preset: str | None,
    window: int | None,
    target_tokens: int | None,
    aggressive: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compact FILE: a Claude Code, Codex or pi session, an OpenCode export, or Anthropic or OpenAI messages.

    All that is removed is archived first. `restore FILE` undoes it.
    """
    terms = Terms(window=window, target_tokens=target_tokens, aggressive=aggressive, dry_run=dry_run)
    terms = with_settings(terms, preset)
    show(compact_file(Store(), file, terms, output), terms, as_json=as_json)
