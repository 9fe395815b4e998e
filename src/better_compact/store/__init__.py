"""All that outlives a process, behind one interface: the archive, sessions' records and plans, and summaries.

Each session writes to one transcript of its own, which holds all that it may see: a fork is given a copy of what came
before it. So `Store.scope` is a few names, and erasing one session never takes a ref from another.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from hashlib import blake2b
from pathlib import Path
from typing import Final, NamedTuple

from better_compact.core.calibration import Calibration
from better_compact.core.history import Attachment, Item
from better_compact.core.ledger import Balance, Cut
from better_compact.core.plan import Plan
from better_compact.core.text import to_bytes
from better_compact.errors import InvalidInput, StoreError, how_to_install

PLANS_KEPT = 64
"""An undo goes back a plan at a time, for as long as the result fits the window."""

Scope = Collection[str] | None
"""The transcripts that a read may come from. Every read of content takes one."""
EVERYWHERE: Final = None
"""The scope of the store's owner: the command line, and `Compactor.recall` with no session."""

Clock = Callable[[Item], float | None]
"""When an item entered its conversation, in seconds since the epoch. None stands for now."""


class SessionRecord(NamedTuple):
    id: str
    transcript: str
    """`key_of(id)`. In a record of version 1 it may be a parent's, until the session is next used."""
    project: str
    source: str = ""
    """The host's file for the session, where there is one."""
    plans: tuple[str, ...] = ()
    """Newest first. The older ones serve when the conversation is wound back."""
    active: str = ""
    copies: tuple[str, ...] = ()
    """Other files that hold its refs."""
    parents: tuple[str, ...] = ()
    """The transcripts that it has copied from."""
    shared: tuple[str, ...] = ()
    """The transcripts of others that it wrote to, as version 1 had forks do. They count only for erasing."""
    is_whole: bool = False
    """Whether its history has been searched for refs that lie in other transcripts. Version 1 never did that."""
    pins: tuple[str, ...] = ()
    """Refs and names of files that the person wants kept in view."""
    is_paused: bool = False
    quiet_turns: int = 0
    """After an undo, no cut starts by itself until the conversation has more prompts than this."""
    note_claim: tuple[str, float] = "", 0.0
    """The hand-over note that some process has asked for last, and when."""
    refusals: tuple[str, ...] = ()
    """Ids of the calls that the person refused with a reason, where the history itself has no mark of that."""
    trunk: str | None = None
    """The session that it is one conversation of, as a subagent's is. That session reaches it and erases it."""
    is_trunk_guessed: bool = False
    """Before version 3 a record did not say. Whoever next goes on with the conversation knows."""
    source_folders: tuple[int | None, ...] = ()
    """The inode of each folder above `source`, outermost first. Another folder may later stand at the same path."""
    is_only_copy: bool = False
    """Whether the host has overwritten, in its own file, something that is archived."""

    @property
    def files(self) -> list[str]:
        return [path for path in (self.source, *self.copies) if path]

    def held_by(self, file: str) -> "SessionRecord":
        """With `file` as its source, or among its copies while the source is still there.

        A missing file of the same name has moved here. One of another name may be anywhere, and is remembered.
        """
        others = (path for path in self.files if Path(path).name != Path(file).name)
        source, *copies = dict.fromkeys([*filter(os.path.exists, self.files), file, *others])
        folders = tuple(map(inode_of, reversed(Path(source).parents)))
        return self._replace(source=source, copies=tuple(copies), source_folders=folders)


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


class LastRequest(NamedTuple):
    """Losing it costs one chance to cut for free, and the calibration."""

    at: float
    model: str
    sent: int
    """Our estimate of what was sent."""
    calibration: Calibration
    thoughts: int = 0
    """The blocks of reasoning in it."""
    staying: int = 0
    """Of the Work since the last cut, what the last try at a cut would have kept. It spares trying again too soon."""
    reported: int = 0
    """What the provider counted, once it has answered. It is stored since another worker may get the next request."""
    overflowed: bool = False
    instructions: tuple[int, str] = 0, ""
    """How many system messages it had, and their hash."""
    windows: tuple[int, int] = 0, 0
    """The window that the host stated, and the one that held. A refusal can make the second smaller."""


def key_of(session: str) -> str:
    """A file name for any id."""
    legible = re.sub(r"[^A-Za-z0-9]+", "-", session).strip("-")[:8] or "session"
    return f"{legible}-{blake2b(to_bytes(session), digest_size=6).hexdigest()}"


def unless_anothers(record: SessionRecord | None, session: str) -> SessionRecord | None:
    """A key is a short hash, so two ids could have the same. The one that came second is refused."""
    if record and record.id != session:
        raise StoreError(
            f"The id {session!r} cannot be used: another session has its key in the store. Choose another."
        )
    return record


