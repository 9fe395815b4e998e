"""One session at one moment: its model, its settings and its cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from better_compact.engine.idle import CacheUse, expiry_before_message
from better_compact.engine.models import UNKNOWN_WINDOW
from better_compact.engine.one_shot import Outcome
from better_compact.engine.policy import SHELL_WAY_BACK, Policy, Reason
from better_compact.files.base import seconds_of
from better_compact.formats.pi.replies import usage_since
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.bridge.sessions import Session
from better_compact.settings import Loaded

RECALL_TOOL = "better_compact_recall"
"""Oh My Pi's memory, and some of pi's extensions, have a `recall` of their own."""

_WAY_BACK = f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_WAY_BACK}"
_CODEX_LIFETIME = 3_600
_LEAST_THRESHOLD = 12_000


class Model(NamedTuple):
    provider: str
    id: str
    window: int | None

    @property
    def key(self) -> str:
        return f"{self.provider}/{self.id}"


def model_in(request: Request) -> Model:
    facts = Request(request.maybe("model", dict) or {})
    window = facts.maybe("contextWindow", int) or 0
    return Model(facts.maybe("provider", str) or "", facts.maybe("id", str) or "", window if window > 0 else None)


class HostTerms(NamedTuple):
    """What each host works out in its own way."""

    threshold: int | None
    lifetime: float | None
    overhead: int = 0


@dataclass(frozen=True)
class Situation:
    session: Session
    request: Request
    loaded: Loaded
    model: Model
    terms: HostTerms

    @property
    def now(self) -> float:
        """The host's clock, which also stamps its messages."""
        return self.request.need("now", int) / 1000

    @property
    def policy(self) -> Policy:
        window, threshold = self.model.window or UNKNOWN_WINDOW, self.terms.threshold
        if threshold is not None:
            # A reserve meant for large windows leaves a small one no room to work in.
            threshold = max(threshold, min(window // 2, _LEAST_THRESHOLD))
        policy = self.loaded.settings.policy(
            window=window,
            model=self.model.id,
            overhead=self.terms.overhead,
            host_threshold=threshold,
            way_back=_WAY_BACK,
            instructions=self.request.maybe("instructions", str) or "",
        )
        # The engine cannot see the host's refreshes of the cache, so expiry is judged here.
        return replace(policy, cache_ttl=None)

    @property
    def lifetime(self) -> float | None:
        own = _CODEX_LIFETIME if self.model.provider == "openai-codex" else self.terms.lifetime
        return own or self.loaded.settings.cache_ttl

    @property
    def expiry(self) -> float | None:
        """None where the cache's lifetime is not known, or nothing has been sent."""
        uses = cache_uses(self.request.maybe("entries", list) or [])
        return expiry_before_message(uses, self.model.key, self.lifetime)

    def prepare(self, reason: Reason | None = None, *, sending: bool = False, wait: float = 0) -> Outcome:
        # A summary that outlasts a print run is paid for and lost, so only the run that makes a plan asks for one.
        may_ask = not self.request.maybe("printing", bool) or wait > 0 or "planned" in self.session.state
        lent = may_ask and not self.request.maybe("private", bool)
        self.session.use_settings(self.loaded, model=self.model.key, window=self.model.window, lent=lent)
        outcome = self._prepare(self.policy, reason, sending=sending, wait=wait, cancellation=self.request.cancellation)
        if outcome.report.compacted:
            self.session.state["planned"] = True
        if sending:
            self.session.state.pop("unsent", None)
        elif outcome.report.reason:
            self.session.state["unsent"] = Reason(outcome.report.reason)
        return outcome

    def look(self) -> Outcome:
        """How the next request stands. It starts no compaction."""
        return self._prepare(replace(self.policy, automatic=False), None, sending=False)

    def reason_owed(self) -> Reason | None:
        """A plan made between requests has not been cached yet, so changing it once more is free."""
        reason: Reason | None = self.session.state.get("unsent")
        live = self.session.live
        if reason is None or live.plan is None:
            return None
        # Another extension may change the messages on their way to us.
        if not live.plan.fits(live.conversation.history):
            return reason
        return Reason.COLD_CACHE if any(not fold.summary for fold in live.plan.folds) else None

    def _prepare(self, policy: Policy, reason: Reason | None, **options: Any) -> Outcome:
        live = self.session.live
        pulse = live.store.sessions.pulse(live.id)
        usage = usage_since(live.conversation.messages, pulse.at) if pulse else 0
        return live.prepare(policy, now=self.now, usage=usage, reason=reason, **options)


def cache_uses(entries: list[Any]) -> list[CacheUse]:
    """From the session's replies and pi's records of its cache warming, in the order written."""
    uses: list[CacheUse] = []
    for entry in entries:
        started = seconds_of(entry.get("timestamp"))
        if started and entry.get("role") == "assistant":
            model = f"{entry.get('provider')}/{entry.get('model')}"
            uses.append(CacheUse(started, model, failed=entry.get("stopReason") == "error"))
        elif started and uses and entry.get("kind") == "cache_warm":
            # The record names the model as the provider does. What it replayed was the last request.
            uses.append(CacheUse(started, uses[-1].model))
    return uses
