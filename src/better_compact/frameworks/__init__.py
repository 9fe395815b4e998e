"""What the integrations with agent frameworks share. Each has a public name, such as `better_compact.langchain`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from better_compact.core.history import Attachment
from better_compact.core.host_state import TOOL_RECALL_HINT, HostState, Overflow
from better_compact.core.policy import Reason
from better_compact.core.rules import Rule
from better_compact.core.timing import Moment
from better_compact.core.tokens import overhead_tokens
from better_compact.engine import recall
from better_compact.engine.compactor import Compactor
from better_compact.engine.continuity import Continuity, stems_of
from better_compact.engine.cutting import ModelUse
from better_compact.engine.own_model import OwnAnswer, as_transport, off_the_loop
from better_compact.engine.report import Report
from better_compact.engine.session import Session
from better_compact.errors import DoesNotFit, Warnings
from better_compact.formats import Format, Message, Patches
from better_compact.formats.caching import Counted
from better_compact.formats.model_table import UNKNOWN_WINDOW, window_of
from better_compact.formats.refusals import REFUSAL_STATUSES, TooLong, refusal_quoted_in, rule_shown_by
from better_compact.store.ids import branch_id, random_id, stored_id
from better_compact.summaries.exchange import Cancellation, SummaryError, SummaryReply

T = TypeVar("T")
_log = logging.getLogger("better_compact")


@dataclass
class Identity:
    """What tells one conversation from all others."""

    name: object
    """What the program calls the session, whose subagents share that name. None if it gave none."""
    marks: Sequence[str]
    """One for each part of the history. A conversation goes on only in a request whose marks start with its own."""
    is_fixed: bool = False
    """Whether the marks never change, as those of a named session's first message do not."""
    session: str = ""
    """The id under which it was last found."""

    @property
    def trunk(self) -> str | None:
        return None if self.name is None else stored_id(self.name)

    @cached_property
    def stems(self) -> list[str]:
        return stems_of(self.marks, repr(self.trunk))


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """What a framework is about to send."""

    identity: Identity
    format: Format
    messages: Sequence[Message]
    """The whole history."""
    model: str | None
    window: int | None = None
    has_cache: bool = True
    cache_ttl: float | None = None
    overhead: Sequence[object] = ()
    """The instructions and tools, in any JSON shape."""
    repeat: Callable[[Patches], OwnAnswer]
    """Sends the request with these patches, out of the caller's sight, and runs no call in the answer."""
    why_no_note: str = ""