class Query(NamedTuple):
    text: str
    file: str = ""
    """Only calls that name this file or folder. The end of a path will do."""
    tool: str = ""
    """Only calls of this tool, in any case."""
    sees_conversation: bool = False
    """Whether the asker is in the session, where prompts and final replies are still in view. They then rank lower."""


class _HitFields(NamedTuple):
    ref: str
    snippet: str
    source: str
    """What the content was: a tool's name and what it was given, or a kind such as "reasoning"."""
    line: int
    """Where the snippet is in the recalled text, counting from 1."""


class Hit(_HitFields):
    """It unpacks to four fields. The rest are attributes only."""

    turn: int | None = None
    """How many prompts the conversation had by then. None, like `time`, where that was not recorded."""
    time: float | None = None
    """In seconds since the epoch."""
    tool: str = ""
    subject: str = ""
    """The call's file, command or pattern."""
    lines: tuple[tuple[int, str], ...] = ()
    """The lines that match best, in order, each with its number."""
    exact: bool = False
    """Whether it holds the text as it was asked for, case aside."""


class Hits(list[Hit]):
    """The best matches, best first."""

    total: int = 0
    """How many there are, with those past the limit."""
    capped: bool = False
    """Whether a search of many sessions stopped counting, so that there may be more than `total`."""


class Archive(ABC):
    """Content by its ref, in append-only transcripts."""

    @abstractmethod
    def location(self, transcript: str) -> str:
        """Where a person finds it. It ends with the transcript's name."""

    @abstractmethod
    def add(self, name: str, items: Iterable[Item], listings: Iterable[str] = (), time_of: Clock | None = None) -> None:
        """Durably append whatever the transcript does not hold yet. Turns are counted from the first of `items`."""

    def index(self, name: str) -> None:  # noqa: B027
        """Do now whatever work `add` has left to the transcript's next search."""

    @abstractmethod
    def holds_all(self, name: str, refs: Iterable[str]) -> bool:
        """Whether the transcript still has these refs, and all that the lists among them name."""

    @abstractmethod
    def holders_of(self, refs: Iterable[str], *, as_lists: bool = False) -> dict[str, set[str]]:
        """For each of these refs that is archived, the transcripts that hold it. It gives no content.

        With `as_lists`, only text that we wrote ourselves counts, and not the same text in a message.
        """

    @abstractmethod
    def copy(self, source: str, name: str, refs: Collection[str]) -> None:
        """Durably append to `name`, in order, what `source` holds under these refs. A result brings its call."""

    @abstractmethod
    def erase(self, *names: str) -> None:
        """Leave no trace of these transcripts, in the index either. Erasing many at once is the cheaper way."""

    @abstractmethod
    def stamp(self, name: str) -> str:
        """Changes whenever the transcript does, by our hand or another's."""

    @abstractmethod
    def fetch(self, ref: str, transcripts: Scope) -> str | Attachment:
        """Exactly what was archived under `ref`. One that is not in `transcripts` is unknown."""

    @abstractmethod
    def search(self, query: Query, transcripts: Scope, limit: int) -> Hits:
        """`store.search` holds all of it that needs no database."""

    def text(self, ref: str, transcripts: Scope) -> str:
        """The exact text. An attachment comes as a data URL."""
        content = self.fetch(ref, transcripts)
        return content if isinstance(content, str) else f"data:{content.media_type};base64,{content.data}"


class Records(ABC):
    """What is remembered of each session: its transcript, its latest plans and its last request."""

    @abstractmethod
    def get(self, session: str) -> SessionRecord | None: ...

    @abstractmethod
    def all(self) -> Iterator[SessionRecord]: ...

    def with_branches(self, session: str) -> list[SessionRecord]:
        """Its record and those whose `trunk` it is. A store with many sessions does better than this."""
        return [record for record in self.all() if session in (record.id, record.trunk)]

    def with_relatives(self, sessions: Collection[str]) -> Iterator[SessionRecord]:
        """At least their records, and those that any chain of `parents`, `shared` or `transcript` ties to them."""
        return self.all()

    @abstractmethod
    def update(
        self, first: SessionRecord, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None
    ) -> SessionRecord:
        """Store `change` of the stored record, or of `first` if there is none, with `plan` as its active plan if given.

        No other thread or process comes between the read and the write. `change` must not use the store.
        """

    def put(self, record: SessionRecord, plan: Plan | None = None) -> SessionRecord:
        """Overwrites what another process may have stored. Prefer `update`."""
        return self.update(record, lambda _: record, plan)

    @abstractmethod
    def erase(self, session: str) -> None:
        """Its plans, its last request and then its record. There need be none."""

    @abstractmethod
    def plan(self, name: str) -> Plan | None:
        """None for a plan that is gone or damaged."""

    @abstractmethod
    def plans_for(self, digests: Iterable[str]) -> Iterator[Plan]:
        """Any session's plans for content with one of these hashes. This is how a fork finds its parent's."""

    @abstractmethod
    def last_request(self, session: str) -> LastRequest | None: ...

    @abstractmethod
    def put_last_request(self, session: str, request: LastRequest) -> None: ...


