import base64
import mimetypes
import re
import sys
from pathlib import Path

import click

from better_compact.cli.terminal import printable
from better_compact.engine.recall import attachments_in, line_range
from better_compact.errors import InvalidInput
from better_compact.history.parts import Attachment
from better_compact.history.text import to_bytes
from better_compact.store import Store
from better_compact.store.disk import make_private_folder, replace_file

_RANGE = re.compile(r"(\d{1,9})?(?:([-:,])(\d{1,9})?)?")


@click.command("recall")
@click.argument("ref")
@click.option("--lines", metavar="FROM-TO", help="Only these lines, counted from 1: 40-80, 40-, -80 or 40.")
@click.option("--grep", "--pattern", "pattern", metavar="PATTERN", help="Only lines that match this regex, numbered.")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this file.")
def command(ref: str, lines: str | None, pattern: str | None, output: Path | None) -> None:
    """Print exactly what REF stands for. A picture is written to a file, whose path is printed.

    On a terminal, control characters are shown as escapes. A pipe or --output gets the exact bytes.
    """
    store = Store()
    content = store.archive.fetch(ref.strip())
    attachments = [content] if isinstance(content, Attachment) else attachments_in(store, content)
    if output and len(attachments) == 1 and content == f"[{attachments[0].media_type} {attachments[0].ref}]":
        content = attachments[0]
    if isinstance(content, Attachment):
        click.echo(printable(str(_save(store, content, output))))
        return
    start, end = _bounds(lines)
    text = line_range(content, start, end)
    if pattern is not None:
        text = _matching(text, pattern, start or 1)
    if output:
        output.write_bytes(to_bytes(text))
    elif sys.stdout.isatty():
        click.echo(printable(text.removesuffix("\n")))
    else:
        click.echo(to_bytes(text), nl=False)
    for attachment in attachments:
        if attachment.ref in text and attachment.media_type.startswith(("image/", "application/pdf")):
            click.echo(printable(f"\n{attachment.ref} is in {_save(store, attachment, None)}"), err=True)


def _bounds(lines: str | None) -> tuple[int | None, int | None]:
    found = _RANGE.fullmatch((lines or "").strip())
    if not found:
        raise InvalidInput(f"{lines!r} is not a line range. Write it as 40-80.")
    start, end = (int(number) if number else None for number in found.group(1, 3))
    return start, end if found[2] else start


def _matching(text: str, pattern: str, first: int) -> str:
    try:
        wanted = re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        # What is no regex, such as `print(`, was meant as it stands.
        wanted = re.compile(re.escape(pattern))
    found = [f"{number}: {line}\n" for number, line in enumerate(text.split("\n"), first) if wanted.search(line)]
    if not found:
        click.echo("No line matches.", err=True)
    return "".join(found)


def _save(store: Store, attachment: Attachment, output: Path | None) -> Path:
    try:
        data = base64.b64decode(attachment.data)
    except ValueError:
        data = to_bytes(attachment.data)
    if output:
        output.write_bytes(data)
        return output
    suffix = (
        mimetypes.guess_extension(attachment.media_type) or f".{'webp' if 'webp' in attachment.media_type else 'bin'}"
    )
    path = store.recalled_folder / f"{attachment.ref.removeprefix('bc:')}{suffix}"
    make_private_folder(path.parent)
    replace_file(path, data, durable=False)
    return path
