"""The store in a private folder, safe for several processes. It creates nothing until something is written."""

import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

from better_compact.core.ledger import Balance, Cut
from better_compact.core.ledger_text import memo_of
from better_compact.core.plan import Plan
from better_compact.core.text import from_bytes, to_bytes
from better_compact.store import (
    PLANS_KEPT,
    Bookmarks,
    LastRequest,
    Ledger,
    Records,
    SessionRecord,
    Store,
    Summaries,
    codecs,
    default_home,
    key_of,
    unless_anothers,
)
from better_compact.store.archive import FolderArchive
from better_compact.store.disk import (
    locked,
    make_private_folder,
    open_private,
    remove_leftovers,
    replace_file,
    store_errors,
)

T = TypeVar("T")

_LAST_REQUEST_BYTES = 1_024
_BALANCE_BYTES = 1_024
_UNUSED_SECONDS = 30 * 86_400
_SWEEP_SECONDS = 3_600
_LARGEST_LOG = 1 << 20


class FolderStore(Store):
    archive: FolderArchive
    sessions: "FolderRecords"
    summaries: "FolderSummaries"

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Path(default_home() if home is None else home).expanduser().absolute()
        self.log_file = self.home / "errors.log"
        self.deletions_file = self.home / "deletions.json"
        self.recalled_folder = self.home / "recalled"
        """Pictures that `recall` has written out."""
        self.archive = FolderArchive(self.home)
        self.sessions = FolderRecords(self.home)
        self.summaries = FolderSummaries(self.home)
        self.bookmarks = FolderBookmarks(self.home)
        self.ledger = FolderLedger(self.home)

    def log(self, traceback: str) -> str:
        try:
            make_private_folder(self.home)
            if self.log_file.exists() and self.log_file.stat().st_size > _LARGEST_LOG:
                self.log_file.replace(f"{self.log_file}.1")
            with open(self.log_file, "a", encoding="utf-8", errors="backslashreplace", opener=open_private) as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S %z')}\n{traceback}\n")
        except OSError:
            return ""
        return str(self.log_file)

    def discard(self, *sessions: str) -> None:
        for session in sessions:
            self._remove_files_of(session)
        super().discard(*sessions)

    def _remove_files_of(self, session: str) -> None:
        key = key_of(session)
        record = self.sessions.get(session)
        with store_errors(self.home):
            # A rewrite that was killed leaves its temporary file beside the session's own.
            for file in map(Path, record.files if record else ()):
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    remove_leftovers(file)
            # Whose pictures these are is not recorded, and `recall` writes them again.
            for folder in (self.recalled_folder, self.home / "backups" / key, self.home / "notes" / key):
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder)


