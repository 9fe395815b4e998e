"""After a restart the host's /rewind stops at the last compaction. Undoing our cuts brings the older prompts back."""

from pathlib import Path

from better_compact.files.restoring import restore_file
from better_compact.files.source import Source
from better_compact.hosts.claude_code.call import HookCall
from better_compact.hosts.claude_code.events import Rewind, Verdict
from better_compact.hosts.claude_code.files import ClaudeCodeFile

_HINT = "/rewind stops at the last cut. /better-compact:rewind lists the earlier prompts too."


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
