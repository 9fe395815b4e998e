"""Claude Code tells the model when someone changes a file that it has read, but forgets those files at a cut."""

import os
from contextlib import suppress

from better_compact.core import markup
from better_compact.engine.outside_edits import news_since_cut
from better_compact.engine.workspace import folder_at
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import CheckFiles, FileNews
from better_compact.hosts.claude_code.tree import is_boundary
from better_compact.hosts.claude_code.view import view_of_file


def check(call: HookCall, event: CheckFiles) -> FileNews:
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
    news = news_since_cut(conversation.history, later, cut_at, workspace)
    notes = []
    for path, parts in news.edited:
        # Auto mode's classifier on the server reads the whole request, and must get no file's text outside a result.
        note = markup.outside_edit(path, [] if parts and event.is_classified else parts)
        told = [item for item in items if item.step is None and note in item.part.text]
        is_known = told and (parts is None or _stamp(path) <= (conversation.time_of(told[-1]) or 0) * 1000)
        notes += [] if is_known else [note]
    return {"notes": notes, "stamps": {path: _stamp(path) for path in news.paths if os.path.isabs(path)}}  # noqa: PTH117


def _stamp(path: str) -> int:
    """When the file was saved, in milliseconds. 0 for one that is not there."""
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns // 1_000_000  # noqa: PTH116
    return 0