class FolderRecords(Records):
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "sessions"
        self.plan_folder = home / "plans"
        self._read: dict[str, tuple[tuple[int, int, int], SessionRecord | None]] = {}
        """By file name, each with the state in which its file was read."""
        self._swept = 0.0

    def get(self, session: str) -> SessionRecord | None:
        return unless_anothers(_record_in(self.folder / f"{key_of(session)}.json"), session)

    def all(self) -> Iterator[SessionRecord]:
        return iter(self._starting_with(""))

    def unreadable(self) -> list[Path]:
        return [path for path in sorted(self.folder.glob("*.json")) if _record_in(path) is None]

    def with_branches(self, session: str) -> list[SessionRecord]:
        # A branch's id starts with its trunk's, and so its key starts with the same letters.
        opening = key_of(session).rpartition("-")[0].rstrip("-") if re.search("[A-Za-z0-9]", session) else ""
        return [record for record in self._starting_with(opening) if session in (record.id, record.trunk)]

    def _starting_with(self, opening: str) -> list[SessionRecord]:
        """Every search asks for some, so a file is read again only once it has been replaced."""
        records = []
        with store_errors(self._home), suppress(FileNotFoundError, NotADirectoryError):
            names = {name for name in os.listdir(self.folder) if name.endswith(".json")}  # noqa: PTH208
            read = {name: known for name, known in self._read.items() if name in names}
            for name in sorted(name for name in names if name.startswith(opening)):
                with suppress(FileNotFoundError):
                    status = os.stat(f"{self.folder}/{name}")  # noqa: PTH116
                    stamp = status.st_ino, status.st_size, status.st_ctime_ns
                    if name not in read or read[name][0] != stamp:
                        read[name] = stamp, _record_in(self.folder / name)
                    records.append(read[name][1])
            self._read = read
        return list(filter(None, records))

    def update(
        self, first: SessionRecord, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None
    ) -> SessionRecord:
        key, dropped = key_of(first.id), tuple[str, ...]()
        with locked(self._home / "sessions.lock"), store_errors(self._home):
            stored = self.get(first.id)
            record = change(stored or first)
            make_private_folder(self.folder)
            if plan:
                data = codecs.encode_plan(plan)
                name = f"{plan.digest}.{key}.{blake2b(data, digest_size=4).hexdigest()}"
                make_private_folder(self.plan_folder)
                replace_file(self.plan_folder / name, zlib.compress(data, 1), durable=False)
                names = tuple(dict.fromkeys((name, *record.plans)))
                record, dropped = record._replace(plans=names[:PLANS_KEPT], active=name), names[PLANS_KEPT:]
            if record != stored:
                # Plans can be made again. Whose an archive is cannot be worked out from it.
                replace_file(self.folder / f"{key}.json", codecs.encode_record(record), durable=not plan)
            # A fork finds plans by their files, and must not find one that was taken back.
            forgotten = [name for name in stored.plans if name not in record.plans and key in name] if stored else []
            for name in (*dropped, *forgotten):
                (self.plan_folder / name).unlink(missing_ok=True)
        return record

    def erase(self, session: str) -> None:
        if self._home.exists():
            key = key_of(session)
            with locked(self._home / "sessions.lock"), store_errors(self._home):
                # With the temporary files of writes that were killed.
                files = [*self.plan_folder.glob(f"*.{key}.*"), *self.folder.glob(f".{key}.*")]
                for path in (*files, self.folder / f"{key}.pulse", self.folder / f"{key}.json"):
                    path.unlink(missing_ok=True)

    def plan(self, name: str) -> Plan | None:
        try:
            return codecs.decode_plan(zlib.decompress((self.plan_folder / name).read_bytes()))
        except (OSError, ValueError, zlib.error):
            return None

    def plans_for(self, digests: Iterable[str]) -> Iterator[Plan]:
        if self.plan_folder.is_dir():
            wanted = set(digests)
            with store_errors(self._home):
                names = [path.name for path in self.plan_folder.iterdir() if path.name.partition(".")[0] in wanted]
            yield from filter(None, map(self.plan, names))

    def last_request(self, session: str) -> LastRequest | None:
        return _decoded(self.folder / f"{key_of(session)}.pulse", codecs.decode_last_request)

    def put_last_request(self, session: str, request: LastRequest) -> None:
        data = codecs.encode_last_request(request)
        with store_errors(self._home):
            make_private_folder(self.folder)
            # Overwritten in place: this happens on every request, and a rename can cost a flush.
            descriptor = open_private(f"{self.folder}/{key_of(session)}.pulse", os.O_WRONLY | os.O_CREAT)
            try:
                is_new = not os.fstat(descriptor).st_size
                os.write(descriptor, data.ljust(_LAST_REQUEST_BYTES))
            finally:
                os.close(descriptor)
        if is_new and time.time() > self._swept + _SWEEP_SECONDS:
            self._swept = time.time()
            self.sweep(self._swept - _UNUSED_SECONDS)

    def sweep(self, unused_since: float) -> None:
        """Forget the last requests of sessions that were never cut. Those of the others go with their archives."""
        paths = set(self.folder.glob("*"))
        last_requests = (path for path in paths if path.suffix == ".pulse" and path.with_suffix(".json") not in paths)
        # A status line works out its memo again.
        for path in (*last_requests, *(self._home / memo_of("")).parent.glob("*")):
            with suppress(OSError):
                if path.stat().st_mtime <= unused_since:
                    path.unlink()


