"""Oh My Pi judges by the size of its stored history, so it is given compaction entries as well as patches."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from better_compact.core.options import PRESETS
from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.outcome import Outcome, Rewrite
from better_compact.formats import Message
from better_compact.hosts.bridge.child import Mirror, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.omp.entry import compaction_entry
from better_compact.hosts.omp.host import HOST
from better_compact.hosts.omp.pruned import as_planned, refs_entry
from better_compact.hosts.pi.entries import snapcompact_text
from better_compact.hosts.pi.events import Answer, Facts, Hooks, HooksAnswer, HostCompaction, NativeCompaction
from better_compact.hosts.pi.extension import Call, Limits, Service
from better_compact.hosts.pi.format import FORMAT

_REASONS = {
    "manual": Reason.MANUAL,
    "overflow": Reason.OVERFLOW,
    "incomplete": Reason.OVERFLOW,
    "idle": Reason.COLD_CACHE,
}
_ENTRY_WINDOW = 200_000
"""Keeps an entry's text below the 500,000 characters at which Oh My Pi cuts it on disk."""

_USUAL_RESERVE = 16_384
_RESERVE_SHARE = 0.15
_SHORT, _LONG = 300, 3_600
_KEEP_ALIVES = 3 * (_SHORT - 15)
"""No event reports these refreshes, so all three are taken to have happened."""


class OmpService(Service):
    def methods(self) -> dict[str, Method]:
        return {**super().methods(), "hooks": self.hooks, "archive": self.archive}

    def limits(self, facts: Facts) -> Limits:
        window = facts.model.window
        return Limits(
            threshold=_threshold(facts.compaction or NativeCompaction(), window) if window else None,
            cache_ttl=_lifetime(facts) if facts.model.provider == "anthropic" else None,
            overhead=overhead_tokens(*facts.fixed),
            # It does not count what the shim has put back, and makes no summary once it has asked us for one.
            relies_on_us=facts.expanded or facts.reason is not None,
        )

    def hooks(self, request: Request) -> HooksAnswer:
        """Which hooks a session needs. Merely having one changes what Oh My Pi does."""
        facts = request.read(Facts)
        loaded = self.source(facts).load()
        owner = request.read(Hooks).owner or loaded.settings.omp_compaction_owner
        record = self.sessions.store.sessions.get(facts.session)
        answers = owner == "better-compact"
        prunes = answers or loaded.settings.automatic or bool(record and record.active)
        return {"owner": owner, "answers": answers, "prunes": prunes}

    def archive(self, request: Request) -> None:
        with self.sessions.synced(request) as session:
            session.archive()

    def host_compaction(self, request: Request) -> Answer:
        event = request.read(HostCompaction)
        reason = _REASONS.get(event.reason)
        with self.call(request) as call:
            outcome = call.prepare(reason, Moment.STEP)
            told = self.told(call, outcome)
            if reason is Reason.OVERFLOW and not outcome.report.compacted:
                return told
            entry = self._entry(call, event)
        return {**told, "answer": {"compaction": entry} if entry else {"cancel": True}}

    def received(self, session: Mirror, message: Message) -> Message:
        return as_planned(session, super().received(session, message), self.sessions.peer)

    def told(self, call: Call, outcome: Outcome) -> Answer:
        entry = refs_entry(call.session, outcome.plan, self.sessions.peer)
        return {**super().told(call, outcome), "entry": entry}

    def _entry(self, call: Call, event: HostCompaction) -> dict[str, Any] | None:
        session = call.session
        state = replace(call.state, window=min(call.state.window, _ENTRY_WINDOW))
        # Whatever the person has chosen for requests, it holds all of the conversation and none of the Work.
        # That is sure to get Oh My Pi's count below its threshold, which a custom target might not.
        options = replace(
            call.loaded.settings.options,
            instructions=call.facts.instructions or "",
            preset=PRESETS["auto"],
            max_tokens=None,
        )
        rewrite = Rewrite(options=options, is_taken=lambda _: False)
        stored = session.prepare(state, Reason.MANUAL, rewrite=rewrite)
        return compaction_entry(session.conversation, stored, snapcompact_text(event.earlier))


def _threshold(settings: NativeCompaction, window: int) -> int | None:
    """It is worked out as Oh My Pi does."""
    if settings.enabled is False:
        return None
    if (tokens := settings.threshold_tokens or 0) > 0:
        return int(min(tokens, window))
    if (percent := settings.threshold_percent or 0) > 0:
        return int(window * min(percent, 99) / 100)
    share, chosen = int(window * _RESERVE_SHARE), settings.reserve_tokens
    reserve = max(share, _USUAL_RESERVE if chosen is None else chosen)
    is_impossible = reserve >= (window - share if chosen is None else window)
    return int(window - (share if is_impossible else reserve))


def _lifetime(facts: Facts) -> float | None:
    retention = facts.retention
    if retention == "none":
        return None
    if retention == "long" or (retention != "short" and facts.oauth):
        return _LONG
    server = facts.server
    is_direct = not server or urlsplit(server).hostname == "api.anthropic.com"
    return _SHORT + _KEEP_ALIVES if is_direct else _SHORT


if __name__ == "__main__":
    serve(HOST.shim, FORMAT, lambda sessions: OmpService(sessions).methods())
