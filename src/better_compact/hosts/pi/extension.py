"""Answers the calls of the shim that pi and Oh My Pi share. Each adds its limits, and its answer to a compaction."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from better_compact.core.host_state import SHELL_RECALL_HINT, CacheUse, HostState
from better_compact.core.policy import Reason
from better_compact.core.timing import Moment
from better_compact.engine.outcome import Outcome
from better_compact.formats import Message, caching, seconds_of
from better_compact.formats.model_table import UNKNOWN_WINDOW, load_table
from better_compact.formats.refusals import limit_named_in, rules_shown_in
from better_compact.hosts import settings_dialog, status_text
from better_compact.hosts.bridge.child import Mirror, Mirrors
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.commands import Commands
from better_compact.hosts.pi.events import Answer, Command, Facts, Idle, IdleAnswer, Save, SettingsAnswer
from better_compact.hosts.pi.host import RECALL_TOOL, spelling
from better_compact.hosts.pi.replies import counts_in, usage_since
from better_compact.settings import Loaded, SettingsSource
from better_compact.settings.files import pi_files
from better_compact.summaries.exchange import Cancellation

_RECALL_HINT = f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_RECALL_HINT}"
_CODEX_LIFETIME = 3_600
_LEAST_THRESHOLD = 12_000
_PRINT_RUN_WAIT = 60
_STATELESS_APIS = frozenset(
    {
        *("anthropic-messages", "bedrock-converse-stream", "google-generative-ai", "google-vertex"),
        *("openai-completions", "openai-responses", "openai-codex-responses", "azure-openai-responses", "openrouter"),
    }
)
"""Others may keep the conversation, or run its tools, on their own side."""


class Limits(NamedTuple):
    """What each host works out in its own way."""

    threshold: int | None
    cache_ttl: float | None
    overhead: int = 0
    relies_on_us: bool = False


@dataclass(frozen=True)
class Call:
    """One call of the shim, about one session."""

    session: Mirror
    facts: Facts
    loaded: Loaded
    limits: Limits
    cancellation: Cancellation

    @cached_property
    def state(self) -> HostState:
        model, threshold = self.facts.model, self.limits.threshold
        window, last = model.window or UNKNOWN_WINDOW, self.session.store.sessions.last_request(self.session.id)
        return HostState(
            window=window,
            model=model.id or "",
            now=self.facts.now / 1000,
            overhead=self.limits.overhead,
            # A reserve meant for large windows leaves a small one no room to work in.
            threshold=None if threshold is None else max(threshold, min(window // 2, _LEAST_THRESHOLD)),
            usage=usage_since(self.session.conversation.messages, last.at) if last else None,
            relies_on_us=self.limits.relies_on_us,
            has_cache=caching.has_cache(model.id, counts_in(self.session.conversation.messages)),
            cache_ttl=self._lifetime(),
            # The host refreshes the cache unseen, so only its entries tell.
            cache_uses=cache_uses(self.facts),
            why_no_note=self._why_no_note(),
            subscription=self.facts.oauth and model.provider == "anthropic",
            chatgpt_plan=model.provider == "openai-codex",
            speed=self.facts.speed or "",
            overflow=limit_named_in(self.facts.refusal),
            learned_rules=rules_shown_in(self.session.state.get(f"errors of {model.id}", ())),
            recall_hint=_RECALL_HINT,
        )

    def _why_no_note(self) -> str:
        if not self.facts.repeats:
            return "the host cannot repeat its last request as it was sent"
        if (api := self.facts.model.api) not in _STATELESS_APIS:
            return f"a request to this model's API ({api}) cannot be repeated from the cache"
        if self.facts.retention == "none":
            return "the prompt cache is turned off"
        return caching.why_no_note(counts_in(self.session.conversation.messages))

    def _lifetime(self) -> float | None:
        """None leaves it to the person's setting or the provider's usual one. 0 is for one that nobody knows."""
        if self.facts.model.provider == "openai-codex":
            return _CODEX_LIFETIME
        is_unusual = self.facts.retention in ("long", "none")
        return self.limits.cache_ttl or (0 if is_unusual and not self.loaded.settings.cache_ttl else None)

    def prepare(self, reason: Reason | None = None, moment: Moment = Moment.REQUEST) -> Outcome:
        outcome = self.session.prepare(
            self.state, reason, moment=moment, own_model=self.session.own_model, cancellation=self.cancellation
        ).checked()
        if moment is Moment.REQUEST:
            self.session.state["unsent"] = False
        return self.noted(outcome, is_sent=moment is Moment.REQUEST)

    def noted(self, outcome: Outcome, *, is_sent: bool = False) -> Outcome:
        if outcome.report.compacted:
            self.session.state |= {"planned": True, "unsent": not is_sent}
        return outcome

    def look(self) -> Outcome:
        return self.prepare(moment=Moment.BUSY)

    def glance(self) -> Answer:
        """Shims take a `status` to mean that a plan is active, so without one the line goes as `meter`."""
        sent = self.session.state.get("sent")
        # A print run has no footer, and the line's prices take as long to load as all the rest.
        if self.facts.printing:
            return {"status": sent}
        line, redraw = self.session.status(self.state).glance(sent or "")
        return {"status": line if sent else None, "meter": None if sent else line, "redraw": redraw}


def cache_uses(facts: Facts) -> list[CacheUse]:
    """From the session's replies and pi's records of its cache warming, in the order written."""
    uses: list[CacheUse] = []
    for entry in facts.entries:
        started = seconds_of(entry.timestamp)
        if started and entry.role == "assistant":
            is_this_model = f"{entry.provider}/{entry.model}" == facts.model.key
            uses.append(CacheUse(started, is_this_model, failed=entry.stop_reason == "error"))
        elif started and uses and entry.kind == "cache_warm":
            # The record names the model as the provider does. What it replayed was the last request.
            uses.append(CacheUse(started, uses[-1].is_this_model))
    return uses


class Service(ABC):
    hidden_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, sessions: Mirrors) -> None:
        self.sessions = sessions
        self._sources: dict[tuple[Path, Path | None], SettingsSource] = {}

    @abstractmethod
    def limits(self, facts: Facts) -> Limits: ...

    @abstractmethod
    def host_compaction(self, request: Request) -> Answer: ...

    def methods(self) -> dict[str, Method]:
        names = ("prepare", "compact", "host_compaction", "idle", "status", "glance", "command", "settings", "save")
        return {name: getattr(self, name) for name in names}

    def prepare(self, request: Request) -> Answer:
        with self.call(request) as call:
            outcome = call.prepare()
            return {**self.told(call, outcome), "patches": call.session.changes_to(outcome.patches)}

    def idle(self, request: Request) -> IdleAnswer:
        """Whether the shim is to call `compact`. It needs no history."""
        event = request.read(Idle)
        with self.call(request) as call:
            state, model = call.session.state, call.facts.model.key
            moment = Moment.BUSY if event.busy else Moment.MESSAGE if event.moment == "message" else Moment.IDLE
            if event.moment != "message":
                # Oh My Pi has no event for a change of model.
                is_new = event.moment == "opened" or state.get("watched", model) != model
                moment, state["watched"] = Moment.OPENED if is_new else moment, model
            decision = call.session.status(call.state).next_cut(moment)
            return {"compact": bool(decision.cut), "wait": decision.timer(call.state.now)}

    def compact(self, request: Request) -> Answer:
        with self.call(request) as call:
            outcome = call.prepare(moment=Moment.MESSAGE)
            return {**self.told(call, outcome), "text": status_text.compacted(outcome.report)}

    def status(self, request: Request) -> Answer:
        """Asked for when a session opens, so what is loaded now does not hold up its first request."""
        load_table()
        with self.call(request) as call:
            return self.told(call, call.look())

    def glance(self, request: Request) -> Answer:
        with self.call(request) as call:
            return call.glance()

    def command(self, request: Request) -> Answer:
        command, facts = request.read(Command), request.read(Facts)
        is_cut = command.name == "compact"
        # Nothing outlives a print run, so its summaries cannot be left to the background.
        wait = _PRINT_RUN_WAIT if facts.printing and is_cut else 0
        with self.call(request, waits=wait > 0, instructions=command.arguments if is_cut else "") as call:
            commands = Commands(
                session=call.session,
                source=self.source(facts),
                host=call.state,
                spelling=spelling,
                project=facts.project,
                is_busy=command.busy,
                own_model=call.session.own_model,
                wait=wait,
                cancellation=request.cancellation,
            )
            text, outcome = commands.run(command.name, command.arguments)
            told = self.told(call, call.noted(outcome) if outcome else call.look())
            return {**told, "text": text, "queued": is_cut and command.busy}

    def settings(self, request: Request) -> SettingsAnswer:
        source = self.source(request.read(Facts))
        return {"rows": settings_dialog.rows(source, self.hidden_settings), "text": settings_dialog.as_text(source)}

    def save(self, request: Request) -> Answer:
        event = request.read(Save)
        return {"text": settings_dialog.change(self.source(request.read(Facts)), event.name, event.value)}

    def source(self, facts: Facts) -> SettingsSource:
        key = Path(facts.agent_dir), Path(facts.project) if facts.trusted else None
        if key not in self._sources:
            self._sources[key] = SettingsSource(pi_files(*key))
        return self._sources[key]

    @contextmanager
    def call(self, request: Request, *, waits: bool = False, instructions: str = "") -> Iterator[Call]:
        facts = request.read(Facts)
        loaded = self.source(facts).load()
        with self.sessions.synced(request, self.received) as session:
            # A summary that outlasts a print run is paid for and lost, so only the run that makes a plan asks for one.
            may_ask = not facts.printing or waits or "planned" in session.state
            lent = session.hosts_model if may_ask and not facts.private else None
            options = replace(loaded.settings.options, instructions=instructions or facts.instructions or "")
            session.configure(options, loaded, lent=lent, model=facts.model.key, window=facts.model.window)
            yield Call(session, facts, loaded, self.limits(facts), request.cancellation)

    def received(self, session: Mirror, message: Message) -> Message:
        """A new or changed message, as plans are to see it. What the provider said in refusing a request is noted."""
        if isinstance(error := message.get("errorMessage"), str):
            session.state.setdefault(f"errors of {message.get('model')}", set()).add(error)
        return message

    def told(self, call: Call, outcome: Outcome) -> Answer:
        report = outcome.report
        sent = f"Better Compact: {_short(report.tokens_after)} of {_short(report.raw_tokens)} tokens sent"
        call.session.state["sent"] = sent if outcome.plan else None
        return {**call.glance(), "warnings": report.warnings}


def _short(tokens: int) -> str:
    return f"{tokens / 1000:.0f}k" if tokens >= 10_000 else f"{tokens / 1000:.1f}k"
