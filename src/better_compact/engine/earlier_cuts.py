"""Finds the stored plan that fits a history, across restarts, forks and wound-back conversations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from better_compact.core.history import History
from better_compact.core.plan import Plan
from better_compact.core.refs import REF
from better_compact.engine.session_archive import SessionArchive
from better_compact.errors import InvalidInput
from better_compact.formats.conversation import Conversation
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.lineage import claim, locate, refs_of, register

_ESTIMATE_MARGIN = 2
"""Our estimate can be up to this many times the provider's count."""


def _reach(plan: Plan) -> tuple[int, int]:
    return plan.stop, plan.tokens_saved


def _quotes_only(plan: Plan, history: History) -> bool:
    """A notice can quote what its own session pinned, which this one may never have seen."""
    refs = set(REF.findall(plan.notice)).difference(refs_of(plan))
    if refs:
        refs.difference_update(ref for item in history.items for ref in (item.ref, item.body.ref))
    return all(any(ref in item.content for item in history.items) for ref in refs)


def _without(record: SessionRecord, plan: str) -> SessionRecord:
    return record._replace(plans=tuple(name for name in record.plans if name != plan))


class StoredPlans:
    def __init__(
        self,
        store: Store,
        session: str,
        conversation: Conversation,
        project: str | None,
        source: str,
        trunk: str | None = None,
    ) -> None:
        self._store = store
        self._format = conversation.format.name
        self.archive = SessionArchive(store, session, conversation)
        self._loaded: dict[str, Plan | None] = {}
        self.record = self._blank = SessionRecord(
            session, key_of(session), project or str(Path.cwd()), source, trunk=trunk
        )
        self.plan: Plan | None = None
        """The plan in force."""
        self._length: int | None = None
        """Of the history at the last request."""
        self._transcript_stamp = ""

    def refresh(self, history: History, window: int) -> bool:
        """Settle on a plan for `history`. True if the one that was in force no longer fits."""
        is_first, is_rewritten = self._length is None, len(history.items) < (self._length or 0)
        is_new = is_first and not (self._store.sessions.get(self.record.id) or self._blank).plans
        if is_first or is_rewritten:
            self.adopt(history)
        if is_new:
            self._inherit(history, window)
        self._length = len(history.items)
        stored = self._store.sessions.get(self.record.id)
        # Another process may have planned since.
        self.record = stored or self._blank
        if self._loaded and self._transcript_stamp != self._store.archive.stamp(self.record.transcript):
            self._loaded = {}
        # The plan in force is nearly always the one, and then no other is read.
        name, self.plan = self._first_fitting(dict.fromkeys((self.record.active, *self.record.plans)), history)
        if name == self.record.active:
            return False
        self.update(lambda record: record._replace(active=name))
        return True

    def pin(self, name: str, *, keep: bool) -> tuple[str, ...]:
        if not (name := name.strip()):
            raise InvalidInput("Name what to pin: a ref, or a file.")
        if keep and name.startswith("bc:"):
            # A fork may pin what it inherits before it has been cut.
            if self.archive.trace(history := self.archive.conversation.history):
                self._own(history)
            self._store.archive.fetch(name, self.scope())
        elif not keep and name not in (self._store.sessions.get(self.record.id) or self.record).pins:
            raise InvalidInput(f"{name!r} is not pinned.")
        added = [name] if keep else []
        self.update(lambda record: record._replace(pins=(*(pin for pin in record.pins if pin != name), *added)))
        return self.record.pins

    def before_the_last_cut(self, history: History) -> Plan | None:
        """The newest plan that is older than the one in force, and fits."""
        older = self.record.plans[self.record.plans.index(self.record.active) + 1 :]
        return self._first_fitting(older, history)[1]

    def go_back_to(self, plan: Plan | None) -> None:
        """Forget the plan in force, so that it is not chosen again."""
        undone, active = (
            self.record.active,
            next((name for name, each in self._loaded.items() if each is plan and plan), ""),
        )
        self.update(lambda record: _without(record, undone)._replace(active=active))
        self.plan = plan

    def scope(self) -> frozenset[str]:
        """All conversations of the session. The person pins for the session, and need not know its branches."""
        trunk = self._blank.trunk
        return self._store.scope(self.record.id if trunk is None else trunk)

    def peek(self, history: History) -> Plan | None:
        """The plan that the next request would replay, found without changing anything."""
        sessions = self._store.sessions
        if record := sessions.get(self.record.id):
            plans: Iterable[Plan] = filter(None, map(sessions.plan, filter(None, (record.active, *record.plans))))
        else:
            plans = sorted(sessions.plans_for(history.digests()), key=_reach, reverse=True)
        return next((plan for plan in plans if plan.fits(history)), None)

    def adopt(self, history: History) -> None:
        """Bring into the session's own transcript what its history inherits. Most have none, and write nothing."""
        stored = self._store.sessions.get(self.record.id)
        has_moved = stored and self._blank.source not in ("", *stored.files)
        if self.archive.trace(history) or has_moved or (stored and (not stored.is_whole or self._corrects(stored))):
            self._own(history)

    def register(self, history: History) -> None:
        """Must have returned before anything is archived, so that a write that fails leaves nothing unowned."""
        self.archive.trace(history)
        self._own(history)

    def update(self, change: Callable[[SessionRecord], SessionRecord], plan: Plan | None = None) -> None:
        self.record = self._store.sessions.update(self._blank, change, plan)

    def keep(self, plan: Plan, *, in_place: bool = False) -> None:
        """One that is kept `in_place` of the plan in force adds no step for an undo to take back."""
        replaced = self.record.active if in_place else ""
        self.update(lambda record: _without(record, replaced), plan)
        self.plan, self._loaded = plan, {self.record.active: plan}
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)

    def _inherit(self, history: History, window: int) -> None:
        if self._store.sessions.last_request(self.record.id):
            return
        plans = self._store.sessions.plans_for(history.digests())
        fitting = [
            plan for plan in plans if plan.window == window and plan.fits(history) and _quotes_only(plan, history)
        ]
        newest = max(fitting, key=_reach, default=None)
        if not (newest and self._is_usable(newest, parent := newest.transcript_name)):
            return
        # The parent's earlier cuts come too, as far back as an undo might fit.
        earlier = [plan for plan in fitting if plan.transcript_name == parent and _reach(plan) < _reach(newest)]
        earlier = [plan for plan in earlier if history.tokens - plan.tokens_saved < window * _ESTIMATE_MARGIN]
        cuts = [*sorted((plan for plan in earlier if self._is_usable(plan, parent)), key=_reach), newest]
        self.update(lambda record: record._replace(parents=tuple(sorted({*record.parents, parent})), is_whole=True))
        self._archive_under(cuts, history)
        for plan in cuts:
            # The notice stays as it is, for the cache's sake, though it may name the parent's transcript.
            self.keep(replace(plan, transcript=self._store.archive.location(self.record.transcript)))

    def _own(self, history: History) -> None:
        was_shared = (self._store.sessions.get(self.record.id) or self._blank).transcript != key_of(self.record.id)
        self.record = register(self._store, self._blank)
        if was_shared and (plan := self.peek(history)):
            self._archive_under([plan], history)
        self.record = self.archive.take_inheritance(self.record, history)
        if not self.record.is_whole:
            self.update(lambda record: record._replace(is_whole=True))
        if self._corrects(self.record):
            self.update(lambda record: record._replace(trunk=self._blank.trunk, is_trunk_guessed=False))

    def _corrects(self, stored: SessionRecord) -> bool:
        return stored.is_trunk_guessed and stored.trunk != self._blank.trunk

    def _archive_under(self, plans: Sequence[Plan], history: History) -> None:
        """From the session's own history, but for the lists that the plans name. The last reaches furthest."""
        own, refs = self.record.transcript, {ref for plan in plans for ref in refs_of(plan)}
        receipts = [receipt for plan in plans for receipt in self.archive.receipts(plan)]
        self._store.archive.add(own, self.archive.originals(history.items[: plans[-1].stop]), receipts)
        self.record = claim(self._store, self.record, locate(self._store, refs, self.record.parents, own))

    def _first_fitting(self, names: Iterable[str], history: History) -> tuple[str, Plan | None]:
        for name in filter(None, names):
            if name not in self._loaded:
                self._loaded[name] = self._load(name)
            if (plan := self._loaded[name]) and plan.fits(history):
                return name, plan
        return "", None

    def _load(self, name: str) -> Plan | None:
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)
        plan = self._store.sessions.plan(name)
        return plan if plan and self._is_usable(plan, self.record.transcript) else None

    def _is_usable(self, plan: Plan, transcript: str) -> bool:
        """A plan whose archive has been erased or damaged would hand out dead refs."""
        return plan.format == self._format and self._store.archive.holds_all(transcript, refs_of(plan))
