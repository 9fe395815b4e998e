"""An open conversation as its file has it, with the pictures, reasoning and attachments that rows leave out."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from better_compact.core.calibration import Calibration
from better_compact.core.text import to_bytes
from better_compact.files.source import Source
from better_compact.formats import Message
from better_compact.formats.conversation import Conversation
from better_compact.hosts.claude_code.attachments import attachment_type
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.files import ClaudeCodeFile
from better_compact.hosts.claude_code.format import FORMAT, is_prompt
from better_compact.hosts.claude_code.metering import calibrate
from better_compact.hosts.claude_code.replacement import unquoted
from better_compact.hosts.claude_code.rows import MODES, Row, entry_of_row
from better_compact.hosts.claude_code.sessions import holds, session_files
from better_compact.hosts.claude_code.tree import Tree, is_boundary, results_in

_RESTORED = ("invoked_skills", "compact_file_reference", "plan_file_reference", "task_status", *MODES)
"""Attachments that the host adds after each compaction of its own."""

_FLUSH_WAITS = (0.2, 0.5, 1.5)
"""The host writes its file a moment after the event."""
_STEP_WAITS = (0.1, 0.2, 0.4)
_MOST_SEARCHED = 50


@dataclass(frozen=True)
class View:
    conversation: Conversation
    lines: Sequence[Message]
    """As they are stored. In `conversation`, a record is turned back into the lines that it quotes."""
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


def view_of_file(call: HookCall) -> View | None:
    """Between turns there are no rows, and the file's newest branch stands for them."""
    if (file := call.file) is None:
        return None
    listed = frozenset(entry["uuid"] for entry in file.messages if not _is_hidden(entry))
    return _view(call, file.messages, listed, file)


def wait_for_results(call: HookCall, calls: Sequence[str]) -> None:
    """Without the newest results, the file would give the size of the last request and not of the next."""
    marks = [to_bytes(f'"tool_use_id":"{each}"') for each in calls]
    if not (marks and (path := call.path) and path.exists()):
        return
    for seconds in _STEP_WAITS:
        written = path.read_bytes()
        if all(mark in written for mark in marks):
            return
        time.sleep(seconds)


def lines_for(rows: Sequence[Row], tree: Tree) -> list[Message]:
    """The rows say which lines the session holds: after a rewind the file still ends in the abandoned ones."""
    listed = {row["handle"] for row in rows}
    lines = [tree.entries[at] for at in tree.branch(_tip(rows, tree))]
    lines = [entry for entry in lines if entry["uuid"] in listed or not is_dialogue(entry)]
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
    if not (last and main and call.event.agent_id):
        return file.tree
    parent = ClaudeCodeFile(Source.read(main)).tree
    inherited = parent.entries[: parent.line_of.get(last, -1) + 1]
    joined = ({**entry, "isSidechain": False, "parentUuid": entry.get("parentUuid") or last} for entry in own)
    return Tree([*inherited, *joined])


def _forked_from(call: HookCall, uuid: str) -> ClaudeCodeFile | None:
    """A fork that has written nothing yet holds the lines of another session of the project."""
    if call.path is None or call.event.agent_id:
        return None
    found = (path for path in session_files(Path(call.event.project))[:_MOST_SEARCHED] if holds(path, uuid))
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


def is_dialogue(entry: Message) -> bool:
    return bool(entry["type"] == "assistant" or results_in(entry))


def _view(call: HookCall, lines: list[Message], listed: frozenset[str], file: ClaudeCodeFile | None) -> View:
    conversation = Conversation(FORMAT, unquoted(lines))
    source = str(call.path) if file else ""
    calibration = calibrate(conversation, file.preserved if file else (), call.fixed_tokens, is_fresh=True)
    return View(conversation, lines, listed, calibration, file, source)