class Summaries(ABC):
    """What side models have written, by the hash of what they were shown, so that nothing is paid for twice."""

    @abstractmethod
    def get(self, key: str) -> str | None:
        """None for one that is missing, damaged or of a later version: it can be written again."""

    @abstractmethod
    def put(self, key: str, text: str, transcript: str) -> None: ...

    @abstractmethod
    def erase(self, transcript: str) -> None: ...


class Bookmarks(ABC):
    """The session of each conversation that is followed by its content, by a hash of its history so far.

    Losing one costs a chance to cut on a cold cache: plans are found by content without it.
    """

    @abstractmethod
    def session_at(self, stem: str) -> str | None: ...

    @abstractmethod
    def move(self, session: str, old: str, new: str) -> bool:
        """False, with nothing changed, if `old` is not the session's: of two that move one, only the first does.

        With no `old` it makes a bookmark. A store that cannot be written gives True.
        """

    @abstractmethod
    def sessions_starting(self, opening: str) -> set[str]:
        """Those with a bookmark whose id starts so."""

    @abstractmethod
    def sweep(self) -> None:
        """Forget those that have long been unused."""

    @abstractmethod
    def erase(self, session: str) -> None: ...


class Ledger(ABC):
    """The cuts that were really made in each session, and its running balance."""

    @abstractmethod
    def cuts(self, session: str) -> list[Cut]:
        """In the order they were added, without any that is damaged or of a later version."""

    @abstractmethod
    def add(self, session: str, cut: Cut) -> None: ...

    @abstractmethod
    def balance(self, session: str) -> Balance | None:
        """None where there is none, or it cannot be decoded."""

    @abstractmethod
    def put_balance(self, session: str, balance: Balance) -> None:
        """Called on every request under a plan, and need not be durable."""

    @abstractmethod
    def erase(self, session: str) -> None: ...


class Store:
    """Its parts raise StoreError where they cannot be read or written."""

    archive: Archive
    sessions: Records
    summaries: Summaries
    bookmarks: Bookmarks
    ledger: Ledger
    keeps_content = True
    """False for that of a replay, where no history has anything to inherit or to prove."""

    def log(self, traceback: str) -> str:
        """Keep the traceback of a failure, and say where. Empty if it is left to the `better_compact` logger."""
        return ""

    def batched(self, session: str, on_failure: Callable[[StoreError], object]) -> AbstractContextManager[None]:
        """Around one request. A server may read the session's state once, and put off small writes until the end."""
        return nullcontext()

    def connect(self) -> None:
        """Raise now what the first use would, for a server that cannot be reached."""

    def close(self) -> None:
        """Let go of any connections. The next use makes them again."""

    def scope(self, session: str) -> frozenset[str]:
        """The transcripts that a session's agent may search and recall from. Empty for a session with no archive."""
        return frozenset(record.transcript for record in self.sessions.with_branches(session))

    def discard(self, *sessions: str) -> None:
        """Remove all that is stored under these exact ids. People's requests go through `erasure.erase`.

        Each record goes last, so that a removal that was cut short can be found and repeated.
        """
        self.archive.erase(*map(key_of, sessions))
        for session in sessions:
            self.summaries.erase(key_of(session))
            self.bookmarks.erase(session)
            self.ledger.erase(session)
            self.sessions.erase(session)


def open_store(home: str | os.PathLike[str] | None = None, url: str | None = None) -> Store:
    """The one at `url`, else the folder. No message quotes an argument, which may hold a password."""
    if re.match(r"\s*postgres(ql)?:/", str(home)) or not (home is None or url is None):
        raise InvalidInput("Give either a folder as home=, or a postgresql:// URL as store=.")
    if url is None:
        from better_compact.store.folder import FolderStore

        return FolderStore(home)
    if not (isinstance(url, str) and url.strip().startswith(("postgresql://", "postgres://"))):
        raise InvalidInput("The store must be a URL that starts with postgresql://. Without one, the folder is used.")
    try:
        from better_compact.store.postgres import PostgresStore
    except ImportError as error:
        raise InvalidInput(f"A store on PostgreSQL needs a driver. {how_to_install('postgres')}") from error
    return PostgresStore(url.strip())


def default_home() -> Path:
    return Path(os.environ.get("BETTER_COMPACT_HOME") or "~/.better-compact")
