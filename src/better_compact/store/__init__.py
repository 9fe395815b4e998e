"""Archives and plans under one private home, safe for several processes."""

import os
from pathlib import Path

from better_compact.store.archive import Archive
from better_compact.store.sessions import Sessions
from better_compact.store.summaries import StoredSummaries


def default_home() -> Path:
    return Path(os.environ.get("BETTER_COMPACT_HOME") or "~/.better-compact")


class Store:
    """Creates nothing until something is written."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Path(default_home() if home is None else home).expanduser().absolute()
        self.recalled_folder = self.home / "recalled"
        """Pictures that `recall` has written out."""
        self.archive = Archive(self.home)
        self.sessions = Sessions(self.home)
        self.summaries = StoredSummaries(self.home)
