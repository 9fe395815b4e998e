"""An open session as the plugin describes it and as its file has it."""

import glob
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from better_compact.core.policy import PRESETS, SHELL_WAY_BACK, Calibration, HostState
from better_compact.engine.session import Session
from better_compact.files.reading import Source
from better_compact.formats import Conversation, Message
from better_compact.formats.models import known_window
from better_compact.hosts.bridge.protocol import Request
from better_compact.hosts.claude_code.files import ClaudeCodeFile, cache_ttl, calibrate
from better_compact.hosts.claude_code.format import FORMAT, attachment_type, is_prompt
from better_compact.hosts.claude_code.rows import MODES, Row, entry_of_row, unquoted
from better_compact.hosts.claude_code.sessions import holds, session_files
from better_compact.hosts.claude_code.tree import Tree, is_boundary, results_in
from better_compact.settings import SettingsSource, claude_code_files
from better_compact.settings.model import Settings
from better_compact.store import BRANCH_MARK
from better_compact.store.folder import FolderStore

RECALL_TOOL = "mcp__plugin_better-compact_archive__recall"
WAY_BACK = f"call {RECALL_TOOL} with a ref or a query (ToolSearch loads it), or {SHELL_WAY_BACK}"
_FIXED_CATEGORIES = ("System prompt", "System tools", "MCP tools")

_RESTORED = ("invoked_skills", "compact_file_reference", "plan_file_reference", "task_status", *MODES)
"""Attachments that the host adds after each compaction of its own."""

_FLUSH_WAITS = (0.2, 0.5, 1.5)
"""The host writes its file a moment after the event."""
_MOST_SEARCHED = 50
_SCALES = 0.7, 2.0
"""An open session's usage is fresh, so it may also correct an estimate that is too high."""


# What the plugin tells of the session with every call.


@dataclass(frozen=True)
class HookCall:
    request: Request
    store: FolderStore

    @cached_property
    def source(self) -> SettingsSource:
        return SettingsSource(claude_code_files(self.store.home), home=self.store.home)

    @property
    def settings(self) -> Settings:
        return self.source.load().settings

    @property
    def takes_a_record(self) -> bool:
        """The plugin of version 1 hands every message back, and so harms /rewind. It gets no more cuts than it did."""
        return self.request.need("v", int) > 1

    @property
    def agent(self) -> str | None:
        """The subagent whose conversation is meant. The host's window and threshold are always the main one's."""
        return self.request.maybe("agentId", str)

    @property
    def is_idle(self) -> bool:
        """No turn is running. The plugin of version 1 does not say."""
        return bool(self.request.maybe("isIdle", bool))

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

    @cached_property
    def file(self) -> ClaudeCodeFile | None:
        return self.read_file()

    def read_file(self) -> ClaudeCodeFile | None:
        path = self.path
        return ClaudeCodeFile(Source.read(path)) if path and path.exists() else None

    def is_on(self, model: str | None) -> bool:
        """A reply names its model with a date, and without the suffix that chose the long window."""
        return (model or "").startswith(self.model.removesuffix("[1m]"))

    def state(self, view: "View | None" = None) -> HostState:
        # The model of the latest reply is all that tells of a subagent's.
        model, window, replied = self.model, self.request.need("window", int), view.model if view else None
        if self.agent and replied and not self.is_on(replied):
            model, window = replied, known_window(replied) or window
        return HostState(
            window=window,
            # An alias such as "opus" does not say whether reasoning is bound to its prefix.
            model=model if "claude" in model else replied or model,
            now=time.time(),
            threshold=self.request.maybe("threshold", int),
            calibration=view.calibration if view else None,
            cache_ttl=cache_ttl(view.file.messages) if view and view.file else None,
            cache_expiry=self.cache_expiry or math.inf,
            way_back=WAY_BACK,
        )

    def open(self, view: "View | None" = None) -> Session:
        options = replace(self.settings.options, instructions=self.request.maybe("instructions", str) or "")
        if options.preset.cuts_when_it_pays and not self.takes_a_record:
            options = replace(options, preset=PRESETS["light"])
        session = Session(self.store, self.session, FORMAT, options=options, project=self.project)
        session.conversation = view.conversation if view else session.conversation
        return session


# The conversation as the session file has it, with the pictures, reasoning and attachments that rows leave out.


@dataclass(frozen=True)
class View:
    conversation: Conversation
    listed: frozenset[str]
    """The uuids of the lines that have a row. Each of the others stays or goes with the row before it."""
    calibration: Calibration
    file: ClaudeCodeFile | None
    source: str
    """The file that will hold the refs. Empty for a session that keeps none, or `gc` would take it for deleted."""

    @property
    def tokens(self) -> int:
        return self.calibration.real(self.conversation.history.tokens)

    @property
    def model(self) -> str | None:
        return self.file.model if self.file else None

    @property
    def restored(self) -> frozenset[str]:
        """The uuids of the lines that the host's compaction adds again, as things then stand."""
        lines = self.conversation.messages
        reread = _reread_files(self.file.tree) if self.file else ()
        return frozenset([*reread, *(line["uuid"] for line in lines if attachment_type(line).startswith(_RESTORED))])


