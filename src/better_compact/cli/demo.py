"""`demo`."""

import tempfile
from pathlib import Path

import click

from better_compact.cli.closed_sessions import figures
from better_compact.core.history import Item, Kind
from better_compact.core.text import REF, one_line
from better_compact.demo import SESSION_ID, write_session
from better_compact.files.compaction import FileOptions, compact_file
from better_compact.files.reading import read_session
from better_compact.files.restoring import restore_file
from better_compact.formats.base import Conversation
from better_compact.store.folder import FolderStore

_LINES_SHOWN = 6


@click.command("demo")
def command() -> None:
    """Compact a made-up Claude Code session in a temporary home, recall from it, and undo it."""
    with tempfile.TemporaryDirectory(prefix="better-compact-demo-") as folder:
        store, path = FolderStore(Path(folder, "home")), write_session(Path(folder, f"{SESSION_ID}.jsonl"))
        original, before = path.read_bytes(), _items(path)
        _heading(f"1. Compact a made-up day's work: {len(_typed(before))} prompts, {len(_calls(before))} tool calls")
        click.echo("\n".join(figures(compact_file(store, path, FileOptions()).report)))
        after = _items(path)
        click.echo(f"\nEvery prompt is still there, word for word: {_verdict(_typed(after) == _typed(before))}")

        pairs = zip(_calls(before), _calls(after), strict=True)
        old, new = next((old, new) for old, new in pairs if old.failed and REF.search(new.body.text))
        _heading(f"2. What the model now sees of `{old.action.subject}`")
        _quote(new.body.text.split("\n"))

        ref = REF.findall(new.body.text)[0]
        recalled = store.archive.text(ref)
        lines = recalled.split("\n")
        _heading(f"3. better-compact recall {ref}")
        _quote([*lines[:_LINES_SHOWN], f"... {len(lines) - _LINES_SHOWN - 2} more lines ...", *lines[-2:]])
        click.echo(f"\nIt is exactly the original output: {_verdict(recalled == old.body.text)}")

        _heading("4. better-compact restore")
        restore_file(store, path)
        click.echo(f"The file is the original, byte for byte: {_verdict(path.read_bytes() == original)}")
    click.echo("\nNothing of yours was touched. Next, in a project of your own: better-compact claude --dry-run")


def _items(path: Path) -> tuple[Item, ...]:
    file = read_session(path)
    return Conversation(file.format, file.messages).history.items


def _typed(items: tuple[Item, ...]) -> list[str]:
    return [item.content for item in items if item.kind is Kind.PROMPT]


def _calls(items: tuple[Item, ...]) -> list[Item]:
    return [item for item in items if item.kind is Kind.CALL]


def _heading(text: str) -> None:
    click.secho(f"\n{text}\n", bold=True)


def _quote(lines: list[str]) -> None:
    click.echo("\n".join(f"  | {one_line(line, 110)}".rstrip() for line in lines))


def _verdict(holds: bool) -> str:
    if not holds:
        raise click.ClickException("The demo's own check failed. Please report this.")
    return "yes"
