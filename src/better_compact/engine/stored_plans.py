"""Finds the stored plan that fits a history, across restarts, forks and wound-back conversations."""

from pathlib import Path

from better_compact.core.history import History
from better_compact.core.plan import Plan
from better_compact.store import SessionRecord, Store, key_of


class StoredPlans:
    def __init__(self, store: Store, session: str, format: str, project: str | None, source: str) -> None:
        self._store = store
        self._format = format
        self._loaded: dict[str, Plan | None] = {}
        self.record = SessionRecord(session, key_of(session), project or str(Path.cwd()), source)
        self.plan: Plan | None = None
        """The plan in force."""
        self._sought_parent = False
        self._transcript_stamp = ""

    def refresh(self, history: History, window: int) -> bool:
        """Settle on a plan for `history`. True if the one that was in force no longer fits."""
        stored = self._store.sessions.get(self.record.id)
        if stored is None and not self._sought_parent:
            self._sought_parent = True
            self._inherit(history, window)
        # Another process may have planned since.
        self.record = stored or self.record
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
        self.record = self._store.sessions.put(self.record._replace(active=name))
        return True

    def peek(self, history: History) -> Plan | None:
        """The plan that the next request would replay, found without changing anything."""
        sessions = self._store.sessions
        if record := sessions.get(self.record.id):
            plans = [plan for name in (record.active, *record.plans) if name and (plan := sessions.plan(name))]
        else:
            plans = sorted(sessions.plans_for(history.digests()), key=lambda plan: (-plan.stop, -plan.tokens_saved))
        return next((plan for plan in plans if plan.fits(history)), None)

    def keep(self, plan: Plan) -> None:
        self.record = self._store.sessions.put(self.record, plan)
        self._loaded[self.record.active] = self.plan = plan
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)

    def _inherit(self, history: History, window: int) -> None:
        if self._store.sessions.last_request(self.record.id):
            return
        plans = self._store.sessions.plans_for(history.digests())
        fitting = [plan for plan in plans if plan.window == window and plan.fits(history)]
        parents = max(fitting, key=lambda plan: (plan.stop, plan.tokens_saved), default=None)
        if parents and self._is_usable(parents):
            self.record = self.record._replace(transcript=parents.transcript_name)
            self.keep(parents)

    def _load(self, name: str) -> Plan | None:
        self._transcript_stamp = self._store.archive.stamp(self.record.transcript)
        plan = self._store.sessions.plan(name)
        return plan if plan and self._is_usable(plan) else None

    def _is_usable(self, plan: Plan) -> bool:
        """A plan whose archive has been erased or damaged would hand out dead refs."""
        refs = [*(edit.ref for edit in plan.edits), *(fold.ref for fold in plan.folds), plan.removed_ref]
        return plan.format == self._format and self._store.archive.holds_all(plan.transcript_name, filter(None, refs))
