"""Finds the stored plan that fits a history, across restarts, forks and wound-back conversations."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from better_compact.core.history import History
from better_compact.core.plan import Plan
from better_compact.core.refs import REF
from better_compact.engine.session_archive import SessionArchive
from better_compact.errors import InvalidInput
from better_compact.formats import Conversation
from better_compact.store import SessionRecord, Store, key_of
from better_compact.store.lineage import claim, locate, refs_of, register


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
        self._loaded = {
            name: self._loaded[name] if name in self._loaded else self._load(name) for name in self.record.plans
        }
        active = self._loaded.get(self.record.active)
        if active and active.fits(history):
            self.plan = active
            return False
        fitting = {name: plan for name, plan in self._loaded.items() if plan and plan.fits(history)}
        name = max(fitting, key=lambda name: fitting[name].stop, default="")
        self.plan = fitting.get(name)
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
        return next((plan for name in older if (plan := self._loaded.get(name)) and plan.fits(history)), None)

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
            plans = [plan for name in (record.active, *record.plans) if name and (plan := sessions.plan(name))]
        else:
            plans = sorted(sessions.plans_for(history.digests()), key=lambda plan: (-plan.stop, -plan.tokens_saved))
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
        self._loaded[self.record.active] = self.plan = plan
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)

    def _inherit(self, history: History, window: int) -> None:
        if self._store.sessions.last_request(self.record.id):
            return
        plans = self._store.sessions.plans_for(history.digests())
        fitting = [
            plan for plan in plans if plan.window == window and plan.fits(history) and _quotes_only(plan, history)
        ]
        parents = max(fitting, key=lambda plan: (plan.stop, plan.tokens_saved), default=None)
        if parents and self._is_usable(parents, parents.transcript_name):
            parent = parents.transcript_name
            self.update(lambda record: record._replace(parents=tuple(sorted({*record.parents, parent})), is_whole=True))
            self._archive_under(parents, history)
            # The notice stays as it is, for the cache's sake, though it may name the parent's transcript.
            self.keep(replace(parents, transcript=self._store.archive.location(self.record.transcript)))

    def _own(self, history: History) -> None:
        was_shared = (self._store.sessions.get(self.record.id) or self._blank).transcript != key_of(self.record.id)
        self.record = register(self._store, self._blank)
        if was_shared and (plan := self.peek(history)):
            self._archive_under(plan, history)
        self.record = self.archive.take_inheritance(self.record, history)
        if not self.record.is_whole:
            self.update(lambda record: record._replace(is_whole=True))
        if self._corrects(self.record):
            self.update(lambda record: record._replace(trunk=self._blank.trunk, is_trunk_guessed=False))

    def _corrects(self, stored: SessionRecord) -> bool:
        return stored.is_trunk_guessed and stored.trunk != self._blank.trunk

    def _archive_under(self, plan: Plan, history: History) -> None:
        """From the session's own history, but for the lists that the plan names."""
        own = self.record.transcript
        self._store.archive.add(own, self.archive.originals(history.items[: plan.stop]), self.archive.receipts(plan))
        self.record = claim(self._store, self.record, locate(self._store, refs_of(plan), self.record.parents, own))

    def _load(self, name: str) -> Plan | None:
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)
        plan = self._store.sessions.plan(name)
        return plan if plan and self._is_usable(plan, self.record.transcript) else None

    def _is_usable(self, plan: Plan, transcript: str) -> bool:
        """A plan whose archive has been erased or damaged would hand out dead refs."""
        return plan.format == self._format and self._store.archive.holds_all(transcript, refs_of(plan))
