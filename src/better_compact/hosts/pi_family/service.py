"""The calls that the shared shim makes. Each host adds its own terms and its answer to the host's compaction."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from better_compact.engine.idle import before_message, while_idle
from better_compact.engine.one_shot import Outcome
from better_compact.engine.planning import archive_whole, record_of
from better_compact.engine.policy import Reason
from better_compact.formats.base import Message
from better_compact.history.parts import Kind
from better_compact.hosts.bridge.peer import Method
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.bridge.sessions import Session, Sessions
from better_compact.hosts.pi_family import panel, wording
from better_compact.hosts.pi_family.situation import HostTerms, Model, Situation, model_in
from better_compact.settings import SettingsSource, pi_files

Answer = dict[str, Any]
_PRINT_RUN_WAIT = 60


class Service(ABC):
    panel_rows: ClassVar[tuple[str, ...]] = panel.ROWS

    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self._sources: dict[tuple[Path, Path | None], SettingsSource] = {}

    @abstractmethod
    def terms(self, request: Request, model: Model) -> HostTerms: ...

    @abstractmethod
    def host_compaction(self, request: Request) -> Answer:
        """`answer` is what the shim returns from the host's `session_before_compact`."""

    def methods(self) -> dict[str, Method]:
        names = ("prepare", "compact", "host_compaction", "idle", "status", "report", "settings", "save")
        return {name: getattr(self, name) for name in names}

    def prepare(self, request: Request) -> Answer:
        with self.situation(request) as situation:
            outcome = self.outgoing(situation)
            return {**self.told(situation, outcome), "patches": situation.session.changes_to(outcome.patches)}

    def outgoing(self, situation: Situation) -> Outcome:
        return situation.prepare(situation.reason_owed(), sending=True)

    def compact(self, request: Request) -> Answer:
        is_idle = request.maybe("idle", bool)
        # Nothing outlives a print run, so its summaries cannot be left to the background.
        wait = _PRINT_RUN_WAIT if request.maybe("printing", bool) and not is_idle else 0
        with self.situation(request) as situation:
            outcome = situation.prepare(Reason.COLD_CACHE if is_idle else Reason.MANUAL, wait=wait)
            text = wording.compacted(outcome.report) or ("" if is_idle else wording.nothing_to_do(outcome.report))
            return {**self.told(situation, outcome), "text": text}

    def idle(self, request: Request) -> Answer:
        """`moment` is "message" before one is sent, "opened" for a session or model just chosen, else "waiting"."""
        with self.situation(request) as situation:
            settings, moment = situation.loaded.settings, request.need("moment", str)
            expiry = situation.expiry if settings.automatic and settings.idle_enabled else None
            now, busy = situation.now, bool(request.maybe("busy", bool))
            if moment == "message":
                return {"compact": before_message(expiry, now=now, busy=busy)}
            # Oh My Pi has no event for a change of model.
            state, model = situation.session.state, situation.model.key
            is_new = moment == "opened" or state.get("watched", model) != model
            state["watched"] = model
        was_cold = is_new and expiry is not None and expiry <= now
        return while_idle(None if was_cold else expiry, now=now, busy=busy)._asdict()

    def status(self, request: Request) -> Answer:
        with self.situation(request) as situation:
            return self.told(situation, situation.look())

    def report(self, request: Request) -> Answer:
        with self.situation(request) as situation:
            outcome = situation.look()
            return {**self.told(situation, outcome), "text": wording.report(situation, outcome)}

    def settings(self, request: Request) -> Answer:
        loaded = self.source(request).load()
        rows = panel.rows(loaded.settings, self.panel_rows)
        return {"rows": rows, "text": panel.as_text(rows, Path(request.need("agentDir", str)))}

    def save(self, request: Request) -> Answer:
        name, value = request.need("name", str), request.need("value", str).strip()
        return {"text": panel.save(self.source(request), name, value, self.panel_rows)}

    def source(self, request: Request) -> SettingsSource:
        project = Path(request.need("project", str)) if request.maybe("trusted", bool) else None
        key = Path(request.need("agentDir", str)), project
        if key not in self._sources:
            self._sources[key] = SettingsSource(pi_files(*key))
        return self._sources[key]

    @contextmanager
    def situation(self, request: Request) -> Iterator[Situation]:
        model = model_in(request)
        with self.sessions.synced(request, self.received) as session:
            session.live.conversation.reuses_patches = True
            yield Situation(session, request, self.source(request).load(), model, self.terms(request, model))

    def received(self, session: Session, message: Message) -> Message:
        """A new or changed message, as plans are to see it."""
        return message

    def told(self, situation: Situation, outcome: Outcome) -> Answer:
        return {"status": wording.status(outcome), "warnings": situation.session.news(outcome.report.warnings)}


def archive_history(session: Session, request: Request) -> None:
    """Keep what the host may overwrite or summarize."""
    live, kept = session.live, session.state.setdefault("archived", set())
    items = live.conversation.history.items
    if fresh := [item for item in items if item.kind is not Kind.SYSTEM and item.ref not in kept]:
        record = record_of(live.store, live.id, request.maybe("project", str), request.maybe("source", str) or "")
        archive_whole(live.store, record, fresh)
        kept.update(item.ref for item in fresh)
