"""`Session` owns all that lasts between two requests. The library, the proxy, each plugin and the replays drive it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from better_compact.core.handover import Note
from better_compact.core.history import Kind
from better_compact.core.host_state import HostState
from better_compact.core.options import Options
from better_compact.core.plan import Plan
from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.engine import limits
from better_compact.engine.bookkeeping import Bookkeeper
from better_compact.engine.controls import Controls
from better_compact.engine.cutting import Attempt, ModelUse, amend, attempt_cut
from better_compact.engine.description import ONLY_REASONING
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.handover import Answer
from better_compact.engine.learned_policy import policy_for
from better_compact.engine.offers import Offers
from better_compact.engine.outcome import Outcome, Rewrite
from better_compact.engine.planning import Planning
from better_compact.engine.prompt_cache import PromptCache, instructions_in, rules_of_the_signer
from better_compact.engine.refetch_rate import tell_the_project
from better_compact.engine.report import Report
from better_compact.engine.side_work import SideWork
from better_compact.engine.status import Status
from better_compact.engine.workspace import Folder, folder_at
from better_compact.errors import BetterCompactError, InvalidInput, StoreError, Warnings
from better_compact.formats import Format
from better_compact.formats.caching import RecentCounts
from better_compact.formats.conversation import Conversation
from better_compact.store import LastRequest, SessionRecord, Store, key_of

if TYPE_CHECKING:
    # These are imported on use: most compactions of a file need none of them, and they would take a fifth of its time.
    from better_compact.settings import Loaded
    from better_compact.summaries.exchange import Cancellation, Transport
    from better_compact.summaries.summarizer import Summarizer

SUMMARY_WAIT = 120
"""Seconds that a rewrite usually gives its summaries."""


class Session:
    """A driver updates `conversation`, calls `prepare`, and sends its patches. Hold `lock` where threads share it."""

    def __init__(
        self,
        store: Store,
        id: str,
        format: Format | Conversation,
        *,
        options: Options = Options(),  # noqa: B008
        trunk: str | None = None,
        project: str | None = None,
        workspace: str | Path | Folder | None = None,
        source: str = "",
        summarizer: "Summarizer | None" = None,
        warnings: Warnings | None = None,
        on_report: Callable[[Report], object] | None = None,
        reuses_patches: bool = False,
    ) -> None:
        """A driver that has read the conversation already gives that in place of its `format`.

        `trunk` is the session that this is one conversation of, as a subagent's is.
        `workspace` is the folder that the agent works in, where we run beside its files.
        `source` is the host's file for the session, where there is one. `on_report` hears of every request.
        A driver that never changes patches sets `reuses_patches`, and gets the same object for as long as they hold.
        """
        self.id = id
        self.conversation = Conversation(format) if isinstance(format, Format) else format
        self.conversation.reuses_patches = reuses_patches
        self.warnings = warnings or Warnings(store.log)
        self.lock = threading.Lock()
        self.counts = RecentCounts()
        self.side_work = SideWork(self.warnings, summarizer)
        self._store, self._options, self._on_report = store, options, on_report
        self._workspace = workspace if isinstance(workspace, Folder) else folder_at(workspace)
        self._plans = StoredPlans(store, id, self.conversation, project, source, trunk)
        if isinstance(format, Format):
            self._plans.archive.recognize_own_notes()
        self.controls = Controls(store, self._plans, self.conversation, self._workspace)
        self._books = Bookkeeper(store, id, self.conversation)
        self._offers = Offers(store)
        self._unsent: Reason | None = None
        """Why a plan was made that no request has carried yet."""
        self._unsent_answer = Answer()
        self._summarizing: tuple[Plan | None, Summarizer | None] = None, None
        self._archived: set[str] = set()

    def configure(
        self,
        options: Options,
        settings: "Loaded | None" = None,
        *,
        lent: "Transport | None" = None,
        model: str = "",
        window: int | None = None,
    ) -> None:
        """The side model of the person's `settings` wins over `lent`, which runs `model` in that `window`."""
        self._options = options
        if settings:
            # To have the session's model read all that is removed would cost more than such a cut saves.
            self.side_work.follow(settings, None if options.preset.cuts_when_it_pays else lent, model, window)

    def prepare(
        self,
        host: HostState,
        reason: Reason | None = None,
        *,
        moment: Moment = Moment.REQUEST,
        rewrite: Rewrite | None = None,
        own_model: "Transport | None" = None,
        wait: float = 0,
        cancellation: "Cancellation | None" = None,
    ) -> Outcome:
        """Cut for `reason`, else if a cut is due. All that the patches remove is durably archived when this returns.

        A request that goes out next survives any failure, with the last valid plan. At other moments one is raised.
        A new plan waits for its summaries up to `wait` seconds, or until `cancellation`.
        Later ones wait for the next plan or a cold cache. `own_model` repeats the last request for a hand-over note.
        `Reason.UNDO` takes the last cut back. For a rewrite, the conversation is the one with that cut undone.
        """
        models = ModelUse(own_model, wait, cancellation)
        if rewrite:
            return self._prepare(host, reason, moment, rewrite, models)
        if moment is not Moment.REQUEST:
            outcome = self._prepare(host, reason, moment, None, models)
            self._unsent = None if reason is Reason.UNDO else outcome.decision.cut or self._unsent
            if outcome.decision.cut:
                text = outcome.report.note
                self._unsent_answer = Answer(Note(text, is_new=True) if text else None, outcome.report.without_note)
            return outcome
        queued = Reason.MANUAL if self.controls.take_queued_cut() else None
        if not (reason := reason or queued) and (reason := self._reason_owed()):
            models = models._replace(answered=self._unsent_answer)
        self._unsent = None
        self.conversation.note_request(host.now)
        try:
            with self._store.batched(self.id, self.warnings.add_failure):
                outcome = self._prepare(host, reason, moment, None, models)
        except BetterCompactError as error:
            planning = self._planning(host, self._options, None, self._plans.record)
            return Outcome(self.conversation, self._plan, planning.report(self._plan, self._plan, None), error=error)
        if self._on_report:
            with self.warnings.surviving():
                self._on_report(outcome.report)
        return outcome

    def observe(self, usage: int | None, *, overflowed: bool = False, refused: bool = False) -> None:
        """What the provider said of the last request, for a driver that sees the answer. It needs no lock."""
        with suppress(StoreError):
            if last := self._store.sessions.last_request(self.id):
                answered = last._replace(reported=usage or last.reported, overflowed=overflowed)
                self._store.sessions.put_last_request(self.id, answered)
            if refused or overflowed:
                self._books.note_refusal()

    def status(self, host: HostState) -> Status:
        """It changes nothing, and works out only what is asked of it."""
        last = self._store.sessions.last_request(self.id)
        planning = self._planning(host, self._options, last, self._stored_record())
        return Status(planning, PromptCache(self._options, host, last), self._books)

    def archive(self, conversation: Conversation | None = None, *, file: str = "") -> str:
        """Keep all that the host is about to overwrite or summarize, and say where. `file` will hold the refs."""
        conversation, transcript = conversation or self.conversation, key_of(self.id)
        if self._store.sessions.get(self.id) is None:
            self._archived.clear()
        items = [item for item in conversation.history.items if item.kind is not Kind.SYSTEM]
        if fresh := [item.ref for item in items if item.ref not in self._archived]:
            self._plans.register(conversation.history)
            # All items are given, so that turns are counted from the start.
            self._store.archive.add(transcript, self._plans.archive.originals(items), time_of=conversation.time_of)
            self._archived.update(fresh)
        if file:
            self._plans.update(lambda record: record.held_by(file))
        return self._store.archive.location(transcript)

    def _prepare(
        self, host: HostState, asked: Reason | None, moment: Moment, rewrite: Rewrite | None, models: ModelUse
    ) -> Outcome:
        sending = moment is Moment.REQUEST and not rewrite
        if rewrite:
            planning, cache = self._plan_a_rewrite(host, rewrite, models)
        else:
            planning, cache, asked = self._plan_a_replay(host, asked, sending)
        previous = None if rewrite else self._plan
        if asked is Reason.UNDO:
            return self._undo_rewrite(planning, rewrite) if rewrite else self._undo(planning, cache, previous)

        attempt, failure, is_committed = Attempt(previous, staying=cache.last.staying if cache.last else 0), None, False
        with self._surviving(sending):
            try:
                made = attempt_cut(planning, cache, moment, previous, asked, rewrite, models, self.warnings)
                is_committed = made.is_archived and self._commit(planning, made, rewrite)
                attempt = made
            except Exception as error:
                failure = error
                raise
        too_large = [] if rewrite else self._replay(planning, cache, attempt, models, failure, sending)

        warnings = self.warnings.take() if attempt.is_archived or not rewrite else ()
        report = attempt.told_in(planning.report(previous, attempt.plan, attempt.reason, *warnings, *too_large))
        with self._surviving(sending):
            if not rewrite:
                was_undone = planning.record.quiet_turns > 0
                self._books.note(report, planning.policy, cache, previous, sending=sending, was_undone=was_undone)
            elif is_committed:
                self._books.note_rewrite(report, planning.policy)
            if is_committed:
                tell_the_project(self._store, planning.record)
        error_of_size = limits.why_over_the_limit(planning, attempt.plan) if rewrite else None
        return Outcome(self.conversation, attempt.plan, report, attempt.decision, error_of_size)

    def _commit(self, planning: Planning, attempt: Attempt, rewrite: Rewrite | None) -> bool:
        """Make an archived plan the session's own, unless the host does not take its result."""
        plan, reason = attempt.plan, attempt.reason
        if not (plan and reason):
            return False
        if rewrite is None:
            self._store.archive.index(planning.record.transcript)
            self._plans.keep(plan, in_place=planning.only_amends(reason))
        elif rewrite.is_taken(planning.outcome(plan, reason)):
            file, kept = rewrite.file, plan if rewrite.keeps_plan else None
            self._plans.update(lambda record: record.held_by(file) if file else record, kept)
        else:
            return False
        return True

    def _plan_a_rewrite(self, host: HostState, rewrite: Rewrite, models: ModelUse) -> tuple[Planning, PromptCache]:
        options = rewrite.options or self._options
        planning = self._planning(host, options, None, self._stored_record())
        # Late summaries have no next plan to wait for, so they get jobs of their own, and none with no time to wait.
        summarizer = planning.summarizer if models.wait else None
        jobs = self.side_work.separate_jobs() if summarizer else None
        return replace(planning, summarizer=summarizer, jobs=jobs), PromptCache(options, host, None)

    def _plan_a_replay(
        self, host: HostState, asked: Reason | None, sending: bool
    ) -> tuple[Planning, PromptCache, Reason | None]:
        """Settles on the stored plan that fits, and gives any reason why it cannot be used as it is."""
        options, last, plan_was_lost = self._options, None, False
        with self._surviving(sending):
            last = self._store.sessions.last_request(self.id)
        if sending and last:
            host = replace(host, usage=last.reported) if last.reported and not host.usage else host
            asked = Reason.OVERFLOW if last.overflowed and options.automatic else asked
        planning = self._planning(host, options, last, self._plans.record)
        policy, history, cache = planning.policy, self.conversation.history, PromptCache(options, host, last)
        with self._surviving(sending):
            # A caller that stores what we return has the plan in its history, and has not lost it.
            plan_was_lost = self._plans.refresh(history, policy.host.window) and not history.notice
            if options.offers:
                # The request for a note repeats the last one, with its offers, and the plan may have been read anew.
                self._offers.place(self.conversation, self._plan, self._plans.record, room=0)
        instructions = instructions_in(history, policy)
        stale = cache.why_reasoning_is_stale(policy, instructions, self._plan, plan_was_lost=plan_was_lost)
        is_stale = stale is not None or asked is Reason.HISTORY_CHANGE
        return replace(planning, record=self._plans.record, reasoning_is_stale=is_stale), cache, asked or stale

    def _replay(
        self,
        planning: Planning,
        cache: PromptCache,
        attempt: Attempt,
        models: ModelUse,
        failure: Exception | None,
        sending: bool,
    ) -> list[str]:
        """Does what goes with a plan that is laid over its history, and warns of a request that is too large."""
        plan, policy = attempt.plan, planning.policy
        with self._surviving(sending):
            room = policy.host.window - planning.tokens(plan) if sending and policy.options.offers else 0
            self._offers.place(self.conversation, plan, self._plans.record, room)
        too_large = limits.too_large(planning, plan, failure) if sending else []
        # Summaries start once for each plan, so that one which failed is not tried again on every request.
        if self._summarizing[0] is not plan or self._summarizing[1] is not planning.summarizer:
            self._summarizing = plan, planning.summarizer
            if not (models.wait > 0 and attempt.is_archived):
                with self._surviving(sending):
                    planning.start_summaries(plan)
        if sending:
            with self._surviving(sending):
                request = planning.as_last_request(plan, attempt.staying, cache.host.window)
                self._store.sessions.put_last_request(self.id, request)
        return too_large

    def _undo(self, planning: Planning, cache: PromptCache, previous: Plan | None) -> Outcome:
        if previous is None or previous.description == ONLY_REASONING:
            raise InvalidInput("This session has no cut to take back.")
        plan = self._plans.before_the_last_cut(self.conversation.history)
        limits.ensure_an_undo_fits(planning, planning.tokens(plan))
        # The reasoning since the cut is bound to the prefix that the cut made.
        is_stale = planning.policy.binds_reasoning and planning.size(plan).thoughts > 0
        proposal = replace(planning, reasoning_is_stale=True).propose(Reason.UNDO, plan) if is_stale else None
        amended = proposal and amend(planning, proposal, plan)
        self._plans.go_back_to(plan)
        if amended:
            self._plans.keep(plan := amended, in_place=True)
        self.controls.hold()
        report = planning.report(previous, plan, Reason.UNDO, *self.warnings.take())
        self._books.note(report, planning.policy, cache, previous, sending=False)
        return Outcome(self.conversation, plan, report)

    def _undo_rewrite(self, planning: Planning, rewrite: Rewrite) -> Outcome:
        """The host's own count tells the size with the cut."""
        outcome = planning.outcome(None, None)
        after = rewrite.size_after(outcome) if rewrite.size_after else outcome.report.tokens_after
        limits.ensure_an_undo_fits(planning, after)
        before = planning.policy.host.tokens or 0
        report = replace(outcome.report, tokens_before=before, tokens_after=after, reason=Reason.UNDO.value)
        if not rewrite.dry_run:
            self.controls.hold()
            self._books.note_rewrite(report, planning.policy)
        return replace(outcome, report=report)

    @property
    def _plan(self) -> Plan | None:
        """The plan in force, if it fits the conversation."""
        plan = self._plans.plan
        return plan if plan and plan.fits(self.conversation.history) else None

    def _stored_record(self) -> SessionRecord:
        return (self._store.sessions.get(self.id) or self._plans.record)._replace(transcript=key_of(self.id))

    def _planning(self, host: HostState, options: Options, last: LastRequest | None, record: SessionRecord) -> Planning:
        self._plans.archive.catch_up()
        if signed := rules_of_the_signer(self.conversation.history, host.model):
            host = replace(host, learned_rules=host.learned_rules | signed)
        self.conversation.address(host.model, host.learned_rules)
        return Planning(
            store=self._store,
            plans=self._plans,
            record=record,
            conversation=self.conversation,
            policy=policy_for(options, host, last),
            refetches=self._books.refetches,
            workspace=self._workspace,
            summarizer=self.side_work.summarizer,
            jobs=self.side_work.jobs,
        )

    def _reason_owed(self) -> Reason | None:
        """A plan made between requests has not been cached yet, so changing it once more is free."""
        if self._unsent is None or self._plans.plan is None:
            return None
        # Another extension may change the messages on their way to us.
        if self._plan is None:
            return self._unsent
        return Reason.COLD_CACHE if any(not fold.summary for fold in self._plan.folds) else None

    @contextmanager
    def _surviving(self, sending: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not sending or (isinstance(error, BetterCompactError) and not isinstance(error, StoreError)):
                raise
            self.warnings.add_failure(error)
