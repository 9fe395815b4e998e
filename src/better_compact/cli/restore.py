import os
from pathlib import Path

import click

from better_compact.cli.terminal import printable
from better_compact.errors import InvalidInput


@click.command("restore")
@click.argument("session", metavar="ID_OR_FILE")
def command(session: str) -> None:
    """Undo every compaction of a session. Turns that were added since are kept."""
    from better_compact.files.restoring import registered_file, restore_file
    from better_compact.store import Store

    store = Store()
    path = Path(session) if os.path.isfile(session) else session and registered_file(store, session)  # noqa: PTH113
    if not path:
        raise InvalidInput(f"{session!r} is neither a file nor the id of a compacted session. Give the session's file.")
    restored = restore_file(store, path)
    click.echo(printable(f"Restored {path}" if restored else f"{path} has no compaction to undo."))
