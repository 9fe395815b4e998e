"""`recall` and `search`."""

import base64
import json
import mimetypes
import re
import sys
from pathlib import Path

import click

from better_compact.cli.options import store_url
from better_compact.cli.terminal import printable
from better_compact.core.history import Attachment
from better_compact.core.text import to_bytes
from better_compact.engine.recall import (
    attachments_in,
    format_hit,
    heading,
    line_range,
    nothing_matches,
    search_archive,
    tally,
)
from better_compact.errors import InvalidInput
from better_compact.store import EVERYWHERE, Hit, Query, Store, open_store
from better_compact.store.disk import make_private_folder, replace_file
from better_compact.store.folder import FolderStore
from better_compact.store.ids import stored_id

_RANGE = re.compile(r"(\d{1,9})?(?:([-:,])(\d{1,9})?)?")


@click.command("recall")
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@click.option("--lines", metavar="FROM-TO", help="Only these lines, counted from 1: 40-80, 40-, -80 or 40.")
@click.option("--grep", "--pattern", "pattern", metavar="PATTERN", help="Only lines that match this regex, numbered.")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this file.")
@store_url
def recall(
    refs: tuple[str, ...], lines: str | None, pattern: str | None, output: Path | None, store: str | None
) -> None:
    """Print exactly what REF stands for. A picture is written to a file, whose path is printed.

    Several refs are each printed under a heading. On a terminal, control characters are shown as escapes. A pipe or
    --output gets the exact bytes.
    """
    if output and len(refs) > 1:
        raise InvalidInput("--output takes the content of one ref. Run the command once for each.")
    opened = open_store(url=store)
    contents = [opened.archive.fetch(ref.strip(), EVERYWHERE) for ref in refs]
    for number, (ref, content) in enumerate(zip(refs, contents, strict=True)):
        if len(refs) > 1:
            click.echo(("\n\n" if number else "") + heading(ref.strip()))
        _show(opened, content, lines, pattern, output)


def _show(store: Store, content: str | Attachment, lines: str | None, pattern: str | None, output: Path | None) -> None:
    attachments = [content] if isinstance(content, Attachment) else attachments_in(store, content, EVERYWHERE)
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
        is_viewable = attachment.media_type.startswith(("image/", "application/pdf"))
        if isinstance(store, FolderStore) and is_viewable and attachment.ref in text:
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
    if not isinstance(store, FolderStore):
        # To erase the session on the server would not reach a copy in this machine's folder.
        raise InvalidInput(f"{attachment.ref} is of type {attachment.media_type}. Name a file for it with --output.")
    suffix = (
        mimetypes.guess_extension(attachment.media_type) or f".{'webp' if 'webp' in attachment.media_type else 'bin'}"
    )
    path = store.recalled_folder / f"{attachment.ref.removeprefix('bc:')}{suffix}"
    make_private_folder(path.parent)
    replace_file(path, data, durable=False)
    return path


@click.command("search")
@click.argument("words", metavar="TEXT", nargs=-1)
@click.option("--file", default="", metavar="PATH", help="Only calls that name this file or folder.")
@click.option("--tool", default="", metavar="NAME", help="Only calls of this tool.")
@click.option("--all", "everywhere", is_flag=True, help="Search every project, as --store does.")
@click.option("--session", metavar="ID", help="Search only this session.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=10, metavar="N", help="Show at most N. Default: 10.")
@click.option("--json", "as_json", is_flag=True, help="Print the matches as JSON.")
@store_url
def search(
    words: tuple[str, ...],
    file: str,
    tool: str,
    everywhere: bool,
    session: str | None,
    limit: int,
    as_json: bool,
    store: str | None,
) -> None:
    """Find archived content by a question, words or an exact string, best first. `recall REF` prints a match whole.

    With --file or --tool and no TEXT, it lists those calls, newest first.
    """
    query = Query(" ".join(words), file, tool)
    # A service's sessions belong to no folder of this machine.
    project = None if everywhere or session is not None or store else str(Path.cwd())
    opened = open_store(url=store)
    hits = search_archive(
        opened,
        query.text,
        project=project,
        session=None if session is None else _session_named(opened, session),
        limit=limit,
        file=file,
        tool=tool,
        by_person=True,
    )
    if as_json:
        click.echo(json.dumps([_as_json(hit) | {"total": hits.total} for hit in hits], indent=2))
    elif hits:
        click.echo(printable("\n".join([*map(format_hit, hits), tally(hits, query, len(hits))])))
    else:
        where = " in this project. --all searches every project" if project else ""
        click.echo(printable(f"{nothing_matches(query)}{where}."), err=True)


def _session_named(store: Store, name: str) -> str:
    """By a client's id, by one that `gc` lists, or by the start of a host's, as `sessions` lists it."""
    for id in (stored_id(name), name):
        if store.scope(id):
            return id
    # A program's own ids are not random, so "user-2" must not stand for "user-20".
    hosts = (record.id for record in store.sessions.all() if record.source and record.trunk is None)
    starting = [id for id in hosts if name and id.startswith(name)]
    if len(starting) > 1:
        raise InvalidInput(f"{len(starting)} sessions start with {name!r}. Give more of the id.")
    if not starting:
        click.echo(printable(f"No session {name!r} has an archive. `better-compact gc` lists those that do."), err=True)
    return next(iter(starting), stored_id(name))


def _as_json(hit: Hit) -> dict[str, object]:
    more = {key: getattr(hit, key) for key in ("turn", "time", "tool", "subject", "exact")}
    return hit._asdict() | more | {"lines": [{"line": number, "text": text} for number, text in hit.lines]}
