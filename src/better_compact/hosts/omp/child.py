"""Oh My Pi judges by the size of its stored history, so it is given compaction entries as well as patches."""

from dataclasses import replace
from urllib.parse import urlsplit

from better_compact.core.policy import PRESETS, Reason
from better_compact.core.tokens import overhead_tokens
from better_compact.engine.session import Outcome
from better_compact.formats.base import Message
from better_compact.hosts.bridge.child import Mirror, serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.omp.entries import as_planned, compaction_entry, refs_entry
from better_compact.hosts.omp.host import HOST
from better_compact.hosts.pi.commands import ROWS
from better_compact.hosts.pi.extension import Answer, Call, Limits, Model, Service
from better_compact.hosts.pi.files import snapcompact_text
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
    panel_rows = (*ROWS, "omp_compaction_owner")

    def methods(self) -> dict[str, Method]:
        return {**super().methods(), "hooks": self.hooks, "archive": self.archive}

    def limits(self, request: Request, model: Model) -> Limits:
        return _limits_of(request, model)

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
            session.archive_all()

    def outgoing(self, call: Call) -> Outcome:
        outcome = super().outgoing(call)
        report = outcome.report
        # Oh My Pi does not count what the shim put back, so its threshold is no safety net for that.
        if call.request.maybe("expanded", bool) and report.tokens_after > report.trigger and not outcome.plan:
            return _after(outcome, call.prepare(Reason.TRIGGER))
        return outcome

    def host_compaction(self, request: Request) -> Answer:
        reason = _REASONS.get(request.need("reason", str))
        with self.call(request) as call:
            outcome = call.session.look(call.state)
            if reason or outcome.report.tokens_after > outcome.report.trigger:
                outcome = _after(outcome, call.compact(reason or Reason.TRIGGER))
            told = self.told(call, outcome)
            if reason is Reason.OVERFLOW and not outcome.report.compacted:
                return told
            entry = self._entry(call)
        return {**told, "answer": {"compaction": entry} if entry else {"cancel": True}}

    def received(self, session: Mirror, message: Message) -> Message:
        return as_planned(session, message, self.sessions.peer)

    def told(self, call: Call, outcome: Outcome) -> Answer:
        entry = refs_entry(call.session, outcome.plan, self.sessions.peer)
        return {**super().told(call, outcome), "entry": entry}

    def _entry(self, call: Call) -> Answer | None:
        session, request = call.session, call.request
        state = replace(call.state, window=min(call.state.window, _ENTRY_WINDOW))
        # Whatever the person has chosen for requests, it holds all of the conversation and none of the Work.
        # That is sure to get Oh My Pi's count below its threshold, which a custom target might not.
        options = replace(session.options, preset=PRESETS["auto"], max_tokens=None)
        stored = session.rewrite(state, options=options, wait=0)
        return compaction_entry(session.conversation, stored, snapcompact_text(request.maybe("earlier", dict) or {}))


def _after(first: Outcome, second: Outcome) -> Outcome:
    """A warning is given only once, so those of the first must not be lost with it."""
    return replace(second, report=replace(second.report, warnings=first.report.warnings + second.report.warnings))


# Oh My Pi's own threshold and cache lifetime, worked out as it does.


def _limits_of(request: Request, model: Model) -> Limits:
    threshold = _threshold(request.maybe("compaction", dict) or {}, model.window) if model.window else None
    overhead = overhead_tokens(*(request.maybe("fixed", list) or ()))
    return Limits(threshold, _lifetime(request) if model.provider == "anthropic" else None, overhead)


def _threshold(settings: dict[str, float], window: int) -> int | None:
    if not settings.get("enabled", True):
        return None
    if (tokens := settings.get("thresholdTokens") or 0) > 0:
        return int(min(tokens, window))
    if (percent := settings.get("thresholdPercent") or 0) > 0:
        return int(window * min(percent, 99) / 100)
    share, chosen = int(window * _RESERVE_SHARE), settings.get("reserveTokens")
    reserve = max(share, _USUAL_RESERVE if chosen is None else chosen)
    is_impossible = reserve >= (window - share if chosen is None else window)
    return int(window - (share if is_impossible else reserve))


def _lifetime(request: Request) -> float | None:
    retention = request.maybe("retention", str)
    if retention == "none":
        return None
    if retention == "long" or (retention != "short" and request.maybe("oauth", bool)):
        return _LONG
    server = request.maybe("server", str)
    is_direct = not server or urlsplit(server).hostname == "api.anthropic.com"
    return _SHORT + _KEEP_ALIVES if is_direct else _SHORT


if __name__ == "__main__":
    serve(HOST.shim, FORMAT, lambda sessions: OmpService(sessions).methods())
