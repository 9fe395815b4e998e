"""Oh My Pi judges by the size of its stored history, so it is given compaction entries as well as patches."""

from dataclasses import replace

from better_compact.engine.one_shot import Outcome, compact_once
from better_compact.engine.policy import Reason
from better_compact.formats.base import Message
from better_compact.formats.pi import FORMAT
from better_compact.formats.pi.entries import snapcompact_text
from better_compact.hosts.bridge.child import serve
from better_compact.hosts.bridge.peer import Method
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.bridge.sessions import Session
from better_compact.hosts.omp import overwritten
from better_compact.hosts.omp.entry import entry_of
from better_compact.hosts.omp.host import HOST
from better_compact.hosts.omp.terms import terms_of
from better_compact.hosts.pi_family import panel
from better_compact.hosts.pi_family.service import Answer, Service, archive_history
from better_compact.hosts.pi_family.situation import HostTerms, Model, Situation
from better_compact.ladder.presets import PRESETS

_REASONS = {
    "manual": Reason.MANUAL,
    "overflow": Reason.OVERFLOW,
    "incomplete": Reason.OVERFLOW,
    "idle": Reason.COLD_CACHE,
}
_ENTRY_WINDOW = 200_000
"""Keeps an entry's text below the 500,000 characters at which Oh My Pi cuts it on disk."""


class OmpService(Service):
    panel_rows = (*panel.ROWS, "omp_compaction_owner")

    def methods(self) -> dict[str, Method]:
        return {**super().methods(), "hooks": self.hooks, "archive": self.archive}

    def terms(self, request: Request, model: Model) -> HostTerms:
        return terms_of(request, model)

    def hooks(self, request: Request) -> Answer:
        """Which hooks a session needs. Merely having one changes what Oh My Pi does."""
        loaded = self.source(request).load()
        owner = request.maybe("owner", str) or loaded.settings.omp_compaction_owner
        record = self.sessions.store.sessions.get(request.need("session", str))
        answers = owner == "better-compact"
        prunes = answers or loaded.settings.automatic or bool(record and record.active)
        return {"owner": owner, "answers": answers, "prunes": prunes}

    def archive(self, request: Request) -> None:
        with self.sessions.synced(request) as session:
            archive_history(session, request)

    def outgoing(self, situation: Situation) -> Outcome:
        outcome = super().outgoing(situation)
        report = outcome.report
        # Oh My Pi does not count what the shim put back, so its threshold is no safety net for that.
        if situation.request.maybe("expanded", bool) and report.tokens_after > report.trigger and not outcome.plan:
            return situation.prepare(Reason.TRIGGER, sending=True)
        return outcome

    def host_compaction(self, request: Request) -> Answer:
        reason = _REASONS.get(request.need("reason", str))
        with self.situation(request) as situation:
            outcome = situation.look()
            if reason or outcome.report.tokens_after > outcome.report.trigger:
                outcome = situation.prepare(reason or Reason.TRIGGER)
            told = self.told(situation, outcome)
            if reason is Reason.OVERFLOW and not outcome.report.compacted:
                return told
            entry = self._entry(situation)
        return {**told, "answer": {"compaction": entry} if entry else {"cancel": True}}

    def received(self, session: Session, message: Message) -> Message:
        return overwritten.as_planned(session, message, self.sessions.peer)

    def told(self, situation: Situation, outcome: Outcome) -> Answer:
        entry = overwritten.entry_for(situation.session, outcome.plan, self.sessions.peer)
        return {**super().told(situation, outcome), "entry": entry}

    def _entry(self, situation: Situation) -> Answer | None:
        live, request, policy = situation.session.live, situation.request, situation.policy
        stored = compact_once(
            live.store,
            live.conversation,
            replace(policy, window=min(policy.window, _ENTRY_WINDOW), preset=PRESETS["light"]),
            session=live.id,
            project=request.need("project", str),
            source=request.maybe("source", str) or "",
        )
        return entry_of(live.conversation, stored, snapcompact_text(request.maybe("earlier", dict) or {}))


if __name__ == "__main__":
    serve(HOST.shim, FORMAT, lambda sessions: OmpService(sessions).methods())
