"""pi's history is never compacted. Each request is patched, and pi's own compaction is told that it is not needed."""

from better_compact.core.policy import Reason
from better_compact.errors import DoesNotFit
from better_compact.hosts.bridge.child import serve
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.pi.extension import Answer, Call, Limits, Model, Service
from better_compact.hosts.pi.format import FORMAT, OVERFLOW_SUMMARY
from better_compact.hosts.pi.host import HOST

_USUAL_RESERVE = 16_384


class PiService(Service):
    def methods(self) -> dict[str, Method]:
        return {**super().methods(), "warming": self.warming}

    def warming(self, request: Request) -> Answer:
        """pi pays to keep its last request cached. After a new plan, no request will start like that one."""
        with self.sessions.synced(request) as session:
            return {"action": "stop"} if session.unsent else {}

    def limits(self, request: Request, model: Model) -> Limits:
        compaction = Request(request.maybe("compaction", dict) or {})
        override = Request(Request(compaction.maybe("modelOverrides", dict) or {}).maybe(model.key, dict) or {})
        reserves = (override.maybe("reserveTokens", int), compaction.maybe("reserveTokens", int), _USUAL_RESERVE)
        reserve = next(tokens for tokens in reserves if tokens is not None)
        is_enabled = compaction.maybe("enabled", bool) is not False
        lifetimes = Request(request.maybe("model", dict) or {}).maybe("promptCache", dict) or {}
        lifetime = lifetimes.get("long" if request.maybe("retention", str) == "long" else "short")
        return Limits(model.window - reserve if model.window and is_enabled else None, lifetime)

    def host_compaction(self, request: Request) -> Answer:
        with self.call(request) as call:
            answer = self._in_place_of_summary(call, request)
            if answer is None:
                call.session.archive_all()
            return answer or {}

    def _in_place_of_summary(self, call: Call, request: Request) -> Answer | None:
        reason = request.need("reason", str)
        # `/compact` asks for pi's summary by name.
        if reason == "manual" or not call.loaded.settings.automatic:
            return None
        try:
            outcome = call.compact(Reason.OVERFLOW if reason == "overflow" else None)
        except DoesNotFit:
            return None
        told = self.told(call, outcome)
        # pi judges before we see the next request, so one large step can take it past its threshold first.
        if reason != "overflow" or not request.maybe("willRetry", bool):
            return {**told, "answer": {"cancel": True}}
        if not outcome.report.compacted:
            return None
        keeping_all = {"summary": OVERFLOW_SUMMARY, **request.need("unchanged", dict)}
        return {**told, "answer": {"compaction": {**keeping_all, "tokensBefore": outcome.report.tokens_before}}}


if __name__ == "__main__":
    serve(HOST.shim, FORMAT, lambda sessions: PiService(sessions).methods())
