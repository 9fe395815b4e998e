"""`Session` owns all that lasts between two requests. The library, the proxy, each plugin and the replays drive it."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from better_compact.core.history import NOTICE_TOPIC, Kind
from better_compact.core.ladder import Proposal
from better_compact.core.plan import Plan, Stage
from better_compact.core.policy import HostState, Options, Policy, Reason
from better_compact.engine.earlier_cuts import Originals, StoredPlans, knowing_own_notes
from better_compact.engine.planning import Planning, Timing, policy_for
from better_compact.engine.recall import Offers
from better_compact.engine.status import Bookkeeper, Glance, PromptCache, Report, Status, instructions_in, summed_up
from better_compact.errors import BetterCompactError, InvalidInput, StoreError, Warnings
from better_compact.formats import Conversation, Format, Patches
from better_compact.store import LastRequest, SessionRecord, Store, key_of

if TYPE_CHECKING:
    # Imported on use: most compactions of a file need none of them, and they would take a fifth of its time.
    from better_compact.settings import Loaded
    from better_compact.summaries.exchange import Cancellation, Transport
    from better_compact.summaries.summarizer import Summarizer, SummaryJobs


@dataclass(frozen=True)
class Outcome:
    conversation: Conversation
    plan: Plan | None
    report: Report

    @cached_property
    def patches(self) -> Patches:
        """Ask before the conversation is next updated."""
        return self.conversation.patches(self.plan)


class Session:
    """A driver calls `update`, then `prepare`, and sends its patches. Hold `lock` where threads share it."""

    def __init__(
        self,
        store: Store,
        id: str,
        format: Format,
        *,
        options: Options = Options(),  # noqa: B008
        project: str | None = None,
        source: str = "",
        summarizer: "Summarizer | None" = None,
        warnings: Warnings | None = None,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        """`source` is the host's file for the session, where there is one. `on_report` hears of every request."""
        self._on_report = on_report
        self.store, self.id, self.options, self.summarizer = store, id, options, summarizer
        self.format = format
        self.conversation = Conversation(knowing_own_notes(format, store))
        self.warnings = warnings or Warnings(store.log)
        self.lock = threading.Lock()
        self.memory = 0
        """Bytes held, for a driver that bounds them."""
        self.unsent: Reason | None = None
        """Why a plan was made that no request has carried yet."""
        self._plans = StoredPlans(store, id, format.name, project, source)
        self._books = Bookkeeper(store.ledger, id)
        self._offers = Offers(store)
        self._jobs: SummaryJobs | None = None
        self._summarizing: tuple[Plan | None, Summarizer | None] = None, None
        self._configured: object = None
        self._archived: set[str] = set()

    @property
    def plan(self) -> Plan | None:
        """The plan in force, if it fits the conversation."""
        plan = self._plans.plan
        return plan if plan and plan.fits(self.conversation.history) else None

    @property
    def record(self) -> SessionRecord:
        return (self.store.sessions.get(self.id) or self._plans.record)._replace(transcript=key_of(self.id))

    @property
    def last_request(self) -> LastRequest | None:
        return self.store.sessions.last_request(self.id)

    def configure(
        self, loaded: "Loaded", *, lent: "Transport | None" = None, model: str = "", window: int | None = None
    ) -> None:
        """Follow the person's settings. Their side model wins over `lent`, which runs `model` in that `window`."""
        from better_compact.settings.model import summarizer_for

        self.options = loaded.settings.options
        # To have the session's model read all that is removed would cost more than such a cut saves.
        lent = None if self.options.preset.cuts_when_it_pays else lent
        if self._configured == (loaded, lent, model, window):
            return
        self._configured = loaded, lent, model, window
        for problem in loaded.problems:
            self.warnings.add(problem)
        try:
            self.summarizer = summarizer_for(loaded.settings, lent)
        except InvalidInput as error:
            self.summarizer = None
            self.warnings.add(f"{error} Digests stand in for summaries.")
        if self.summarizer and self.summarizer.transport == lent:
            self.summarizer.window = window

    def update(self, messages: Sequence[Any], *, owned: bool = False) -> None:
        """Catch up with the whole raw history. `owned` messages are never changed by the caller, so need no copy."""
        self.conversation.update(messages, owned=owned)

    def observe(self, usage: int | None, *, overflowed: bool = False) -> None:
        """What the provider said of the last request, for a driver that sees the answer. It needs no lock."""
        with suppress(StoreError):
            if last := self.last_request:
                answered = last._replace(reported=usage or last.reported, overflowed=overflowed)
                self.store.sessions.put_last_request(self.id, answered)

    # A live history stays whole in its host, and a plan is replayed over it.

    def prepare(
        self,
        host: HostState,
        reason: Reason | None = None,
        *,
        wait: float = 0,
        cancellation: "Cancellation | None" = None,
    ) -> Outcome:
        """The next request. Raises DoesNotFit, and survives any other failure with the last valid plan.

        A `reason` asks for a cut. A new plan waits for its summaries up to `wait` seconds, or until `cancellation`.
        Later ones wait for the next plan or a cold cache.
        """
        reason, self.unsent = reason or self._reason_owed(), None
        self.conversation.note_request(host.now)
        with self.store.batched(self.id, self.warnings.add_failure):
            outcome = self._advance(host, self.options, reason, wait, cancellation, sending=True)
        if self._on_report:
            with self.warnings.surviving():
                self._on_report(outcome.report)
        return outcome

    def compact(
        self, host: HostState, reason: Reason | None, *, wait: float = 0, cancellation: "Cancellation | None" = None
    ) -> Outcome:
        """Cut between requests: for `reason`, else if one is due. A failure is raised."""
        outcome = self._advance(host, self.options, reason, wait, cancellation, sending=False)
        self.unsent = Reason(outcome.report.reason) if outcome.report.reason else self.unsent
        return outcome

    def look(self, host: HostState) -> Outcome:
        """How the next request stands. It starts no cut."""
        return self._advance(host, replace(self.options, automatic=False), None, 0, None, sending=False)

    def patches(self) -> Patches:
        """Those of the last valid plan, for a request that must go out even where `prepare` has raised."""
        return self.conversation.patches(self.plan)

    # A closed file, or a host that stores what we return, has its history rewritten. No plan is replayed.

    def rewrite(
        self,
        host: HostState,
        reason: Reason = Reason.MANUAL,
        *,
        options: Options | None = None,
        dry_run: bool = False,
        wait: float = 120,
        cancellation: "Cancellation | None" = None,
    ) -> Outcome:
        """Unless `dry_run`, all that the patches remove is durably archived when this returns.

        Summaries get `wait` seconds, or until `cancellation`. Those that are late keep their digests.
        With no time to wait, none is asked for.
        """
        planning = (
            self.planning(host, options) if wait else replace(self.planning(host, options), summarizer=None, jobs=None)
        )
        proposal = planning.propose(reason)
        if proposal is None or dry_run:
            plan = proposal.plan if proposal else None
            return Outcome(self.conversation, plan, planning.report(None, plan, reason))
        plan = self.commit(planning, proposal, planning.summary_room(proposal.plan, reason, None), wait, cancellation)
        report = planning.report(None, plan, reason, *self.warnings.take())
        self._books.expect_rewrite(report, planning.policy)
        return Outcome(self.conversation, plan, report)

    def planning(self, host: HostState, options: Options | None = None) -> Planning:
        """For a rewrite that takes several tries. It ends with `commit`."""
        policy = self._policy(host, options or self.options, None)
        jobs = _new_jobs(self.warnings) if self.summarizer else None
        return Planning(self.store, self.record, self.conversation, policy, self.summarizer, jobs)

    def commit(
        self, planning: Planning, proposal: Proposal, room: int, wait: float, cancellation: "Cancellation | None" = None
    ) -> Plan:
        """Archive what a rewrite removes, and give its plan with the summaries that are ready in time."""
        self._plans.register(self.conversation.history)
        planning.archive(proposal)
        if Stage.CONVERSATION in dict(proposal.plan.stages):
            planning.warn_of_the_limit(proposal.plan, self.warnings)
        plan = planning.await_summaries(proposal.plan, room, wait, cancellation)
        planning.abandon_summaries(wait, self.warnings)
        return plan

    def note_file(self, path: str, plan: Plan | None = None) -> None:
        """Record that a file holds this session's refs, and under which plan it was rewritten."""
        self._plans.update(lambda record: record.held_by(path) if path else record, plan)
        self._books.note_rewrite()

    def adopt(self) -> None:
        """Bring into the session's scope what its history holds refs to. Each way to a request or a cut does so."""
        self._plans.adopt(self.conversation.history)

    def reason_due(self, host: HostState) -> Reason | None:
        """Why a rewrite should be made now, if one should: it pays, the cache is cold, or the trigger is passed."""
        planning = replace(self.planning(host), summarizer=None, jobs=None)
        timing = Timing(planning, None, self.cache(host).lifetime, staying=0)
        reason = timing.reason(is_cold=self.cache(host).invites_a_cut, is_new_model=False)
        return reason if reason and timing.accepts(planning.propose(reason), reason) else None

    def pin(self, name: str, *, keep: bool = True) -> tuple[str, ...]:
        """Keep a ref or a file in view, or stop doing so. Returns all that is pinned."""
        return self._plans.pin(name, keep=keep)

    def archive_all(self, conversation: Conversation | None = None) -> str:
        """Keep what the host is about to overwrite or summarize. Returns where it is."""
        history, transcript = (conversation or self.conversation).history, key_of(self.id)
        if self.store.sessions.get(self.id) is None:
            self._archived.clear()
        if fresh := [item for item in history.items if item.kind is not Kind.SYSTEM and item.ref not in self._archived]:
            self._plans.register(history)
            # All of them, so that turns are counted from the start.
            items = map(Originals(self.store), (item for item in history.items if item.kind is not Kind.SYSTEM))
            self.store.archive.add(transcript, items, time_of=(conversation or self.conversation).time_of)
            self._archived.update(item.ref for item in fresh)
        return self.store.archive.location(transcript)

    # How it stands.

    def cache(self, host: HostState) -> PromptCache:
        return PromptCache(self.options, host, self.last_request)

    def policy(self, host: HostState) -> Policy:
        return self._policy(host, self.options, self.last_request)

    def stored_plan(self) -> Plan | None:
        """The plan that the next request would replay, found without changing anything."""
        return self._plans.peek(self.conversation.history)

    def status(self, host: HostState) -> Status:
        """It changes nothing."""
        policy, plan, cache = self.policy(host), self.stored_plan(), self.cache(host)
        planning = Planning(self.store, self.record, self.conversation, policy, self.summarizer, self._jobs)
        report, account = planning.report(plan, plan, None), self._books.account()
        return Status(policy, self.conversation.history, plan, report, cache, planning.record.pins, account)

    def glance(self, host: HostState, opening: str = "") -> Glance:
        """The status line. It needs no history. `opening` replaces its words for the context's size."""
        return self._books.glance(self.cache(host), opening)

    def cancel_summaries(self) -> None:
        """Abort the summaries under way, and end a `wait`. Any thread may call it. Do so when the session closes."""
        if self._jobs:
            self._jobs.cancel()

    def wait_for_summaries(self, seconds: float | None = None) -> bool:
        """True once none is under way. Any thread may call it."""
        return self._jobs is None or self._jobs.wait(seconds)

    def _advance(
        self,
        host: HostState,
        options: Options,
        reason: Reason | None,
        wait: float,
        cancellation: "Cancellation | None",
        *,
        sending: bool,
    ) -> Outcome:
        last = None
        with self._surviving(sending):
            last = self.last_request
        if sending and last:
            host = replace(host, usage=last.reported) if last.reported and not host.usage else host
            reason = Reason.OVERFLOW if last.overflowed and options.automatic else reason
        policy, plan_was_lost = self._policy(host, options, last), False
        with self._surviving(sending):
            plan_was_lost = self._plans.refresh(self.conversation.history, host.window)
        previous = plan = self.plan
        cache, instructions = PromptCache(options, host, last), instructions_in(self.conversation.history, policy)
        # A caller that stores what we return has the plan in its history, and has not lost it.
        plan_was_lost = plan_was_lost and not any(
            item.part.name == NOTICE_TOPIC for item in self.conversation.history.items
        )
        stale = cache.why_reasoning_is_stale(policy, instructions, previous, plan_was_lost=plan_was_lost)
        if self.summarizer and not self._jobs:
            self._jobs = _new_jobs(self.warnings)
        planning = Planning(
            self.store,
            self._plans.record,
            self.conversation,
            policy,
            self.summarizer,
            self._jobs,
            reasoning_is_stale=stale is not None or reason is Reason.HISTORY_CHANGE,
        )
        is_cold, is_new_model = options.cuts_when_cold and cache.has_expired, cache.is_for_another_model
        timing, failure = Timing(planning, previous, cache.lifetime, last.staying if last else 0), None
        with self._surviving(sending):
            try:
                if reason := reason or stale or timing.reason(is_cold=is_cold, is_new_model=is_new_model):
                    plan = self._replan(planning, timing, reason, previous, wait, cancellation)
            except Exception as error:
                failure = error
                raise
        with self._surviving(sending):
            room = host.window - planning.tokens(plan) if sending and options.offers else 0
            self._offers.place(self.conversation, plan, self._plans.record, room)
        too_large = planning.too_large(plan, host.window, failure) if sending else ()
        # Once for each plan, so that a summary that failed is not tried again on every request.
        if self._summarizing[0] is not plan or self._summarizing[1] is not self.summarizer:
            self._summarizing = plan, self.summarizer
            if not (wait > 0 and plan is not previous):
                with self._surviving(sending):
                    planning.start_summaries(plan)
        if sending:
            with self._surviving(sending):
                sent, thoughts = planning.size(plan)
                request = LastRequest(host.now, host.model or "", sent, policy.calibration, thoughts, timing.staying)
                self.store.sessions.put_last_request(self.id, request._replace(instructions=summed_up(instructions)))
        report = planning.report(previous, plan, reason, *self.warnings.take(), *too_large)
        self._books.note(report, policy, cache, sending=sending)
        return Outcome(self.conversation, plan, report)

    def _replan(
        self,
        planning: Planning,
        timing: Timing,
        reason: Reason,
        previous: Plan | None,
        wait: float,
        cancellation: "Cancellation | None",
    ) -> Plan | None:
        proposal = planning.propose(reason, previous)
        window = planning.policy.host.window
        best = proposal.plan if proposal else previous
        if planning.tokens(best) > window:
            raise planning.does_not_fit(best, window)
        planning.warn_of_the_limit(best, self.warnings)
        if not timing.accepts(proposal, reason) or proposal is None:
            return previous
        self._plans.register(self.conversation.history)
        planning.archive(proposal)
        self.store.archive.index(planning.record.transcript)
        plan = proposal.plan
        if wait > 0:
            plan = planning.await_summaries(plan, planning.summary_room(plan, reason, previous), wait, cancellation)
        self._plans.keep(plan)
        return plan

    def _reason_owed(self) -> Reason | None:
        """A plan made between requests has not been cached yet, so changing it once more is free."""
        if self.unsent is None or self._plans.plan is None:
            return None
        # Another extension may change the messages on their way to us.
        if self.plan is None:
            return self.unsent
        return Reason.COLD_CACHE if any(not fold.summary for fold in self.plan.folds) else None

    def _policy(self, host: HostState, options: Options, last: LastRequest | None) -> Policy:
        self.conversation.address(host.model)
        return policy_for(options, host, last)

    @contextmanager
    def _surviving(self, sending: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not sending or (isinstance(error, BetterCompactError) and not isinstance(error, StoreError)):
                raise
            self.warnings.add_failure(error)


def _new_jobs(warnings: Warnings) -> "SummaryJobs":
    from better_compact.summaries.summarizer import SummaryJobs

    return SummaryJobs(warnings)


# The sessions that a process holds in memory.

S = TypeVar("S", bound=Session)


class SessionCache(Generic[S]):
    """One that is dropped is found again in the store. Thread-safe."""

    def __init__(self, most: int = 64, most_memory: float = math.inf) -> None:
        self._most, self._most_memory = most, most_memory
        self._held: dict[Hashable, S] = {}
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[S]:
        with self._lock:
            return iter(list(self._held.values()))

    def get(self, key: Hashable, make: Callable[[], S]) -> S:
        with self._lock:
            self._held[key] = session = self._held.pop(key, None) or make()
            while len(self._held) > 1 and self._is_full():
                self.close(next(iter(self._held)))
            return session

    @contextmanager
    def without(self, ids: Collection[str]) -> Iterator[None]:
        """Drop these sessions, and keep any request that is under way in one from running beside the block."""
        with self._lock:
            dropped = [self._held.pop(key) for key, each in list(self._held.items()) if each.id in ids]
        with ExitStack() as locks:
            for session in dropped:
                session.cancel_summaries()
                locks.enter_context(session.lock)
                session.cancel_summaries()
            yield

    def take(self, key: Hashable) -> S | None:
        with self._lock:
            return self._held.pop(key, None)

    def close(self, key: Hashable) -> None:
        if session := self.take(key):
            session.cancel_summaries()

    def _is_full(self) -> bool:
        return len(self._held) > self._most or sum(each.memory for each in self._held.values()) > self._most_memory
