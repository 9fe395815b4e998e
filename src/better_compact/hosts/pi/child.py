"""pi's history is never compacted. Each request is patched, and pi's own compaction is told that it is not needed."""

from contextlib import suppress

from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.errors import DoesNotFit
from better_compact.hosts.bridge.child import serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.pi.events import Answer, Facts, HostCompaction, NativeCompaction, Reserve
from better_compact.hosts.pi.extension import Call, Limits, Service
from better_compact.hosts.pi.format import FORMAT, OVERFLOW_SUMMARY
from better_compact.hosts.pi.host import HOST

_USUAL_RESERVE = 16_384


class PiService(Service):
    hidden_settings = ("omp_compaction_owner",)

    def methods(self) -> dict[str, Method]:
        return {**super().methods(), "warming": self.warming}

    def warming(self, request: Request) -> dict[str, str]:
        """pi pays to keep its last request cached. After a new plan, no request will start like that one."""
        with self.sessions.synced(request) as session:
            return {"action": "stop"} if session.state.get("unsent") else {}

    def limits(self, facts: Facts) -> Limits:
        model, compaction = facts.model, facts.compaction or NativeCompaction()
        override = (compaction.model_overrides or {}).get(model.key, Reserve())
        reserves = (override.reserve_tokens, compaction.reserve_tokens, _USUAL_RESERVE)
        reserve = int(next(tokens for tokens in reserves if tokens is not None))
        lifetime = (model.prompt_cache or {}).get("long" if facts.retention == "long" else "short")
        return Limits(model.window - reserve if model.window and compaction.enabled is not False else None, lifetime)

    def host_compaction(self, request: Request) -> Answer:
        with self.call(request) as call:
            answer = self._in_place_of_summary(call, request.read(HostCompaction))
            if answer is not None:
                return answer
            call.session.archive()
            # pi summarizes in one request. Where the history has outgrown the window, it gets what the model last saw.
            with suppress(DoesNotFit):
                outcome = call.look()
                if outcome.plan and outcome.report.raw_tokens > outcome.report.window:
                    return {"patches": call.session.changes_to(outcome.patches)}
            return {}

    def _in_place_of_summary(self, call: Call, event: HostCompaction) -> Answer | None:
        reason = event.reason
        # `/compact` asks for pi's summary by name.
        if reason == "manual" or not call.loaded.settings.automatic:
            return None
        try:
            outcome = call.prepare(Reason.OVERFLOW if reason == "overflow" else None, Moment.STEP)
        except DoesNotFit:
            return None
        told = self.told(call, outcome)
        # pi judges before we see the next request, so one large step can take it past its threshold first.
        if reason != "overflow" or not event.will_retry:
            return {**told, "answer": {"cancel": True}}
        if not outcome.report.compacted:
            return None
        keeping_all = {"summary": OVERFLOW_SUMMARY, **event.unchanged}
        return {**told, "answer": {"compaction": {**keeping_all, "tokensBefore": outcome.report.tokens_before}}}


if __name__ == "__main__":
    serve(HOST.shim, FORMAT, lambda sessions: PiService(sessions).methods())
