"""Answers the calls of the shim that pi and Oh My Pi share. Each adds its limits, and its answer to a compaction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from better_compact.core.ledger import ledger_lines
from better_compact.core.policy import SHELL_WAY_BACK, CacheUse, Check, HostState, Reason, expiry_before_message
from better_compact.engine.session import Outcome
from better_compact.engine.status import Report, Status
from better_compact.errors import InvalidInput
from better_compact.formats import Message, seconds_of
from better_compact.formats.models import UNKNOWN_WINDOW
from better_compact.hosts.bridge.child import Mirror, Mirrors
from better_compact.hosts.bridge.protocol import Method, Request
from better_compact.hosts.interface import cap_text, max_tokens, pin
from better_compact.hosts.pi.format import usage_since
from better_compact.hosts.pi.host import RECALL_TOOL
from better_compact.settings import PI, Loaded, SettingsSource, pi_files
from better_compact.settings.model import ABOUT, RULES, Settings

# What the person reads in pi and Oh My Pi, and the settings that they change there.

_LABELS = {
    "automatic": "Automatic compaction",
    "preset": "Preset",
    "max_tokens": "Max tokens",
    "summary_effort": "Summary effort",
    "idle_enabled": "Idle compaction",
    "cache_ttl": "Cache lifetime (seconds)",
    "trigger_percent": "Custom trigger (%)",
    "target_percent": "Custom target (%)",
    "recent_tool_tokens": "Custom recent tool tokens",
    "summarizer_concurrency": "Custom summaries at once",
    "omp_compaction_owner": "Compaction owner",
}
ROWS = tuple(name for name in _LABELS if name != "omp_compaction_owner")
_STEPS: dict[str, list[Any]] = {
    "max_tokens": [None, 50_000, 100_000, 150_000, 200_000, 400_000],
    "cache_ttl": [None, 300, 1_800, 3_600],
    "trigger_percent": [50, 60, 70, 75, 80, 85, 90, 95],
    "target_percent": [10, 15, 20, 25, 30, 35, 40, 45],
    "recent_tool_tokens": [0, 12_000, 20_000, 30_000, 40_000, 60_000, 80_000],
    "summarizer_concurrency": [1, 2, 4, 6, 8],
}
"""A list cycles through its values. The file takes any number."""


# What the person reads in the host.


def status_line(outcome: Outcome) -> str | None:
    report = outcome.report
    if outcome.plan is None:
        return None
    return f"Better Compact: {_short(report.tokens_after)} of {_short(report.raw_tokens)} tokens sent"


def compacted(report: Report) -> str:
    if not report.compacted:
        return ""
    opening = "The prompt cache has expired. Compacted" if report.reason == Reason.COLD_CACHE else "Compacted"
    pending = " Summaries are being written." if report.summaries_pending else ""
    return f"{opening} {report.tokens_before:,} to {report.tokens_after:,} tokens. Nothing was lost.{pending}"


def nothing_to_do(report: Report) -> str:
    return f"Nothing to compact: the context holds {report.tokens_after:,} tokens, and what is there must stay."


def report_text(status: Status, loaded: Loaded) -> str:
    now, plan = status.report, status.plan
    rows = [("Context", f"{now.tokens_after:,} tokens"), ("Preset", loaded.settings.preset)]
    if now.window != UNKNOWN_WINDOW:
        rows = [("Context", f"{now.tokens_after:,} of {now.window:,} tokens ({now.tokens_after / now.window:.0%})")]
        rows.append(("Preset", f"{loaded.settings.preset}: {status.rule}"))
    rows.append(("Cache", _cache(status)))
    rows += _labelled("Notes", status.remarks)
    if plan is None:
        rows.append(("Plan", "none"))
    else:
        saved = now.raw_tokens - now.tokens_after
        rows.append(("Plan", f"keeps {saved:,} of {now.raw_tokens:,} tokens out of each request"))
        rows += _labelled("Last cut", [f"{name}: {freed:,} freed" for name, freed in status.stages.items()])
        rows.append(("Archive", plan.transcript))
    if now.summaries or now.summaries_pending or now.summary_spending.calls:
        spent = f"; {now.summary_spending}" if now.summary_spending.calls else ""
        rows.append(("Summaries", f"{now.summaries} in use, {now.summaries_pending} under way{spent}"))
    if status.account.cuts:
        rows += _labelled("Ledger", ledger_lines(status.account, status.policy.host.now))
    rows += [("Settings", str(path)) for path in loaded.files]
    rows += [("Problem", problem) for problem in loaded.problems]
    return "\n".join(["Better Compact", *(f"  {label:<10}{text}" for label, text in rows)])


def _labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if at else label, line) for at, line in enumerate(lines)]


def _cache(status: Status) -> str:
    if not status.cache_ttl:
        return "lifetime not known; set idle.cacheTtlSeconds to compact when idle"
    if (left := status.cache_left) is None:
        return "nothing sent yet"
    state = "expired" if left <= 0 else f"{left / 60:.0f} min left" if left >= 90 else f"{left:.0f} s left"
    return f"{state}; idle compaction is {'on' if status.cuts_when_idle else 'off'}"


def _short(tokens: int) -> str:
    return f"{tokens / 1000:.0f}k" if tokens >= 10_000 else f"{tokens / 1000:.1f}k"


# The rows of the host's settings list, and the commands that change one setting.


def settings_rows(settings: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "id": name,
            "label": _LABELS[name],
            "description": ABOUT[name],
            "currentValue": _shown(name, getattr(settings, name)),
            "values": list(_choices(name)),
        }
        for name in names
    ]


def rows_as_text(rows: Sequence[dict[str, Any]], agent_dir: Path) -> str:
    lines = [f"  {PI[row['id']]:<30}{row['currentValue']}" for row in rows]
    return "\n".join(["Better Compact settings", *lines, f"Change them in {agent_dir / 'better-compact.json'}."])


def save_setting(source: SettingsSource, name: str, shown: str, names: Sequence[str]) -> str:
    """With no value, says what the setting is."""
    if name not in names:
        raise InvalidInput(f"There is no setting {name!r} here.")
    if name == "max_tokens":
        return max_tokens(source, shown)
    choices = _choices(name)
    offered = f"Choose one of: {', '.join(choices)}."
    if not shown:
        return f"{_LABELS[name]}: {_shown(name, getattr(source.load().settings, name))}. {offered}"
    if shown.lower() not in choices:
        raise InvalidInput(f"{_LABELS[name]} cannot be {shown[:40]!r}. {offered}")
    path = source.save(name, choices[shown.lower()])
    later = " for new sessions" if name == "omp_compaction_owner" else ""
    return f"{_LABELS[name]}: {shown.lower()}{later}. Saved in {path}."


def _choices(name: str) -> dict[str, Any]:
    values = _STEPS.get(name) or RULES[name].schema.get("enum") or [True, False]
    return {_shown(name, value): value for value in values}


def _shown(name: str, value: Any) -> str:
    if name == "max_tokens":
        return cap_text(value)
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else str(value)


# The shim's calls.

Answer = dict[str, Any]

_WAY_BACK = f"call {RECALL_TOOL} with a ref or a query if you have that tool, else {SHELL_WAY_BACK}"
_CODEX_LIFETIME = 3_600
_LEAST_THRESHOLD = 12_000
_PRINT_RUN_WAIT = 60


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


class Limits(NamedTuple):
    """What each host works out in its own way."""

    threshold: int | None
    cache_ttl: float | None
    overhead: int = 0


@dataclass(frozen=True)
class Call:
    """One call of the shim, about one session."""

    session: Mirror
    request: Request
    loaded: Loaded
    model: Model
    limits: Limits

    @cached_property
    def state(self) -> HostState:
        window, threshold, last = self.model.window or UNKNOWN_WINDOW, self.limits.threshold, self.session.last_request
        state = HostState(
            window=window,
            model=self.model.id,
            # The host's clock, which also stamps its messages.
            now=self.request.need("now", int) / 1000,
            overhead=self.limits.overhead,
            # A reserve meant for large windows leaves a small one no room to work in.
            threshold=None if threshold is None else max(threshold, min(window // 2, _LEAST_THRESHOLD)),
            usage=usage_since(self.session.conversation.messages, last.at) if last else None,
            cache_ttl=self._lifetime(),
            way_back=_WAY_BACK,
        )
        # The host refreshes the cache unseen, so only its entries tell.
        uses = cache_uses(self.request.maybe("entries", list) or [])
        expiry = expiry_before_message(uses, self.model.key, self.session.cache(state).lifetime)
        return replace(state, cache_expiry=math.inf if expiry is None else expiry)

    def _lifetime(self) -> float | None:
        """None leaves it to the person's setting or the provider's usual one. 0 is for one that nobody knows."""
        if self.model.provider == "openai-codex":
            return _CODEX_LIFETIME
        is_unusual = self.request.maybe("retention", str) in ("long", "none")
        return self.limits.cache_ttl or (0 if is_unusual and not self.loaded.settings.cache_ttl else None)

    def prepare(self, reason: Reason | None = None) -> Outcome:
        return self._noted(self.session.prepare(self.state, reason, cancellation=self.request.cancellation))

    def compact(self, reason: Reason | None, *, wait: float = 0) -> Outcome:
        return self._noted(self.session.compact(self.state, reason, wait=wait, cancellation=self.request.cancellation))

    def glance(self) -> Answer:
        """Shims take a `status` to mean that a plan is active, so without one the line goes as `meter`."""
        sent = self.session.state.get("sent")
        line, redraw = self.session.glance(self.state, sent or "")
        return {"status": line if sent else None, "meter": None if sent else line, "redraw": redraw}

    def _noted(self, outcome: Outcome) -> Outcome:
        if outcome.report.compacted:
            self.session.state["planned"] = True
        return outcome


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


class Service(ABC):
    panel_rows: ClassVar[tuple[str, ...]] = ROWS

    def __init__(self, sessions: Mirrors) -> None:
        self.sessions = sessions
        self._sources: dict[tuple[Path, Path | None], SettingsSource] = {}

    @abstractmethod
    def limits(self, request: Request, model: Model) -> Limits: ...

    @abstractmethod
    def host_compaction(self, request: Request) -> Answer:
        """`answer` is what the shim returns from the host's `session_before_compact`."""

    def methods(self) -> dict[str, Method]:
        names = ("prepare", "compact", "host_compaction", "idle", "status", "report", "settings", "save", "pin")
        return {name: getattr(self, name) for name in (*names, "glance")}

    def prepare(self, request: Request) -> Answer:
        with self.call(request) as call:
            outcome = self.outgoing(call)
            return {**self.told(call, outcome), "patches": call.session.changes_to(outcome.patches)}

    def outgoing(self, call: Call) -> Outcome:
        return call.prepare()

    def compact(self, request: Request) -> Answer:
        is_idle = request.maybe("idle", bool)
        # Nothing outlives a print run, so its summaries cannot be left to the background.
        wait = _PRINT_RUN_WAIT if request.maybe("printing", bool) and not is_idle else 0
        with self.call(request, waits=wait > 0) as call:
            outcome = call.compact(Reason.COLD_CACHE if is_idle else Reason.MANUAL, wait=wait)
            text = compacted(outcome.report) or ("" if is_idle else nothing_to_do(outcome.report))
            return {**self.told(call, outcome), "text": text}

    def idle(self, request: Request) -> Answer:
        """`moment` is "message" before one is sent, "opened" for a session or model just chosen, else "waiting"."""
        with self.call(request) as call:
            session, moment, busy = call.session, request.need("moment", str), bool(request.maybe("busy", bool))
            if moment == "message":
                # One that joins a run is never held.
                return {"compact": not busy and session.cache(call.state).invites_a_cut}
            # Oh My Pi has no event for a change of model.
            is_new = moment == "opened" or session.state.get("watched", call.model.key) != call.model.key
            session.state["watched"] = call.model.key
            was_cold = is_new and session.cache(call.state).invites_a_cut
            return (Check() if was_cold else session.cache(call.state).while_idle(busy=busy))._asdict()

    def status(self, request: Request) -> Answer:
        with self.call(request) as call:
            return self.told(call, call.session.look(call.state))

    def glance(self, request: Request) -> Answer:
        with self.call(request) as call:
            return call.glance()

    def report(self, request: Request) -> Answer:
        with self.call(request) as call:
            told = self.told(call, call.session.look(call.state))
            return {**told, "text": report_text(call.session.status(call.state), call.loaded)}

    def settings(self, request: Request) -> Answer:
        rows = settings_rows(self.source(request).load().settings, self.panel_rows)
        return {"rows": rows, "text": rows_as_text(rows, Path(request.need("agentDir", str)))}

    def save(self, request: Request) -> Answer:
        name, value = request.need("name", str), request.need("value", str).strip()
        return {"text": save_setting(self.source(request), name, value, self.panel_rows)}

    def pin(self, request: Request) -> Answer:
        with self.sessions.synced(request) as session:
            return {"text": pin(session, request.need("name", str), keep=request.need("keep", bool))}

    def source(self, request: Request) -> SettingsSource:
        project = Path(request.need("project", str)) if request.maybe("trusted", bool) else None
        key = Path(request.need("agentDir", str)), project
        if key not in self._sources:
            self._sources[key] = SettingsSource(pi_files(*key))
        return self._sources[key]

    @contextmanager
    def call(self, request: Request, *, waits: bool = False) -> Iterator[Call]:
        model, loaded = model_in(request), self.source(request).load()
        with self.sessions.synced(request, self.received) as session:
            session.conversation.reuses_patches = True
            # A summary that outlasts a print run is paid for and lost, so only the run that makes a plan asks for one.
            may_ask = not request.maybe("printing", bool) or waits or "planned" in session.state
            lent = session.hosts_model if may_ask and not request.maybe("private", bool) else None
            session.configure(loaded, lent=lent, model=model.key, window=model.window)
            if instructions := request.maybe("instructions", str):
                session.options = replace(session.options, instructions=instructions)
            yield Call(session, request, loaded, model, self.limits(request, model))

    def received(self, session: Mirror, message: Message) -> Message:
        """A new or changed message, as plans are to see it."""
        return message

    def told(self, call: Call, outcome: Outcome) -> Answer:
        call.session.state["sent"] = status_line(outcome)
        return {**call.glance(), "warnings": outcome.report.warnings}
