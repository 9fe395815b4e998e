import os
from pathlib import Path

import click

from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput
from better_compact.files.restoring import registered_file, restore_file
from better_compact.hosts.claude_code.sessions import sessions_named
from better_compact.store import Store


@click.command("restore")
@click.argument("session", metavar="ID_OR_FILE")
def command(session: str) -> None:
    """Undo every compaction of a session. Turns that were added since are kept."""
    store = Store()
    path = _file_of(store, session)
    restored = restore_file(store, path)
    click.echo(printable(f"Restored {path}" if restored else f"{path} has no compaction to undo."))


def _file_of(store: Store, session: str) -> Path:
    if os.path.isfile(session):  # noqa: PTH113
        return Path(session)
    registered, named = session and registered_file(store, session), sessions_named(session)
    # The record can name a copy that was written with --output, and a plugin's compaction leaves it no file.
    path = named[0] if named and registered not in [each.resolve() for each in named] else registered
    if not path:
        raise InvalidInput(f"{session!r} is neither a file nor the id of a compacted session. Give the session's file.")
    return path
