"""How far each conversation has come, kept on disk so that a restarted proxy knows it again.

A bookmark is a file that holds a session's id, named by the hash of its history up to the model's last reply.
Losing one costs a chance to cut on a cold cache: plans are found by content without it.
"""

import time
from contextlib import suppress
from pathlib import Path

from better_compact.store.disk import make_private_folder, replace_file

_KEPT_SECONDS = 30 * 86_400


class Bookmarks:
    def __init__(self, home: Path) -> None:
        self._folder = home / "proxy-1"

    def session_at(self, stem: str) -> str | None:
        try:
            return (self._folder / stem).read_text("ascii") or None
        except (OSError, ValueError):
            return None

    def move(self, session: str, old: str, new: str) -> None:
        with suppress(OSError):
            if old and self.session_at(old) == session:
                (self._folder / old).replace(self._folder / new)
            else:
                make_private_folder(self._folder)
                replace_file(self._folder / new, session.encode(), durable=False)

    def sweep(self) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                # A rename sets the time of change.
                if path.stat().st_ctime < time.time() - _KEPT_SECONDS:
                    path.unlink()
