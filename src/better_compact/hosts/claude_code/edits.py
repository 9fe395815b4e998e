"""A compaction makes the host take every file for unread, and Claude 4 models may not edit such a file."""

from collections.abc import Iterator
from pathlib import Path

from better_compact.core.history import Kind
from better_compact.formats import Message
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import RefusedEdit, Verdict
from better_compact.hosts.claude_code.files import ClaudeCodeFile
from better_compact.hosts.claude_code.format import FORMAT, attachment_type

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
