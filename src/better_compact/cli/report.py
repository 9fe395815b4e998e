from dataclasses import replace
from pathlib import Path

import click

from better_compact.cli import options
from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput
from better_compact.files.writing import write_copy
from better_compact.insight.page import report_page
from better_compact.insight.recording import Recording
from better_compact.ladder.presets import PRESETS
from better_compact.store import Store


@click.command("report")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="better-compact-report.html",
    metavar="PAGE",
    help="Default: better-compact-report.html.",
)
@click.option("--preset", type=click.Choice(list(PRESETS)), default="light", help="Default: light.")
@options.window
@options.ttl
def command(file: Path, output: Path, preset: str, window: int | None, ttl: int | None) -> None:
    """Replay the session in FILE, and write one self-contained HTML page about its compaction."""
    store = Store()
    recording = Recording.read(store, file)
    if output.exists() and output.samefile(file):
        raise InvalidInput(f"The output is the session itself, {file}. Name another file.")
    policy = replace(recording.policy(window=window, cache_ttl=ttl), preset=PRESETS[preset])
    write_copy(output, [report_page(store, recording, policy)])
    click.echo(printable(f"Wrote {output}. It holds the session's tool output, so read it before you share it."))
