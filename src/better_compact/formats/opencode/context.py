"""Which of a session's stored messages OpenCode sends, and in what order."""

from collections.abc import Sequence
from itertools import takewhile

from better_compact.formats.base import Message
from better_compact.formats.blocks import Block


def in_context(messages: Sequence[Message], revert: Block | None = None) -> list[int]:
    """Indexes. After a native compaction: its marker and summary, the tail that it kept, and all that is newer.

    `revert` is the session's, and names the first message that the person has undone.
    """
    undone = revert and revert.get("messageID")
    messages = list(takewhile(lambda message: not undone or message["info"].get("id") != undone, messages))
    summaries = {message["info"].get("parentID"): at for at, message in enumerate(messages) if _is_summary(message)}
    for at in reversed(range(len(messages))):
        summary = summaries.get(messages[at]["info"].get("id"), -1)
        if summary > at and (marker := compaction_marker(messages[at])):
            tail = marker.get("tail_start_id")
            start = next((each for each in range(at) if tail and messages[each]["info"].get("id") == tail), at)
            return [*range(at, summary + 1), *range(start, at), *range(summary + 1, len(messages))]
    return list(range(len(messages)))


def compaction_marker(message: Message) -> Block | None:
    return next((part for part in message["parts"] if part["type"] == "compaction"), None)


def _is_summary(message: Message) -> bool:
    info = message["info"]
    return bool(info["role"] == "assistant" and info.get("summary") and info.get("finish") and not info.get("error"))