class FolderSummaries(Summaries):
    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "summaries"

    def get(self, key: str) -> str | None:
        return _summary_in(self.folder / f"{key}.json").text or None

    def put(self, key: str, text: str, transcript: str) -> None:
        data = codecs.encode_summary(codecs.StoredSummary(transcript, text))
        with store_errors(self._home):
            make_private_folder(self.folder)
            replace_file(self.folder / f"{key}.json", data, durable=False)

    def erase(self, transcript: str) -> None:
        with store_errors(self._home):
            for owner, path in self.by_transcript():
                # A torn one may be anybody's, and is of use to nobody.
                if owner in (transcript, ""):
                    path.unlink(missing_ok=True)

    def by_transcript(self) -> list[tuple[str, Path]]:
        return [(_summary_in(path).transcript, path) for path in self.folder.glob("*")]


class FolderBookmarks(Bookmarks):
    def __init__(self, home: Path) -> None:
        self._home = home
        self._folder = home / "proxy-1"

    def session_at(self, stem: str) -> str | None:
        try:
            return from_bytes((self._folder / stem).read_bytes()) or None
        except (OSError, ValueError):
            return None

    def move(self, session: str, old: str, new: str) -> bool:
        if old and self.session_at(old) != session:
            return not os.access(self._folder, os.W_OK)
        try:
            if not old:
                make_private_folder(self._folder)
                replace_file(self._folder / new, to_bytes(session), durable=False)
            elif old != new:
                (self._folder / old).replace(self._folder / new)
        except OSError as error:
            return not (old and isinstance(error, FileNotFoundError))
        return True

    def sessions_starting(self, opening: str) -> set[str]:
        with store_errors(self._home):
            sessions = filter(None, (self.session_at(path.name) for path in self._folder.glob("*")))
            return {session for session in sessions if session.startswith(opening)}

    def sweep(self) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                # A rename sets the time of change.
                if path.stat().st_ctime < time.time() - _UNUSED_SECONDS:
                    path.unlink()

    def erase(self, session: str) -> None:
        with store_errors(self._home):
            for path in self._folder.glob("*"):
                if self.session_at(path.name) == session:
                    path.unlink(missing_ok=True)


class FolderLedger(Ledger):
    """Its files lie beside the session's record, and are erased with it."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = home / "sessions"

    def path_of(self, session: str) -> Path:
        """The file of its cuts, which only ever grows."""
        return self.folder / f"{key_of(session)}.cuts"

    def cuts(self, session: str) -> list[Cut]:
        cuts = []
        for line in self._read(session, "cuts").splitlines():
            with suppress(ValueError):
                cuts.append(codecs.decode_cut(line))
        return cuts

    def add(self, session: str, cut: Cut) -> None:
        # The line break comes first, so that a line that a crash has torn takes no other with it.
        self._write(session, "cuts", b"\n" + codecs.encode_cut(cut), os.O_APPEND)

    def balance(self, session: str) -> Balance | None:
        try:
            return codecs.decode_balance(self._read(session, "balance"))
        except ValueError:
            return None

    def put_balance(self, session: str, balance: Balance) -> None:
        # Overwritten in place: this happens on every request, and a rename can cost a flush.
        self._write(session, "balance", codecs.encode_balance(balance).ljust(_BALANCE_BYTES))

    def erase(self, session: str) -> None:
        own = self.path_of(session)
        with store_errors(self._home):
            for path in (own, own.with_suffix(".balance"), self._home / memo_of(session)):
                path.unlink(missing_ok=True)

    def _read(self, session: str, suffix: str) -> bytes:
        try:
            return (self.folder / f"{key_of(session)}.{suffix}").read_bytes()
        except OSError:
            return b""

    def _write(self, session: str, suffix: str, data: bytes, flags: int = 0) -> None:
        with store_errors(self._home):
            make_private_folder(self.folder)
            descriptor = open_private(f"{self.folder}/{key_of(session)}.{suffix}", os.O_WRONLY | os.O_CREAT | flags)
            try:
                os.write(descriptor, data)
            finally:
                os.close(descriptor)


def _record_in(path: Path) -> SessionRecord | None:
    return _decoded(path, codecs.decode_record)


def _summary_in(path: Path) -> codecs.StoredSummary:
    return _decoded(path, codecs.decode_summary) or codecs.StoredSummary("", "")


def _decoded(path: Path, decode: Callable[[bytes], T]) -> T | None:
    try:
        return decode(path.read_bytes())
    except (OSError, ValueError):
        return None
