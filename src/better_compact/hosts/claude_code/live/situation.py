"""What the plugin tells of the session with every call."""

import glob
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from better_compact.engine.models import known_window
from better_compact.engine.policy import SHELL_WAY_BACK, Policy
from better_compact.files.claude_code.session import ClaudeCodeFile
from better_compact.files.source import Source
from better_compact.hosts.bridge.protocol import Request
from better_compact.settings import Settings, SettingsSource, claude_code_files
from better_compact.store import Store
from better_compact.store.sessions import BRANCH_MARK

RECALL_TOOL = "mcp__plugin_better-compact_archive__recall"
WAY_BACK = f"call {RECALL_TOOL} with a ref or a query (ToolSearch loads it), or {SHELL_WAY_BACK}"
_FIXED_CATEGORIES = ("System prompt", "System tools", "MCP tools")


@dataclass(frozen=True)
class Situation:
    request: Request
    store: Store

    @cached_property
    def source(self) -> SettingsSource:
        return SettingsSource(claude_code_files(self.store.home), home=self.store.home)

    @property
    def settings(self) -> Settings:
        return self.source.load().settings

    @property
    def agent(self) -> str | None:
        """The subagent whose conversation is meant. The host's figures are always the main one's."""
        return self.request.maybe("agentId", str)

    @property
    def session(self) -> str:
        session = self.request.need("session", str)
        return f"{session}{BRANCH_MARK}{self.agent}" if self.agent else session

    @property
    def project(self) -> str:
        return self.request.need("project", str)

    @property
    def model(self) -> str:
        return self.request.need("model", str)

    @property
    def tokens(self) -> int | None:
        """What the last request held. None from a compaction until the next reply."""
        return self.request.maybe("tokens", int)

    @property
    def fixed_tokens(self) -> int:
        categories = self.request.maybe("categories", list) or []
        return sum(each["tokens"] for each in categories if each["name"] in _FIXED_CATEGORIES)

    @property
    def cache_expiry(self) -> float | None:
        """By the host's own reckoning, which starts with this process's first reply."""
        milliseconds = self.request.params.get("cacheExpiresAt")
        return milliseconds / 1000 if milliseconds else None

    @property
    def main_path(self) -> Path | None:
        named = self.request.maybe("file", str)
        return Path(named) if named else None

    @property
    def path(self) -> Path | None:
        """Where the conversation is written, which may not have begun."""
        main = self.main_path
        if main and self.agent:
            return next(main.with_suffix("").glob(f"subagents/**/agent-{glob.escape(self.agent)}.jsonl"), None)
        return main

    def read_file(self) -> ClaudeCodeFile | None:
        path = self.path
        return ClaudeCodeFile(Source.read(path)) if path and path.exists() else None

    def is_on(self, model: str | None) -> bool:
        """A reply names its model with a date, and without the suffix that chose the long window."""
        return (model or "").startswith(self.model.removesuffix("[1m]"))

    def policy(self, replied: str | None = None) -> Policy:
        """`replied` is the model of the latest reply, which is all that tells of a subagent's."""
        model, window = self.model, self.request.need("window", int)
        if self.agent and replied and not self.is_on(replied):
            model, window = replied, known_window(replied) or window
        return self.settings.policy(
            window=window,
            # An alias such as "opus" does not say whether reasoning is bound to its prefix.
            model=model if "claude" in model else replied or model,
            host_threshold=self.request.maybe("threshold", int),
            instructions=self.request.maybe("instructions", str) or "",
            way_back=WAY_BACK,
        )
