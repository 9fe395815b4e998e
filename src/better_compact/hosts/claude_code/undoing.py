"""Takes cuts back: the last for `undo`, or all for /rewind, which after a restart stops at the last compaction.

The file keeps all the lines that a cut replaced.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from better_compact.core.history import History, Kind
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.refs import WHOLE_REF
from better_compact.errors import InvalidInput
from better_compact.files.restoring import restore_file
from better_compact.files.source import Source
from better_compact.formats import Message
from better_compact.formats.conversation import Conversation
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import Rewind, Verdict
from better_compact.hosts.claude_code.files import ClaudeCodeFile
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.grafting import our_blocks
from better_compact.hosts.claude_code.metering import calibrate
from better_compact.hosts.claude_code.replacement import unquoted
from better_compact.hosts.claude_code.tree import Tree
from better_compact.hosts.claude_code.view import View, is_dialogue

_OUT_OF_REACH = (
    "The last cut was made in place on the closed file, or the file no longer has what came before it. Nothing was "
    "changed. To undo every cut, quit and run `better-compact restore` with this session's id."
)
_HINT = "/rewind stops at the last cut. /better-compact:rewind lists the earlier prompts too."


def without_last_cut(view: View | None) -> View:
    """With all the turns since. Raises InvalidInput where there is no such cut."""
    if view is None or view.file is None:
        raise InvalidInput("Claude Code has saved nothing of this session, so there is no cut to take back.")
    if not view.conversation.history.notice:
        raise InvalidInput("This session has no cut to take back.")
    lines, stale = _back_to_before(_cut_in(view.conversation.history), view.lines, view.file.with_origin().tree)
    lines, listed = _with_rows(lines, view)
    conversation = Conversation(FORMAT, unquoted(lines))
    # What comes back was metered before the cut. The little that stayed says less of how dense it is.
    calibration = calibrate(conversation, stale, round(view.calibration.hidden), is_fresh=True)
    whole = replace(view, conversation=conversation, lines=lines, listed=listed, calibration=calibration)
    if conversation.history.tokens <= view.conversation.history.tokens:
        raise InvalidInput(_OUT_OF_REACH)
    return whole


def _cut_in(history: History) -> tuple[str, set[str]]:
    """What tells one cut from another: its notice, which two can share, and the refs that stand before that."""
    at = max((at for at, item in enumerate(history.items) if item.part.name == NOTICE_TOPIC), default=0)
    texts = (item.content for item in history.items[:at] if item.result or item.kind is Kind.RECORD)
    return history.notice, {ref for text in texts for ref in WHOLE_REF.findall(text)}


def _back_to_before(cut: tuple[str, set[str]], lines: Sequence[Message], tree: Tree) -> tuple[list[Message], set[str]]:
    """Gives the lines, and the uuids of those whose usage is of another context.

    An undo repeats the cut that it goes back to, so the oldest block that shows that cut is the one that made it.
    """
    entries = tree.entries
    blocks = {entries[block[0]]["uuid"]: [entries[at] for at in block] for block in our_blocks(tree)}
    cuts = {uuid for uuid, block in blocks.items() if _cut_in(Conversation(FORMAT, unquoted(block)).history) == cut}
    since: list[Message] = []
    found = None
    while cuts and lines and (block := blocks.pop(boundary := lines[0]["uuid"], None)):
        at = tree.line_of[boundary]
        earlier, ended = Tree(entries[:at]), tree.before_boundary(at)
        leaf = None if ended is None else earlier.line_of.get(entries[ended]["uuid"])
        before = [entries[line] for line in earlier.branch(leaf)]
        known = {line["uuid"] for line in (*before, *block)}
        since[:0] = (line for line in lines if line["uuid"] not in known)
        if boundary in cuts and before:
            stale = (*since, *map(entries.__getitem__, earlier.preserved))
            found = [*before, *since], {line["uuid"] for line in stale}
        cuts.discard(boundary)
        lines = before
    if found is None:
        raise InvalidInput(_OUT_OF_REACH)
    return found


def _with_rows(lines: list[Message], view: View) -> tuple[list[Message], frozenset[str]]:
    """A line that the host holds only as a copy takes the copy's uuid, so that it can stay a message."""
    copies = {line["copyOf"]: line for line in view.lines if "copyOf" in line}
    lines = [copy if (copy := copies.get(line["uuid"])) and _said(copy) == _said(line) else line for line in lines]
    # A reply whose result the cut has shortened must be quoted with it, so only what follows that can stay.
    gone = (at for at, line in enumerate(lines) if line["uuid"] not in view.listed and is_dialogue(line))
    staying = {line["uuid"] for line in lines[max(gone, default=-1) + 1 :]}
    return lines, view.listed & staying


def _said(line: Message) -> list[str]:
    return [part.content for part in FORMAT.parts(line)]


class _FileOfThisProcess(ClaudeCodeFile):
    def ensure_closed(self) -> None:
        """The process that has the session open is idle, has asked for the change, and loads the file next."""


def rewind_hint(call: HookCall) -> str:
    return _HINT if call.file and call.file.holds_our_cuts else ""


def undo_cuts(call: HookCall, event: Rewind) -> Verdict:
    """Says whether the file has changed."""
    path = Path(event.file)
    has_cuts = bool(rewind_hint(call))
    return {"isSo": has_cuts and restore_file(call.store, path, lambda path: _FileOfThisProcess(Source.read(path)))}
