"""One call of the plugin: its event, and the settings, file and `Session` that the event names."""

import glob
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from better_compact.core.calibration import Calibration
from better_compact.core.host_state import SHELL_RECALL_HINT, CacheUse, HostState
from better_compact.core.options import Options
from better_compact.engine.session import Session
from better_compact.files.source import Source
from better_compact.formats.model_table import known_window
from better_compact.hosts.claude_code.events import BeforeStep, Command, Compact, Event
from better_compact.hosts.claude_code.files import ClaudeCodeFile
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.metering import cache_ttl, input_tokens
from better_compact.hosts.claude_code.persistence import Running, calling_host
from better_compact.hosts.claude_code.project import settings_for
from better_compact.hosts.claude_code.record import RECALL_TOOL
from better_compact.settings import SettingsSource
from better_compact.store.folder import FolderStore
from better_compact.store.ids import subagent_id
from better_compact.store.leases import Lease

if TYPE_CHECKING:
    from better_compact.hosts.claude_code.view import View

RECALL_HINT = f"call {RECALL_TOOL} with a ref or a query (ToolSearch loads it), or {SHELL_RECALL_HINT}"
_NO_REQUEST = "Claude Code had sent no request since the session was opened, cut or rewound, so it had none to repeat"
_FIXED_CATEGORIES = ("System prompt", "System tools", "MCP tools")


@dataclass(frozen=True)
class HookCall:
    event: Event
    store: FolderStore

    @cached_property
    def source(self) -> SettingsSource:
        return settings_for(Path(self.event.project), self.store.home)

    @property
    def options(self) -> Options:
        instructions = self.event.instructions if isinstance(self.event, Compact) else ""
        options = replace(self.source.load().settings.options, instructions=instructions)
        return replace(options, automatic=False) if self.event.agent_id and self._is_session_paused else options

    @cached_property
    def _is_session_paused(self) -> bool:
        """The person pauses the main conversation, and means its subagents too."""
        main = HookCall(structs.replace(self.event, agent_id=None), self.store)
        return bool((record := self.store.sessions.get(main.session)) and record.is_paused)

    @property
    def session(self) -> str:
        event, branch = self.event, self.event.agent_id
        if self.host.saves_nothing and self.path and self.path.exists():
            branch = self.host.branch_name(event.agent_id)
        return subagent_id(event.session, branch) if branch else event.session

    @cached_property
    def host(self) -> Running:
        return calling_host()

    @property
    def lease(self) -> Lease | None:
        """None for a conversation that the host is saving. A missing file may still turn up, as in a new fork."""
        main, agent = self.main_path, self.event.agent_id
        if self.path and self.path.exists():
            return Lease(self.session, self.host.process) if self.host.saves_nothing else None
        if main is None:
            return Lease(self.session, self.host.process)
        below = f"/subagents/**/agent-{glob.escape(agent)}" if agent else ""
        return Lease(self.session, self.host.process, (str(main.parent), f"{glob.escape(main.stem)}{below}.jsonl"))

    @property
    def has_run(self) -> bool:
        """Whether this process's latest turn was on the present model."""
        return self.event.ran_on == self.event.model

    @property
    def fixed_tokens(self) -> int:
        return sum(each.tokens for each in self.event.categories if each.name in _FIXED_CATEGORIES)

    @property
    def main_path(self) -> Path | None:
        return Path(self.event.file) if self.event.file else None

    @property
    def path(self) -> Path | None:
        """Where the conversation is written, which may not have begun."""
        main, agent = self.main_path, self.event.agent_id
        if main and agent:
            return next(main.with_suffix("").glob(f"subagents/**/agent-{glob.escape(agent)}.jsonl"), None)
        return main

    @cached_property
    def file(self) -> ClaudeCodeFile | None:
        return self.read_file()

    def read_file(self) -> ClaudeCodeFile | None:
        path = self.path
        return ClaudeCodeFile(Source.read(path)) if path and path.exists() else None

    def open(self, view: "View | None" = None) -> Session:
        read, project = view.conversation if view else FORMAT, self.event.project
        trunk = None if self.session == self.event.session else self.event.session
        return Session(
            self.store, self.session, read, trunk=trunk, options=self.options, project=project, workspace=project
        )

    def state(self, view: "View | None" = None) -> HostState:
        """Without a view it holds only what the event tells, which spares a short session the reading of its file."""
        event, file = self.event, view.file if view else None
        # The model of the latest reply is all that tells of a subagent's.
        model, window, replied = event.model, event.window, file.model if file else None
        if event.agent_id and replied and not self._is_on(replied):
            model, window = replied, known_window(replied) or window
        state = HostState(
            window=window,
            # An alias such as "opus" does not say whether reasoning is bound to its prefix.
            model=model if "claude" in model else replied or model,
            now=time.time(),
            threshold=event.threshold,
            tokens=event.tokens or 0,
            calibration=view.calibration if view else Calibration(hidden=self.fixed_tokens),
            cache_ttl=file.last_cache_ttl if file else None,
            why_no_note="" if self._can_repeat else _NO_REQUEST,
            subscription=event.is_subscription,
            recall_hint=RECALL_HINT,
        )
        return self._with_cache_clock(state, file)

    @property
    def _can_repeat(self) -> bool:
        event, last = self.event, self.event.last_request
        if isinstance(event, Compact):
            # After a rewind, the note would tell of work that was abandoned.
            return last is not None and any(row["handle"] == last.reply for row in event.rows)
        # The status speaks of the cuts to come.
        return last is not None or isinstance(event, Command)

    def _with_cache_clock(self, state: HostState, file: ClaudeCodeFile | None) -> HostState:
        """The file stands in for the host's clock in a session that was just opened, and after a change of model."""
        event = self.event
        if isinstance(event, BeforeStep):
            return replace(state, cache_uses=[CacheUse(state.now - event.pause_ms / 1000)])
        if self.has_run and event.cache_expires_at and not event.agent_id:
            return replace(state, cache_expiry=event.cache_expires_at / 1000)
        if event.last_request:
            return replace(state, cache_uses=[CacheUse(event.last_request.sent_at / 1000)])
        if file is None:
            return replace(state, cache_uses=[])
        replies = [entry for entry in filter(input_tokens, file.messages) if self._is_on(entry["message"].get("model"))]
        # A reply's time is later than its request's start, so this errs towards a warm cache.
        uses = [CacheUse(at) for entry in replies if (at := file.time_of(entry))]
        return replace(state, cache_uses=uses, cache_ttl=cache_ttl(replies))

    def _is_on(self, model: str | None) -> bool:
        """A reply names its model with a date, and without the suffix that chose the long window."""
        return (model or "").startswith(self.event.model.removesuffix("[1m]"))