def view_of_rows(call: HookCall, rows: Sequence[Row]) -> View:
    listed, file = frozenset(row["handle"] for row in rows), call.read_file()
    is_written = bool(file and listed & file.tree.line_of.keys())
    if rows and not is_written:
        file = _forked_from(call, rows[0]["handle"]) or file
    tree = _tree_of(call, file)
    for seconds in _FLUSH_WAITS if is_written else ():
        if not listed <= tree.line_of.keys():
            time.sleep(seconds)
            file = call.read_file()
            tree = _tree_of(call, file)
    return _view(call, lines_for(rows, tree), listed, file)


def view_of_file(call: HookCall, file: ClaudeCodeFile) -> View:
    """Between turns there are no rows, and the file's newest branch stands for them."""
    listed = frozenset(entry["uuid"] for entry in file.messages if not _is_hidden(entry))
    return _view(call, file.messages, listed, file)


def lines_for(rows: Sequence[Row], tree: Tree) -> list[Message]:
    """The rows say which lines the session holds: after a rewind the file still ends in the abandoned ones."""
    listed = {row["handle"] for row in rows}
    lines = [tree.entries[at] for at in tree.branch(_tip(rows, tree))]
    lines = [entry for entry in lines if entry["uuid"] in listed or not _is_dialogue(entry)]
    if listed <= {entry["uuid"] for entry in lines}:
        return lines

    followers: dict[str | None, list[Message]] = {None: []}
    for entry in lines:
        if entry["uuid"] in listed:
            followers[entry["uuid"]] = []
        else:
            next(reversed(followers.values())).append(entry)
    lines = followers[None]
    for row in rows:
        at = tree.line_of.get(row["handle"])
        lines += [entry_of_row(row) if at is None else tree.entries[at], *followers.get(row["handle"], ())]
    return lines


def _tree_of(call: HookCall, file: ClaudeCodeFile | None) -> Tree:
    """The file of a subagent that is a fork only names the line of the main file from which it goes on."""
    if file is None:
        return Tree([])
    own, main = file.source.entries, call.main_path
    last = next((entry.get("parentLastUuid") for entry in own if entry.get("type") == "fork-context-ref"), None)
    if not (last and main and call.agent):
        return file.tree
    parent = ClaudeCodeFile(Source.read(main)).tree
    inherited = parent.entries[: parent.line_of.get(last, -1) + 1]
    joined = ({**entry, "isSidechain": False, "parentUuid": entry.get("parentUuid") or last} for entry in own)
    return Tree([*inherited, *joined])


def _forked_from(call: HookCall, uuid: str) -> ClaudeCodeFile | None:
    """A fork that has written nothing yet holds the lines of another session of the project."""
    if call.path is None or call.agent:
        return None
    found = (path for path in session_files(Path(call.project))[:_MOST_SEARCHED] if holds(path, uuid))
    return next((ClaudeCodeFile(Source.read(path)) for path in found), None)


def _tip(rows: Sequence[Row], tree: Tree) -> int | None:
    known = [tree.line_of[row["handle"]] for row in reversed(rows) if row["handle"] in tree.line_of]
    if not known:
        return None
    # Of parallel results, the chain goes on from the one that was written last.
    tip = max(takewhile(lambda at: results_in(tree.entries[at]), known), default=known[0])
    newest_child = {parent: at for at, parent in tree.parents.items() if _is_hidden(tree.entries[at])}
    while tip in newest_child:
        tip = newest_child.pop(tip)
    return tip


def _reread_files(tree: Tree) -> Iterator[str]:
    """Unlike a file that the person mentioned, these follow a boundary with no prompt between."""
    is_after_boundary = False
    for entry in map(tree.entries.__getitem__, tree.nodes):
        if "copyOf" in entry:
            continue
        if is_boundary(entry) or entry["type"] == "assistant" or (is_after_boundary and is_prompt(entry)):
            is_after_boundary = is_boundary(entry)
        elif is_after_boundary and attachment_type(entry) == "file":
            yield entry["uuid"]


def _is_hidden(entry: Message) -> bool:
    return entry["type"] not in ("user", "assistant") or bool(entry.get("isMeta")) or is_boundary(entry)


def _is_dialogue(entry: Message) -> bool:
    return bool(entry["type"] == "assistant" or results_in(entry))


def _view(call: HookCall, lines: list[Message], listed: frozenset[str], file: ClaudeCodeFile | None) -> View:
    conversation = Conversation(FORMAT, unquoted(lines) if call.takes_a_record else lines)
    source = str(call.path) if file else ""
    return View(
        conversation,
        listed,
        calibrate(conversation, file.preserved if file else (), call.fixed_tokens, _SCALES),
        file,
        source,
    )
