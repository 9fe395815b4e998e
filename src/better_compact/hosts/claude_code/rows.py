"""Carries a plan out in rows, as nearly as the host allows.

A row is all that the host's hook is shown of a line, and all that the host can build a line from.

- A row that is handed back with its handle stays whole, and so do the hidden lines after it: attachments, skill
  text, and what the person typed while the agent worked. Without the handle those are lost, unless we carry them.
- A rebuilt row holds only text, calls and results. Where it would lose a picture, the line stays as it is.
- A rebuilt call is a reply of its own, and would part the calls beside it from their results. So a reply is rebuilt
  whole, with all its results.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from better_compact.core.history import Kind
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.formats import Message, Patches
from better_compact.formats.blocks import blocks_of, flatten
from better_compact.hosts.claude_code.attachments import attachment_type
from better_compact.hosts.claude_code.format import FORMAT, foreign_text
from better_compact.hosts.claude_code.own_lines import carried
from better_compact.hosts.claude_code.tree import results_in

_WORTH_A_REBUILD = 500
"""Tokens that hidden lines must free for a row to be rebuilt on their account alone."""
MADE_AFRESH = frozenset(
    {"environment", "model", "instructions", "session_context", "remote_session_change", "date", "date_change"}
    | {"deferred_tools_delta", "agent_listing_delta", "mcp_instructions_delta", "skill_listing"}
    | {"total_tokens_reminder", "task_reminder", "todo_reminder", "silent_turn_reminder"}
)
"""Attachments that the host adds again when it finds them missing."""
MODES = ("plan_mode", "auto_mode")

Row = dict[str, Any]
REASONING = ("thinking", "redacted_thinking")


class PlannedRows(NamedTuple):
    rows: list[Row]
    """One that stays is only its handle."""
    tokens: int
    """Our estimate of all that the rows stand for."""


class _Line(NamedTuple):
    old: Message
    new: Message | None
    """`old` itself where the plan leaves it alone."""


@dataclass
class _Group:
    """A reply with its results, or one user line, and the hidden lines among and after them."""

    reply: list[_Line] = field(default_factory=list)
    user: list[_Line] = field(default_factory=list)
    hidden: list[_Line] = field(default_factory=list)
    reply_holds_hidden: bool = False
    notes_before: list[Message] = field(default_factory=list)
    notes_after: list[Message] = field(default_factory=list)

    def takes(self, entry: Message) -> bool:
        if entry["type"] == "assistant":
            return bool(self.reply) and not self.user and not any(FORMAT.parts(line.old) for line in self.hidden)
        return bool(self.reply and results_in(entry))


def rows_for(messages: Sequence[Message], listed: Collection[str], patches: Patches) -> PlannedRows:
    groups = _groups(messages, listed, patches)
    entries: list[Message] = []
    for group in groups:
        entries += map(_note, group.notes_before)
        entries += _lines_of(group, is_last=group is groups[-1])
        entries += map(_note, group.notes_after)
    rows = [
        {"handle": entry["uuid"]} if "uuid" in entry else row_of(entry["type"], content_of(entry))
        for entry in entries
        if "uuid" not in entry or entry["uuid"] in listed
    ]
    return PlannedRows(rows, sum(map(tokens_of, entries)))


def _groups(messages: Sequence[Message], listed: Collection[str], patches: Patches) -> list[_Group]:
    groups = [_Group()]
    for at, entry in enumerate(messages):
        starts = entry["uuid"] in listed and not groups[-1].takes(entry)
        if starts:
            groups.append(_Group())
        group, new = groups[-1], None
        for each in patches.get(at, (entry,)):
            if each["uuid"] == entry["uuid"]:
                new = each
            else:
                (group.notes_before if starts and new is None else group.notes_after).append(each)
        if entry["uuid"] in listed:
            (group.reply if entry["type"] == "assistant" else group.user).append(_Line(entry, new))
        else:
            group.hidden.append(_Line(entry, new))
            group.reply_holds_hidden |= not group.user
    return groups


def _lines_of(group: _Group, *, is_last: bool) -> list[Message]:
    """Those that stay are the old lines themselves, and rebuilt ones have no uuid."""
    holders = group.user + (group.reply[-1:] if group.reply_holds_hidden else [])
    if not holders and not group.reply:
        return [line.old for line in group.hidden]
    to_carry = [line.new for line in group.hidden if line.new and _must_be_carried(line.new)]
    can_rebuild_user = all(map(fits_a_row, _surviving(group.user)))
    can_rebuild_reply = can_rebuild_user and _can_rebuild(_surviving(group.reply), is_last=is_last)
    can_shed = (can_rebuild_reply if group.reply_holds_hidden else can_rebuild_user) and all(map(_is_text, to_carry))
    should_shed = _frees_enough(group.hidden) or any(_crashes_the_host(line.old) for line in group.hidden)
    is_reply_edited = any(line.new and line.new is not line.old for line in group.reply)
    touches_holder = any(line.new is not line.old for line in holders)

    if can_shed and ((touches_holder and to_carry) or should_shed or is_reply_edited):
        reply = _surviving(group.reply)
        if can_rebuild_reply and (is_reply_edited or group.reply_holds_hidden):
            reply = _rebuilt(reply)
        else:
            reply = [line.old for line in group.reply if line.new]
        user = [rebuilt for entry in _surviving(group.user) for rebuilt in _rebuilt([entry])]
        return [*reply, *user, *map(_carried, to_carry)]
    if touches_holder and to_carry:
        return [line.old for line in group.reply + group.user + group.hidden if line.new or not _is_reasoning(line.old)]
    kept = [line.old for line in group.reply if line.new]
    kept += (entry for line in group.user for entry in _user_line(line))
    return kept if touches_holder else kept + [line.old for line in group.hidden]


def _user_line(line: _Line) -> list[Message]:
    if line.new is None:
        return []
    return _rebuilt([line.new]) if line.new is not line.old and fits_a_row(line.new) else [line.old]


def _surviving(lines: list[_Line]) -> list[Message]:
    return [line.new for line in lines if line.new]


def _can_rebuild(reply: list[Message], *, is_last: bool) -> bool:
    # Older reasoning is archived and may go, but a run in progress needs that of its last reply.
    return all(map(fits_a_row, reply)) and not (is_last and any(map(_is_reasoning, reply)))


def _is_reasoning(entry: Message) -> bool:
    return entry["type"] == "assistant" and all(block["type"] in REASONING for block in content_of(entry))


def _frees_enough(hidden: list[_Line]) -> bool:
    changed = [line for line in hidden if line.new is not line.old]
    if any(part.name == NOTICE_TOPIC for line in changed for part in FORMAT.parts(line.old)):
        return True
    return sum(tokens_of(line.old) - (tokens_of(line.new) if line.new else 0) for line in changed) >= _WORTH_A_REBUILD


def _crashes_the_host(entry: Message) -> bool:
    """Version 1 wrote such lines about hooks. Claude Code reads them from a file, but not from a compaction."""
    return entry["type"] == "system" and "subtype" not in entry


def _must_be_carried(entry: Message) -> bool:
    is_made_afresh = attachment_type(entry) in MADE_AFRESH
    return _is_unworded_mode(entry) or (not is_made_afresh and bool(tokens_of(entry)))


def _is_text(entry: Message) -> bool:
    return not (_is_unworded_mode(entry) or any(part.attachments for part in FORMAT.parts(entry)))


def _is_unworded_mode(entry: Message) -> bool:
    """Older versions stored no words for these. Without its exit, the model would think plan mode still on."""
    return attachment_type(entry).startswith(MODES) and not entry.get("rendered")


def _rebuilt(entries: list[Message]) -> list[Message]:
    kinds = {part.kind for entry in entries for part in FORMAT.parts(entry)}
    if kinds == {Kind.EVENT}:
        # The stub of a command's output would else pass for typed text.
        return [_carried(entries[0])]
    content = [block for entry in entries for block in content_of(entry) if block["type"] not in REASONING]
    return [entry_of_row(row_of(entries[0]["type"], content))] if content else []


def _carried(entry: Message) -> Message:
    parts = FORMAT.parts(entry)
    kind, text = parts[0].kind, "\n".join(part.text for part in parts)
    if attachment_type(entry) == "queued_command" and kind is Kind.PROMPT:
        foreign = foreign_text(entry, parts[0])
        return _user_text(text if foreign is None else carried(kind, foreign))
    return _user_text(carried(kind, text))


def _note(note: Message) -> Message:
    return _user_text(note["message"]["content"])


def _user_text(text: str) -> Message:
    return entry_of_row(row_of("user", [{"type": "text", "text": text}]))


def tokens_of(entry: Message) -> int:
    return sum(part.tokens for part in FORMAT.parts(entry) if part.kind is not Kind.BLANK)


def content_of(entry: Message) -> list[dict[str, Any]]:
    return blocks_of(entry["message"]["content"])


def fits_a_row(entry: Message) -> bool:
    """Whether a row can hold all of the line but its reasoning."""
    for block in content_of(entry):
        inner = blocks_of(block.get("content")) if block["type"] == "tool_result" else [block]
        if any(each["type"] not in ("text", "tool_use", *REASONING) for each in inner):
            return False
    return True


def row_of(role: str, content: list[dict[str, Any]]) -> Row:
    return {
        "role": role,
        "text": "\n".join(block["text"] for block in content if block["type"] == "text"),
        "toolUses": [
            {"tool_use_id": block["id"], "tool": block["name"], "input": block["input"]}
            for block in content
            if block["type"] == "tool_use"
        ],
        "toolResults": [
            {
                "tool_use_id": block["tool_use_id"],
                "text": flatten(block.get("content"))[0],
                "isError": bool(block.get("is_error")),
            }
            for block in content
            if block["type"] == "tool_result"
        ],
    }


def entry_of_row(row: Row) -> Message:
    """The line that the host builds. Only one made from a row with a handle has a uuid."""
    results = [
        {
            "type": "tool_result",
            "tool_use_id": each["tool_use_id"],
            "content": each["text"],
            "is_error": each["isError"],
        }
        for each in row["toolResults"]
    ]
    texts = [{"type": "text", "text": row["text"]}] if row["text"] else []
    calls = [
        {"type": "tool_use", "id": each["tool_use_id"], "name": each["tool"], "input": each["input"]}
        for each in row["toolUses"]
    ]
    # Reasoning is shown as an empty reply.
    unseen = [{"type": "redacted_thinking", "data": row.get("handle", "")}] if row["role"] == "assistant" else []
    message = {"role": row["role"], "content": results + texts + calls or unseen}
    origin = {"uuid": row["handle"]} if "handle" in row else {"rowSource": "hook"}
    return {"type": row["role"], "message": message, **origin}
