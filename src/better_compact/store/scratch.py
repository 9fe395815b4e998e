"""A store for replays. It remembers plans until the process ends, and archives nothing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from better_compact.core.history import Attachment, Item
from better_compact.core.ledger import Balance, Cut
from better_compact.core.plan import Plan
from better_compact.errors import UnknownRef
from better_compact.store import (
    Archive,
    Clock,
    Hits,
    LastRequest,
    Ledger,
    Query,
    Records,
    Scope,
    SessionRecord,
    Store,
    Summaries,
)


class ScratchStore(Store):
    keeps_content = False

    def __init__(self) -> None:
        self.archive, self.sessions, self.summaries = _NoArchive(), _Records(), _NoSummaries()
        self.ledger = ScratchLedger()


class _NoArchive(Archive):
    def location(self, transcript: str) -> str:
        return "~/.better-compact/transcripts/session.txt"

    def add(self, name: str, items: Iterable[Item], listings: Iterable[str] = (), time_of: Clock | None = None) -> None:
        """Nothing of a replay is ever sent."""

    def holds_all(self, name: str, refs: Iterable[str]) -> bool:
        return True

    def holders_of(self, refs: Iterable[str], *, as_lists: bool = False) -> dict[str, set[str]]:
        return {}

    def copy(self, source: str, name: str, refs: Collection[str]) -> None:
        """It holds nothing."""

    def erase(self, *names: str) -> None:
        """It holds nothing."""

    def stamp(self, name: str) -> str:
        return ""

    def fetch(self, ref: str, transcripts: Scope) -> str | Attachment:
        raise UnknownRef(f"A replay does not archive {ref}.")

    def search(self, query: Query, transcripts: Scope, limit: int) -> Hits:
        return Hits()


class _Records(Records):
    """Only each session's newest plan is kept, under the session's id."""

    def __init__(self) -> None:
        self._records: dict[str, SessionRecord] = {}
        self._plans: dict[str, Plan] = {}
        self._last_requests: dict[str, LastRequest] = {}

    def get(self, session: str) -> SessionRecord | None:
        return self._records.get(session)

    def all(self) -> Iterator[SessionRecord]:
        return iter(self._records.values())

    def update(
        self, first: SessionRecord, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None
    ) -> SessionRecord:
        record = change(self._records.get(first.id, first))
        if plan:
            self._plans[record.id] = plan
            record = record._replace(plans=(record.id,), active=record.id)
        self._records[record.id] = record
        return record

    def erase(self, session: str) -> None:
        for held in (self._plans, self._last_requests, self._records):
            held.pop(session, None)

    def plan(self, name: str) -> Plan | None:
        return self._plans.get(name)

    def plans_for(self, digests: Iterable[str]) -> Iterator[Plan]:
        return iter(())

    def last_request(self, session: str) -> LastRequest | None:
        return self._last_requests.get(session)

    def put_last_request(self, session: str, request: LastRequest) -> None:
        self._last_requests[session] = request


class _NoSummaries(Summaries):
    def get(self, key: str) -> str | None:
        return None

    def put(self, key: str, text: str, transcript: str) -> None:
        """A replay calls no model."""

    def erase(self, transcript: str) -> None:
        """It holds nothing."""


class ScratchLedger(Ledger):
    def __init__(self) -> None:
        self._cuts: defaultdict[str, list[Cut]] = defaultdict(list)
        self._balances: dict[str, Balance] = {}

    def cuts(self, session: str) -> list[Cut]:
        return list(self._cuts[session])

    def add(self, session: str, cut: Cut) -> None:
        self._cuts[session].append(cut)

    def balance(self, session: str) -> Balance | None:
        return self._balances.get(session)

    def put_balance(self, session: str, balance: Balance) -> None:
        self._balances[session] = balance

    def erase(self, session: str) -> None:
        self._cuts.pop(session, None)
        self._balances.pop(session, None)
