"""`demo`: a made-up session before and after a cut."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from better_compact.core.history import Item, Kind
from better_compact.core.ladder.ranking import is_own_record
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.options import PRESETS
from better_compact.core.refs import REF
from better_compact.core.text import base_name
from better_compact.demo import write_session
from better_compact.demo.project import SESSION_ID
from better_compact.files.reading import read_session
from better_compact.files.restoring import restore_file
from better_compact.files.rewriting import FileOptions, compact_file
from better_compact.formats.conversation import Conversation
from better_compact.store import EVERYWHERE
from better_compact.store.folder import FolderStore

_AS_A_LIVE_CUT = FileOptions(preset=PRESETS["auto"], aggressive=True, keep_tokens=4_000)
_WIDTH = 100
_SPEAKERS = {Kind.PROMPT: "you", Kind.SPEECH: "agent", Kind.REASONING: "thinking"}


@click.command("demo")
def command() -> None:
    """Show a made-up session before and after a cut, recall from it, and undo it. It runs in a temporary home."""
    with tempfile.TemporaryDirectory(prefix="better-compact-demo-") as folder:
        store, path = FolderStore(Path(folder, "home")), write_session(Path(folder, f"{SESSION_ID}.jsonl"))
        original, before = path.read_bytes(), _items(path)
        report = compact_file(store, path, _AS_A_LIVE_CUT).report
        after = _items(path)

        _heading(f"1. Before: a made-up day's work takes {report.tokens_before:,} tokens. Its first turn:")
        _quote(_first_turn(before))
        _heading(f"2. After a cut it takes {report.tokens_after:,}. The same turn, as the model now sees it:")
        _quote(_first_turn(after))
        is_kept = all(item.content in _words(after) for item in _conversation(before))
        click.echo(f"\nEvery prompt and final reply is still there, word for word: {_verdict(is_kept)}")

        notice = next(item for item in after if item.part.name == NOTICE_TOPIC).part.text
        _heading("3. In place of old reads and edits, it sees the files in work as they stand:")
        _quote([*notice[notice.index("\n<file ") + 1 :].split("\n")[:6], "..."])

        failed = next(item for item in before if item.failed)
        record = REF.findall(next(item for item in after if is_own_record(item)).part.text)[0]
        listed = next(line for line in store.archive.text(record, EVERYWHERE).split("\n") if line.endswith("(failed)"))
        _heading(f"4. Nothing is lost. `better-compact recall {record}` lists the record's steps:")
        _quote(["...", listed, "..."])
        recalled = store.archive.text(listed.split()[0], EVERYWHERE)
        click.echo("\nand recalling that ref gives the step back:\n")
        _quote(["...", *recalled.split("\n")[-2:]])
        click.echo(f"\nIt holds exactly the original output: {_verdict(failed.body.text in recalled)}")

        _heading("5. `better-compact restore` undoes the cut")
        restore_file(store, path)
        click.echo(f"The file is the original, byte for byte: {_verdict(path.read_bytes() == original)}")
    click.echo("\nNothing of yours was touched. To see what your own sessions would save: better-compact savings")


def _items(path: Path) -> Sequence[Item]:
    file = read_session(path)
    return Conversation(file.format, file.messages).history.items


def _conversation(items: Sequence[Item]) -> list[Item]:
    working = {item.step for item in items if item.kind is Kind.CALL}
    return [item for item in items if item.kind in (Kind.PROMPT, Kind.SPEECH) and item.step not in working]


def _words(items: Sequence[Item]) -> set[str]:
    return {item.content for item in _conversation(items)}


def _first_turn(items: Sequence[Item]) -> Iterator[str]:
    first, second = [at for at, item in enumerate(items) if item.kind is Kind.PROMPT][:2]
    for item in items[first:second]:
        if item.kind is Kind.CALL:
            call = f"{item.part.name} {base_name(item.action.subject)}{' (failed)' if item.failed else ''}"
            yield f"{'tool':<9}{call:<40}{item.tokens:>6,} tokens"
        else:
            lines = item.part.text.split("\n")
            yield from (f"{'' if at else _SPEAKERS.get(item.kind, 'record'):<9}{line}" for at, line in enumerate(lines))


def _heading(text: str) -> None:
    click.secho(f"\n{text}\n", bold=True)


def _quote(lines: Iterable[str]) -> None:
    click.echo(
        "\n".join(f"  | {line if len(line) <= _WIDTH else line[: _WIDTH - 3] + '...'}".rstrip() for line in lines)
    )


def _verdict(holds: bool) -> str:
    if not holds:
        raise click.ClickException("The demo's own check failed. Please report this.")
    return "yes"
