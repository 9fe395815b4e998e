"""At a compaction the host forgets which files the model has seen.

It then refuses a Claude 4 model's edit of one, and no longer says when someone else changes one.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from better_compact.core import markup
from better_compact.core.history import Kind
from better_compact.engine.outside_edits import news_since_cut
from better_compact.engine.workspace import folder_at
from better_compact.formats import Message
from better_compact.hosts.claude_code.attachments import attachment_type
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import CheckFiles, FileNews, RefusedEdit, Verdict
from better_compact.hosts.claude_code.files import ClaudeCodeFile
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.tree import is_boundary
from better_compact.hosts.claude_code.view import view_of_file

_TOOLS = ("Read", "Edit", "Write")
_ATTACHMENTS = ("file", "edited_text_file")
_STAMP_SECONDS = 0.001
"""The host's times are rounded down to this."""


def was_read(call: HookCall, event: RefusedEdit) -> Verdict:
    """Whether the agent saw the file before a cut, and it has not changed since. Only then would the edit have run."""
    path = Path(event.project, event.path)
    if call.file is None or not path.is_file():
        return {"isSo": False}
    changed = path.stat().st_mtime
    return {"isSo": any(changed <= seen + _STAMP_SECONDS for seen in _times_seen(call.file, path))}


def _times_seen(file: ClaudeCodeFile, path: Path) -> Iterator[float]:
    calls = set()
    for entry in file.recorded():
        named = entry["attachment"].get("filename") if attachment_type(entry) in _ATTACHMENTS else None
        is_seen = _names(entry, named, path)
        for part in FORMAT.parts(entry):
            if part.kind is Kind.RESULT:
                is_seen = is_seen or (part.call_id in calls and not part.failed)
            elif (
                part.kind is Kind.CALL and part.name in _TOOLS and _names(entry, part.arguments.get("file_path"), path)
            ):
                calls.add(part.call_id)
        if is_seen and (at := file.time_of(entry)):
            yield at


def _names(entry: Message, named: object, path: Path) -> bool:
    return isinstance(named, str) and Path(entry.get("cwd", ""), named) == path


def news(call: HookCall, event: CheckFiles) -> FileNews:
    workspace, file = folder_at(event.project), call.file
    if workspace is None or file is None:
        return {"stamps": {}}
    boundaries = [
        file.time_of(entry) or 0 for entry in map(file.tree.entries.__getitem__, file.tree.nodes) if is_boundary(entry)
    ]
    if max(boundaries, default=0) * 1000 < event.cut_after:
        # The host has yet to write the cut. With no stamps, the plugin asks again.
        return {}
    view = view_of_file(call)
    # The record of an undo may hold no notice.
    if view is None or not (view.conversation.history.notice or view.conversation.messages != view.lines):
        return {"stamps": {}}
    conversation, items = view.conversation, view.conversation.history.items
    # A closed file is cut with no boundary.
    cut_at = max([*boundaries, *(cut.at for cut in call.store.ledger.cuts(call.session)[-1:])], default=0)
    later = [item for item in items if item.result and (conversation.time_of(item) or 0) > cut_at]
    found = news_since_cut(conversation.history, later, cut_at, workspace)
    notes = []
    for path, parts in found.edited:
        # Auto mode's classifier on the server reads the whole request, and must get no file's text outside a result.
        note = markup.outside_edit(path, [] if parts and event.is_classified else parts)
        told = [item for item in items if item.step is None and note in item.part.text]
        is_known = told and (parts is None or _stamp(path) <= (conversation.time_of(told[-1]) or 0) * 1000)
        notes += [] if is_known else [note]
    return {"notes": notes, "stamps": {path: _stamp(path) for path in found.paths if os.path.isabs(path)}}  # noqa: PTH117


def _stamp(path: str) -> int:
    """When the file was saved, in milliseconds. 0 for one that is not there."""
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns // 1_000_000  # noqa: PTH116
    return 0
