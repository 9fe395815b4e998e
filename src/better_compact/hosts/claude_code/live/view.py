"""The conversation as the session file has it, with the pictures, reasoning and attachments that rows leave out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from better_compact.engine.calibration import Calibration
from better_compact.files.claude_code import meter
from better_compact.files.claude_code.replies import results_in
from better_compact.files.claude_code.session import ClaudeCodeFile
from better_compact.files.claude_code.tree import Tree, is_boundary
from better_compact.files.source import Source, entry_of
from better_compact.formats.base import Message
from better_compact.formats.claude_code import FORMAT
from better_compact.formats.conversation import Conversation
from better_compact.history.text import to_bytes
from better_compact.hosts.claude_code.live.rows import Row, entry_of_row
from better_compact.hosts.claude_code.live.situation import Situation
from better_compact.hosts.claude_code.sessions import session_files

_FLUSH_WAITS = (0.2, 0.5, 1.5)
"""The host writes its file a moment after the event."""
_MOST_SEARCHED = 50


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


def view_of_rows(situation: Situation, rows: Sequence[Row]) -> View:
    listed, file = frozenset(row["handle"] for row in rows), situation.read_file()
    is_written = bool(file and listed & file.tree.line_of.keys())
    if rows and not is_written:
        file = _forked_from(situation, rows[0]["handle"]) or file
    tree = _tree_of(situation, file)
    for seconds in _FLUSH_WAITS if is_written else ():
        if not listed <= tree.line_of.keys():
            time.sleep(seconds)
            file = situation.read_file()
            tree = _tree_of(situation, file)
    return _view(situation, lines_for(rows, tree), listed, file)


def view_of_file(situation: Situation, file: ClaudeCodeFile) -> View:
    """Between turns there are no rows, and the file's newest branch stands for them."""
    listed = frozenset(entry["uuid"] for entry in file.messages if not _is_hidden(entry))
    return _view(situation, file.messages, listed, file)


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


def _tree_of(situation: Situation, file: ClaudeCodeFile | None) -> Tree:
    """The file of a subagent that is a fork only names the line of the main file from which it goes on."""
    if file is None:
        return Tree([])
    own, main = file.source.entries, situation.main_path
    last = next((entry.get("parentLastUuid") for entry in own if entry.get("type") == "fork-context-ref"), None)
    if not (last and main and situation.agent):
        return file.tree
    parent = ClaudeCodeFile(Source.read(main)).tree
    inherited = parent.entries[: parent.line_of.get(last, -1) + 1]
    joined = ({**entry, "isSidechain": False, "parentUuid": entry.get("parentUuid") or last} for entry in own)
    return Tree([*inherited, *joined])


def _forked_from(situation: Situation, uuid: str) -> ClaudeCodeFile | None:
    """A fork that has written nothing yet holds the lines of another session of the project."""
    if situation.path is None or situation.agent:
        return None
    for path in session_files(Path(situation.project))[:_MOST_SEARCHED]:
        with path.open("rb") as lines:
            if any(to_bytes(uuid) in line and entry_of(line).get("uuid") == uuid for line in lines):
                return ClaudeCodeFile(Source.read(path))
    return None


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


def _is_hidden(entry: Message) -> bool:
    return entry["type"] not in ("user", "assistant") or bool(entry.get("isMeta")) or is_boundary(entry)


def _is_dialogue(entry: Message) -> bool:
    return bool(entry["type"] == "assistant" or results_in(entry))


def _view(situation: Situation, lines: list[Message], listed: frozenset[str], file: ClaudeCodeFile | None) -> View:
    conversation = Conversation(FORMAT, lines)
    source = str(situation.path) if file else ""
    return View(conversation, listed, meter.calibrate(conversation, situation.fixed_tokens), file, source)