class Integration(Compactor):
    """A `Compactor` that a framework drives. Without a `model` or a `window`, those of each request are used.

    Unless it is `strict`, a failure to compact is only logged, and the last valid plan is used, or none.
    """

    _latest_state: HostState | None = None

    def _patches(self, call: ModelCall, overflow: Overflow | None = None, models: ModelUse | None = None) -> Patches:
        models = models or ModelUse(as_transport(call.repeat, None))
        patches: Patches = {}
        with self._surviving():
            session = self._found(call.identity, call.format)
            with session.lock:
                session.conversation.update(call.messages)
                with self._surviving():
                    self._follow_pins(session, call.identity.trunk)
                state = replace(self._state_of(call), overflow=overflow, why_no_note=self._why_no_note(session, call))
                # A gateway can ask for a cache where the program does not.
                state = replace(state, has_cache=call.has_cache or session.counts.show_a_cache)
                self._latest_state, reason = state, Reason.OVERFLOW if overflow else None
                outcome = session.prepare(state, reason, own_model=models.own, cancellation=models.cancellation)
                patches = outcome.patches
                self._tell(outcome.checked().report)
        return patches

    async def _apatches(self, call: ModelCall) -> Patches:
        cancellation = Cancellation()
        models = ModelUse(as_transport(call.repeat, asyncio.get_running_loop()), 0, cancellation)
        return await self._off_the_loop(self._patches, call, None, models, cancellation=cancellation)

    def _why_no_note(self, session: Session, call: ModelCall) -> str:
        last, self._overheads[session] = self._overheads.get(session, call.overhead), call.overhead
        if not call.why_no_note and last != call.overhead:
            return "the instructions or the tools have changed since the last request, so it is not in the cache"
        return call.why_no_note

    def _patches_for_a_retry(
        self, call: ModelCall, refused: Patches, error: Exception, is_too_long: bool = False
    ) -> Patches | None:
        """None where a retry would send the same. `is_too_long` is the framework's own reading of the `error`."""
        refusal = refusal_quoted_in(str(error))
        # A rate limit, or an error that quotes the model's answer, can have the same words.
        is_refused = getattr(error, "status_code", None) in REFUSAL_STATUSES
        if is_too_long or (is_refused and isinstance(refusal, TooLong)):
            patches = self._patches(call, refusal.overflow if isinstance(refusal, TooLong) else Overflow())
        elif rule := rule_shown_by(refusal):
            self._learned_rules[call.model] = rule | self._learned_rules.get(call.model, Rule.NONE)
            patches = self._patches(call)
        else:
            return None
        return None if patches == refused else patches

    async def _off_the_loop(
        self, work: Callable[..., T], *arguments: object, cancellation: Cancellation | None = None
    ) -> T:
        if self._summarizer:
            self._summarizer.caller.loop = asyncio.get_running_loop()
        return await off_the_loop(partial(work, *arguments), cancellation or Cancellation())

    def _observe(self, call: ModelCall, counted: Counted) -> None:
        if call.identity.session:
            session = self._session(call.identity.session, call.format, call.identity.trunk)
            session.counts.add(counted)
            session.observe(counted.input_tokens)

    def _answer(
        self, identity: Identity, format: Format, messages: Iterable[Message], arguments: Mapping[str, Any]
    ) -> tuple[str, list[Attachment]]:
        """To a call of the recall tool. `messages` are the whole history."""
        session = self._found(identity, format)
        with self._surviving(), session.lock:
            # Since the request, a fork may have gone on with the session. This one then inherits their plan.
            if self._latest_state and not session.conversation.messages:
                session.conversation.update(list(messages))
                session.prepare(self._latest_state, moment=Moment.BUSY)
        return recall.answer_tool_call(self._store, dict(arguments), session=session.id)

    def _found(self, identity: Identity, format: Format) -> Session:
        trunk = identity.trunk
        if trunk is not None and identity.is_fixed:
            identity.session = branch_id(trunk, identity.stems[0])
        else:
            identity.session = self._continuity.session_for(
                identity.stems, lambda: random_id(format.name) if trunk is None else branch_id(trunk)
            )
        return self._session(identity.session, format, trunk)

    def _state_of(self, call: ModelCall) -> HostState:
        model = self._model or call.model
        return HostState(
            window=self._window or call.window or self._window_of(model),
            model=model,
            now=time.time(),
            overhead=overhead_tokens(*call.overhead),
            cache_ttl=call.cache_ttl if self._options.cache_ttl is None else None,
            learned_rules=self._learned_rules.get(call.model, Rule.NONE),
            recall_hint=TOOL_RECALL_HINT,
        )

    def _window_of(self, model: str | None) -> int:
        """One that is not known is learned from the provider's first refusal."""
        with self._surviving():
            return window_of(model)
        return UNKNOWN_WINDOW

    def _follow_pins(self, session: Session, trunk: str | None) -> None:
        """The program pins by its own name for the session, which is not the branch's."""
        if trunk is not None and (named := self._store.sessions.get(trunk)):
            session.controls.take_over_pins(named.pins)

    def _tell(self, report: Report) -> None:
        """Sessions share a store, so each fault is told once. That a request is too large is told each time."""
        once = len(report.warnings) - (report.tokens_after > report.window)
        for warning in report.warnings[:once]:
            self._warnings.add(warning)
        for warning in (*self._warnings.take(), *report.warnings[once:]):
            _log.warning(warning)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._options.strict:
                raise
            if isinstance(error, DoesNotFit):
                _log.warning("%s This request goes out too large.", error)
            else:
                self._warnings.add_failure(error)
        for warning in self._warnings.take():
            _log.warning(warning)

    @cached_property
    def _continuity(self) -> Continuity:
        return Continuity(self._store.bookmarks)

    @cached_property
    def _overheads(self) -> WeakKeyDictionary[Session, Sequence[object]]:
        """That of each session's last request."""
        return WeakKeyDictionary()

    @cached_property
    def _learned_rules(self) -> dict[str | None, Rule]:
        """What each model's refusals have shown."""
        return {}

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings(self._store.log)


class Answered(Exception):
    """Ends the run that asks for a hand-over note once the model has answered, before any call in that is run."""

    def __init__(self, reply: SummaryReply) -> None:
        self.reply = reply


async def answer_of(run: Awaitable[object]) -> SummaryReply:
    try:
        await run
    except Answered as answered:
        return answered.reply
    raise SummaryError("the run ended with no answer from the model")
