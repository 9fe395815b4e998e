"""A running session: replay the plan on every request, and make a new one only when that pays."""

from collections.abc import Iterator
from contextlib import contextmanager

from better_compact.engine.calibration import Calibration
from better_compact.engine.models import binds_reasoning
from better_compact.engine.one_shot import Outcome
from better_compact.engine.plan_keeper import PlanKeeper
from better_compact.engine.planning import Planning
from better_compact.engine.policy import Policy, Reason
from better_compact.errors import BetterCompactError, StoreError
from better_compact.formats.base import Format
from better_compact.formats.conversation import Conversation
from better_compact.plan.model import Plan
from better_compact.store import Store
from better_compact.store.sessions import Pulse
from better_compact.summaries.cancellation import Cancellation
from better_compact.summaries.summarizer import Summarizer
from better_compact.summaries.workshop import Workshop


class LiveSession:
    """Update `conversation`, then call `prepare`. One caller at a time."""

    def __init__(
        self,
        store: Store,
        session: str,
        format: Format,
        *,
        project: str | None = None,
        source: str = "",
        summarizer: Summarizer | None = None,
    ) -> None:
        self.summarizer = summarizer
        """May be set or cleared between requests."""
        self.store = store
        self.id = session
        self.conversation = Conversation(format)
        self._keeper = PlanKeeper(store, session, format.name, project, source)
        self._workshop = Workshop()
        self._summarizing: tuple[Plan | None, Summarizer | None] = None, None
        self._told: set[str] = set()
        self._warnings: list[str] = []

    @property
    def plan(self) -> Plan | None:
        return self._keeper.plan

    def prepare(
        self,
        policy: Policy,
        *,
        now: float,
        usage: int | None = None,
        reason: Reason | None = None,
        sending: bool = True,
        wait: float = 0,
        cancellation: Cancellation | None = None,
    ) -> Outcome:
        """The patches for the next request. Raises DoesNotFit; survives any other failure with the last valid plan.

        `usage` is the provider's whole input count, cached tokens too, for the last request that we prepared.
        `reason` asks for a compaction. Without `sending` no request follows, so the cache's clock is left alone
        and a failure to compact is raised.
        A new plan waits for its summaries up to `wait` seconds, or until `cancellation`.
        Later ones wait for the next plan or a cold cache.
        """
        pulse = self.store.sessions.pulse(self.id)
        calibration = self._calibration(pulse, usage, policy)
        plan_was_lost = False
        with self._surviving(sending):
            plan_was_lost = self._keeper.refresh(self.conversation.history, policy.window)
        previous = self.plan if self.plan and self.plan.fits(self.conversation.history) else None
        stale = _why_reasoning_is_stale(policy, previous, pulse, plan_was_lost)
        planning = Planning(
            self.store,
            self._keeper.record,
            self.conversation,
            policy,
            calibration,
            self.summarizer,
            self._workshop,
            reasoning_is_stale=stale is not None or reason is Reason.HISTORY_CHANGE,
        )

        reason = reason or stale or _reason_to_cut(planning, previous, pulse, now)
        plan = previous
        if reason:
            with self._surviving(sending):
                plan = self._replan(planning, reason, previous, wait, cancellation)
        # Once for each plan, so that a summary that failed is not tried again on every request.
        if self._summarizing[0] is not plan or self._summarizing[1] is not self.summarizer:
            self._summarizing = plan, self.summarizer
            if not (wait > 0 and plan is not previous):
                with self._surviving(sending):
                    planning.start_summaries(plan)
        if sending:
            with self._surviving(sending):
                self.store.sessions.put_pulse(
                    self.id, Pulse(now, policy.model or "", planning.estimate(plan), calibration)
                )
        warnings, self._warnings = self._warnings, []
        return Outcome(self.conversation.patches(plan), plan, planning.report(previous, plan, reason, *warnings))

    def cancel_summaries(self) -> None:
        """Abort the summaries under way, and end a `wait`. Any thread may call it. Do so when the session closes."""
        self._workshop.cancel()

    def wait_for_summaries(self, seconds: float | None = None) -> bool:
        """True once none is under way. Any thread may call it."""
        return self._workshop.wait(seconds)

    def _replan(
        self, planning: Planning, reason: Reason, previous: Plan | None, wait: float, cancellation: Cancellation | None
    ) -> Plan | None:
        proposal = planning.propose(reason, previous)
        window = planning.policy.window
        best = proposal.plan if proposal else previous
        if planning.tokens(best) > window:
            raise planning.does_not_fit(best, window)
        pays = planning.policy.pays(reason, planning.tokens(previous), planning.tokens(best))
        if proposal is None or not (pays or planning.reasoning_is_stale):
            return previous
        planning.archive(proposal)
        plan = proposal.plan
        if wait > 0:
            plan = planning.await_summaries(plan, planning.summary_room(plan, reason, previous), wait, cancellation)
        self._keeper.keep(plan)
        return plan

    def _calibration(self, pulse: Pulse | None, usage: int | None, policy: Policy) -> Calibration:
        if pulse is None or pulse.model != (policy.model or ""):
            return Calibration()
        calibration = Calibration(*pulse.calibration)
        return calibration.observe(pulse.sent, usage) if usage else calibration

    @contextmanager
    def _surviving(self, sending: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_store_error = isinstance(error, StoreError)
            if not sending or (isinstance(error, BetterCompactError) and not is_store_error):
                raise
            cause = str(error) if is_store_error else f"Compaction failed ({error!r}). Please report this."
            if (kind := type(error).__name__) not in self._told:
                self._told.add(kind)
                self._warnings.append(f"{cause} Requests go out with the last valid plan, or unchanged.")


def _why_reasoning_is_stale(
    policy: Policy, plan: Plan | None, pulse: Pulse | None, plan_was_lost: bool
) -> Reason | None:
    if not binds_reasoning(policy.model):
        return None
    if plan_was_lost:
        return Reason.HISTORY_CHANGE
    return Reason.MODEL_CHANGE if plan and not plan.voids_reasoning and _is_new_model(policy, pulse) else None


def _reason_to_cut(planning: Planning, plan: Plan | None, pulse: Pulse | None, now: float) -> Reason | None:
    policy, tokens = planning.policy, planning.tokens(plan)
    if not policy.automatic:
        return None
    # Only a model's first request has no cache to break.
    if plan and policy.window < plan.window and tokens > policy.target() and _is_new_model(policy, pulse):
        return Reason.MODEL_CHANGE
    idle = now - pulse.at if pulse else None
    if policy.has_expired(idle) and planning.summaries.has_news(plan):
        return Reason.COLD_CACHE
    return policy.reason_to_cut(tokens, idle)


def _is_new_model(policy: Policy, pulse: Pulse | None) -> bool:
    return pulse is not None and pulse.model != (policy.model or "")
