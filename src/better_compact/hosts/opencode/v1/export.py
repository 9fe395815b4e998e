"""Which of a session's stored messages OpenCode 1 sends, and how a cut is written into an export of them."""

from collections.abc import Sequence
from itertools import takewhile

from better_compact.engine.outcome import Outcome
from better_compact.formats import Message, apply_patches, without
from better_compact.formats.blocks import Block
from better_compact.hosts.opencode.replies import replies_newest_first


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


def is_well_formed(message: Message) -> bool:
    info, parts = message["info"], message["parts"]
    is_ordered = type(info["id"]) is str and type(info["time"]["created"]) in (int, float)
    return bool(is_ordered and info["role"] and type(parts) is list and all(part["type"] for part in parts))


def compacted(stored: list[Message], live: list[int], outcome: Outcome) -> list[Message]:
    messages = apply_patches(stored, {live[at]: new for at, new in outcome.patches.items()})
    _give_notes_their_place(messages, known={message["info"]["id"] for message in stored})
    if live and compaction_marker(marker := stored[live[0]]) and min(live) < live[0]:
        at = next(at for at, message in enumerate(messages) if message is marker)
        # All before the tail is unchanged, so whatever now stands at its first index starts it.
        messages[at] = _with_tail(marker, messages[min(live)] if min(live) < at else None)
    if (last := next(replies_newest_first(messages), None)) and last.at >= min(live):
        messages[last.at] = _with_size(messages[last.at], outcome.report.tokens_after)
    return messages


def _give_notes_their_place(messages: list[Message], known: set[str]) -> None:
    """OpenCode sorts by time and then by id, so each of our notes follows its neighbour in both."""
    for at, message in enumerate(messages):
        if message["info"]["id"] in known:
            continue
        near = messages[at - 1]["info"] if at else message["info"]
        after = messages[at + 1]["info"]["id"] if at + 1 < len(messages) else ""
        name = _id_between(near["id"], after) if at else near["id"]
        created = near["time"]["created"] if at else messages[1]["info"]["time"]["created"] - 1
        messages[at] = {
            "info": {**message["info"], "id": name, "time": {"created": created}},
            "parts": [{**part, "messageID": name} for part in message["parts"]],
        }


def _id_between(before: str, after: str) -> str:
    """`after` may be a note of an earlier compaction, whose id extends `before` too."""
    zeros = len(after) - len(before) if after.startswith(before) else 0
    return f"{before}{'0' * zeros}1"


def _with_tail(marker: Message, first: Message | None) -> Message:
    """If the id named here were gone, OpenCode would send all that its own compaction had dropped."""
    tail = {"tail_start_id": first["info"]["id"]} if first else {}
    parts = [without(p, ["tail_start_id"]) | tail if p["type"] == "compaction" else p for p in marker["parts"]]
    return {**marker, "parts": parts}


def _with_size(reply: Message, tokens: int) -> Message:
    """OpenCode decides to summarize by this one figure. Those that its cost reports add up stay."""
    return {**reply, "info": {**reply["info"], "tokens": {**reply["info"]["tokens"], "total": tokens}}}
