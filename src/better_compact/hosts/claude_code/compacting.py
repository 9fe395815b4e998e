"""The two ways to write a compaction: into the lines themselves, or as copies behind a new boundary."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

from better_compact.engine.report import Report
from better_compact.formats import Message, Patches, without
from better_compact.hosts.claude_code.attachments import silenced
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.metering import corrections, reported, with_usage
from better_compact.hosts.claude_code.own_lines import BOUNDARY, MARK, SUMMARY, entry_beside, mark_of, marked, uuid_from
from better_compact.hosts.claude_code.tree import Tree, is_boundary, results_in

_SAID = ("message", "content", "subtype", "isMeta", "toolUseResult", MARK)
_SUMMARY = "Better Compact has archived the older work of this conversation. The rest follows, word for word."
"""Auto mode's classifier reads a summary, so our notice, which quotes files, is a hidden line of its own."""


def in_place(tree: Tree, live: Sequence[int], patches: Patches, report: Report, hidden: float) -> Patches | None:
    """By line of the file. Emptied lines keep their place, so the tree keeps its shape. None if it cannot be done."""
    entries = tree.entries
    current = {at: entries[at] for at in live}
    notes = dict[int, list[Message]]()
    for index, outgoing in patches.items():
        at = live[index]
        own = [entry for entry in outgoing if entry["uuid"] == entries[at]["uuid"]]
        if len(own) < len(outgoing):
            notes[at] = outgoing[: len(outgoing) - len(own)]
            if (own and outgoing[-1] is not own[0]) or at in tree.preserved or results_in(entries[at]):
                return None
        current[at] = own[0] if own else _emptied(entries[at])
    for index, entry in corrections(list(current.values()), report.tokens_after, hidden).items():
        current[live[index]] = entry

    changes = {at: [entry] for at, entry in current.items() if entry is not entries[at]}
    for at, added in notes.items():
        chain = [*added, current[at]]
        changes[at] = [chain[0], *({**entry, "parentUuid": parent["uuid"]} for parent, entry in pairwise(chain))]
    return changes


def behind_boundary(messages: Sequence[Message], patches: Patches, report: Report, hidden: float) -> list[Message]:
    """The lines to append: as the host's own compaction writes them."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    boundary = _boundary(messages, report, now)
    outgoing = [
        (entry, entry["uuid"] == message["uuid"])
        for at, message in enumerate(messages)
        for entry in patches.get(at, (message,))
        if _is_worth_copying(entry)
    ]
    rest = [_copy(entry) if is_old else entry for entry, is_old in outgoing]
    lines = [boundary, _as_summary(entry_beside(boundary, "user", _SUMMARY)), *rest]
    for at, entry in corrections(lines, report.tokens_after, hidden).items():
        lines[at] = entry

    uuids = {entry["uuid"]: uuid_from(f"{boundary['uuid']} {entry['uuid']}") for entry in lines[1:]}
    for at, entry in enumerate(lines[1:], 1):
        lines[at] = entry | {"parentUuid": lines[at - 1]["uuid"], "uuid": uuids[entry["uuid"]]}
        if entry.get("sourceToolAssistantUUID") in uuids:
            lines[at]["sourceToolAssistantUUID"] = uuids[entry["sourceToolAssistantUUID"]]
    leaf_note = {"type": "last-prompt", "leafUuid": lines[-1]["uuid"], "sessionId": messages[-1].get("sessionId")}
    return [*lines, marked(leaf_note)]


def checkpoints_for(added: Sequence[Message], entries: Sequence[Message]) -> list[Message]:
    """/rewind finds a prompt's code by its uuid, so each copy gets the checkpoint of its original."""
    uuids = {entry["copyOf"]: entry["uuid"] for entry in added if "copyOf" in entry}
    checkpoints = []
    for entry in entries:
        snapshot, changed = entry.get("snapshot"), entry.get("snapshotMessageId")
        if entry.get("type") == "file-history-snapshot" and type(snapshot) is dict:
            if uuid := uuids.get(str(snapshot.get("messageId"))):
                checkpoints.append(marked({**entry, "messageId": uuid, "snapshot": {**snapshot, "messageId": uuid}}))
        elif entry.get("type") == "file-history-delta" and str(changed) in uuids:
            # The host drops one whose own message, the call that made the change, is not in the conversation.
            checkpoints.append(marked({**entry, "messageId": uuids[changed], "snapshotMessageId": uuids[changed]}))
    return checkpoints


def _as_summary(entry: Message) -> Message:
    flags = {"isCompactSummary": True, "isVisibleInTranscriptOnly": True}
    return marked({**entry, **flags, "message": {"role": "user", "content": _SUMMARY}}, role=SUMMARY)


def _emptied(entry: Message) -> Message:
    if entry.get("isCompactSummary") and mark_of(entry):
        return _as_summary(entry)
    if entry["type"] == "assistant":
        return {**entry, "message": {**entry["message"], "content": []}}
    return silenced({**without(entry, _SAID), "type": "attachment"})


def _boundary(messages: Sequence[Message], report: Report, now: str) -> Message:
    earlier = (messages[0].get("compactMetadata") or {}) if is_boundary(messages[0]) else {}
    metadata = {"trigger": "manual", "preTokens": report.tokens_before, "postTokens": report.tokens_after}
    if tools := earlier.get("preCompactDiscoveredTools"):
        metadata["preCompactDiscoveredTools"] = tools
    boundary = entry_beside(messages[-1], "system", now) | {
        "parentUuid": None,
        "logicalParentUuid": messages[-1]["uuid"],
        "subtype": "compact_boundary",
        "content": "Conversation compacted",
        "isMeta": False,
        "level": "info",
        "timestamp": now,
        "compactMetadata": metadata,
    }
    return marked(boundary, role=BOUNDARY)


def _is_worth_copying(entry: Message) -> bool:
    """Silent attachments can hold the host's state, such as the tools that were loaded."""
    is_state = entry["type"] == "attachment" and not str(entry["attachment"].get("type")).startswith("hook_")
    return bool(is_state or FORMAT.parts(entry))


def _copy(entry: Message) -> Message:
    """The original keeps its usage, so a cost tracker counts each reply once."""
    copy = with_usage(reported(entry), 0) if entry["type"] == "assistant" else entry
    return {**copy, "copyOf": entry["uuid"]}
