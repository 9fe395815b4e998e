"""Frees old data, and erases one session on request."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from better_compact.errors import InvalidInput
from better_compact.store import Store
from better_compact.store.backups import Backups
from better_compact.store.disk import store_errors
from better_compact.upkeep.holdings import Holding, State
from better_compact.upkeep.references import still_referred_to


class Sweep(NamedTuple):
    removable: list[Holding]
    referred_to: list[Holding]
    """Old enough, but another session still needs them."""


def sweep(
    store: Store, holdings: list[Holding], *, unused_since: float, untracked: bool, host_folders: Iterable[Path]
) -> Sweep:
    """Decides, and removes nothing."""
    states = (State.GONE, State.UNTRACKED) if untracked else (State.GONE,)
    old = {each.name: each for each in holdings if each.state in states and each.last_used <= unused_since}
    kept = [holding for holding in holdings if holding.name not in old]
    needed = still_referred_to(store, old.values(), kept, host_folders)
    return Sweep([old[name] for name in old if name not in needed], [old[name] for name in old if name in needed])


def holding_named(holdings: list[Holding], session: str) -> Holding:
    """By a session's id, the start of it, or its file."""
    file = Path(os.path.realpath(session))

    def ids(holding: Holding) -> list[str]:
        return [record.id for record in holding.records] or [holding.name]

    found = [holding for holding in holdings if session in ids(holding) or file in holding.host_files] or [
        holding for holding in holdings if session and any(each.startswith(session) for each in ids(holding))
    ]
    if len(found) != 1:
        problem = f"{len(found)} sessions match {session!r}" if found else f"The store has no session {session!r}"
        raise InvalidInput(f"{problem}. Nothing was removed. `better-compact gc` lists them.")
    return found[0]


def remove(store: Store, holding: Holding) -> None:
    backups = Backups(store.home).folder
    with store_errors(store.home):
        for path in holding.files:
            path.unlink(missing_ok=True)
            if path.parent.parent == backups:
                with suppress(OSError):
                    path.parent.rmdir()
        # Whose pictures these are is not recorded, and `recall` writes them again.
        for path in store.recalled_folder.glob("*"):
            path.unlink(missing_ok=True)
    store.archive.reindex()
