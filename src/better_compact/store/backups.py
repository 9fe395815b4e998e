"""Each compacted file as it would stand had it never been compacted: one backup a file, in a folder a session."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import NamedTuple

from better_compact.core.markup import RECORD_OPENING
from better_compact.errors import StoreError
from better_compact.store import key_of
from better_compact.store.disk import make_private_folder, remove_leftovers, replace_file, store_errors, zstd
from better_compact.store.transcript import LISTING, OPENING, Record, spans

BACKUP_VERSION = 1
_DAMAGE = (zstd.ZstdError, EOFError, ValueError, KeyError, TypeError)


class State(NamedTuple):
    """Enough of a file to know it again, and to tell what has been added to it."""

    digest: str
    units: list[int]
    """A checksum of each line or message."""


class Backup(NamedTuple):
    original: list[bytes]
    states: list[State]
    """The file after the last compaction and before it, since a kill can leave either."""


def state_of(lines: Sequence[bytes], units: Sequence[bytes]) -> State:
    # A last line gains its ending when the next is added, so endings count only through the lengths.
    sums = [zlib.crc32(line.rstrip()) for line in lines]
    digest = blake2b(repr((sums, list(map(len, lines)))).encode(), digest_size=16).hexdigest()
    return State(digest, sums if units is lines else [zlib.crc32(unit.rstrip()) for unit in units])


class Backups:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "backups"
        self.notes_folder = home / "notes"

    def folder_of(self, session: str) -> Path:
        return self.folder / key_of(session)

    def path_of(self, session: str, file: Path) -> Path:
        return self.folder_of(session) / f"{key_of(str(file)).rpartition('-')[2]}.zst"

    def of_other_files(self, session: str, file: Path) -> list[Path]:
        """The file may have been moved or copied since."""
        return sorted(set(self.folder_of(session).glob("*.zst")) - {self.path_of(session, file)})

    def of_other_sessions(self, session: str, now: State) -> list[Path]:
        """Those that were made for a file that `now` starts with, the longest first. Only headers are read."""
        lengths = {}
        for path in set(self.folder.glob("*/*.zst")) - set(self.folder_of(session).glob("*.zst")):
            with suppress(OSError, *_DAMAGE), zstd.open(path) as file:
                states = [State(*state).units for state in json.loads(file.readline())["states"]]
                lengths[path] = max(len(units) for units in states if units and units == now.units[: len(units)])
        return sorted(lengths, key=lambda path: (-lengths[path], path))

    def put(self, session: str, file: Path, backup: Backup) -> Path:
        path = self.path_of(session, file)
        header = {"version": BACKUP_VERSION, "file": str(file), "states": backup.states}
        with store_errors(self._home):
            make_private_folder(path.parent)
            remove_leftovers(path)
            replace_file(path, _compressed([json.dumps(header).encode() + b"\n", *backup.original]))
        return path

    def load(self, path: Path) -> Backup | None:
        """None if there is none."""
        if not path.exists():
            return None
        try:
            with store_errors(self._home), zstd.open(path) as file:
                header = json.loads(file.readline())
                if header["version"] != BACKUP_VERSION:
                    raise StoreError(f"The backup {path} is from a later release. Upgrade Better Compact.")
                return Backup(file.readlines(), [State(*state) for state in header["states"]])
        except _DAMAGE as error:
            raise StoreError(f"The backup {path} is damaged. Nothing was changed. Move it away to go on.") from error

    def keep_notes(self, session: str, transcript: Path) -> None:
        """Our lists, stubs and records among what was archived. With the original, they can mend the transcript."""
        with store_errors(self._home):
            data, records = transcript.read_bytes() if transcript.exists() else b"", self._notes(session)
            for span in spans(data):
                is_note = span.kind == LISTING or data.startswith(RECORD_OPENING.encode(), span.start)
                if span.ref not in records and (is_note or data.find(b"bc:", span.start, span.stop) >= 0):
                    records[span.ref] = span.record(data)
            path = self._notes_path(session)
            make_private_folder(path.parent)
            remove_leftovers(path)
            replace_file(path, _compressed([OPENING, *map(Record.encode, records.values())]), durable=False)

    def notes(self, session: str) -> list[str]:
        return [text for record in self._notes(session).values() for text in (record.text, record.result) if text]

    def _notes_path(self, session: str) -> Path:
        return self.notes_folder / key_of(session) / "notes.zst"

    def _notes(self, session: str) -> dict[str, Record]:
        try:
            data = zstd.decompress(self._notes_path(session).read_bytes())
        except (OSError, *_DAMAGE):
            return {}
        return {span.ref: span.record(data) for span in spans(data)}

    def set_aside(self, path: Path) -> Path:
        """Keep a backup that can no longer be joined to its file."""
        names = (path.with_suffix(f".{number}.zst") for number in count(1))
        with store_errors(self._home):
            return path.rename(next(name for name in names if not name.exists()))


def _compressed(lines: Sequence[bytes]) -> Iterator[bytes]:
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
    compressor = zstd.ZstdCompressor(options=options)
    yield from map(compressor.compress, lines)
    yield compressor.flush()
