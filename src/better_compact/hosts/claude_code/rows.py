"""What a live compaction hands the host: a record of the older part, and rows for the last step."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from better_compact.core.history import NOTICE_TOPIC, Kind, Part
from better_compact.core.text import block_tokens
from better_compact.formats import Message, Patches
from better_compact.formats.blocks import blocks_of, flatten
from better_compact.hosts.claude_code import record
from better_compact.hosts.claude_code.format import (
    FORMAT,
    attachment_type,
    carried,
    foreign_text,
    is_prompt,
    marked,
    part_of_piece,
    quoted_in,
    unlabelled,
    uuid_from,
)
from better_compact.hosts.claude_code.record import Piece
from better_compact.hosts.claude_code.tree import results_in

# Carries a plan out in rows, as nearly as the host allows.
#
# - A row that is handed back with its handle stays whole, and so do the hidden lines after it: attachments, skill
#   text, and what the person typed while the agent worked. Without the handle those are lost, unless we carry them.
# - A rebuilt row holds only text, calls and results. Where it would lose a picture, the line stays as it is.
# - A rebuilt call is a reply of its own, and would part the calls beside it from their results. So a reply is rebuilt
#   whole, with all its results.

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


# Rows, which are all that the host's hook is shown of a line, and all that the host can build a line from.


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


# Which lines stay rows, and the record that quotes the rest. It takes the place of the summary in the host's own
# compaction, so the host restores all that it does after one.

ALREADY_IN_VIEW = "(Better Compact has kept this text in the conversation.)"
"""Stands in for a skill or a CLAUDE.md that the host restores a second time."""

PINNED = "[Better Compact] The user pinned "
"""Opens the note that shows the model a pinned ref until the next cut."""

_MEMORY = re.compile(r"(?:<system-reminder>\n)?Contents of .*")
_AFTER_A_COMPACTION = re.compile(r"(?:<system-reminder>\n)?SessionStart:compact hook ")
"""The hook runs again after this one."""
_MOVED = "The user's message here has a picture, and follows this record."


class Handover(NamedTuple):
    record: str
    rows: list[Row]
    standing: list[str]
    """The skills and subfolders' CLAUDE.md files that stay in view."""
    tokens: int
    """Our estimate of the conversation afterwards."""


def hand_over(
    lines: Sequence[Message], listed: Collection[str], restored: Collection[str], patches: Patches
) -> Handover:
    """`listed` names the lines that have a row, and `restored` those that the host will add again."""
    own = {at: [new for new in news if new["uuid"] == lines[at]["uuid"]] for at, news in patches.items()}
    start = _first_row(lines, listed)
    latest = rows_for(lines[start:], listed, {at - start: news for at, news in own.items() if at >= start})
    moved = _latest_picture(lines, listed, own, start)

    pieces, standing, tokens = list[Piece](), dict[str, None](), latest.tokens
    planned = [(at, new) for at, line in enumerate(lines) for new in patches.get(at, (line,))]
    results = {part.call_id: part for _, new in planned for part in FORMAT.parts(new) if part.kind is Kind.RESULT}
    for at, new in planned:
        # A note is quoted wherever it stands: among the rows it would be listed as a prompt.
        is_note = new["uuid"] != lines[at]["uuid"]
        if not is_note and (new["uuid"] in restored or attachment_type(lines[at]) in MADE_AFRESH):
            tokens += tokens_of(new) if at < start else 0
            continue
        standing.update({part.text: None for part in FORMAT.parts(new) if _is_standing(part)})
        if at in moved and not is_note:
            pieces += [Piece(record.MOVED, _MOVED)] if at == moved.start else []
            tokens += tokens_of(lines[at])
        elif at < start or is_note:
            pieces += _pieces(new, results)

    text = record.write(_newest_instructions(pieces))
    pictured = [{"handle": lines[at]["uuid"]} for at in moved[:1]]
    return Handover(text, [*pictured, *latest.rows], list(standing), tokens + block_tokens(text))


def _first_row(lines: Sequence[Message], listed: Collection[str]) -> int:
    """The last reply and all that follows it stay messages.

    That is just what the host itself keeps. It then leaves those lines their ids, so nothing is drawn twice, and a
    prompt among them keeps its code in /rewind.
    """
    rows = [at for at, line in enumerate(lines) if line["uuid"] in listed]
    openings = [at for at in rows if lines[at]["type"] == "assistant" and lines[at - 1]["type"] != "assistant"]
    return (openings or [at for at in rows if is_prompt(lines[at])] or [len(lines)])[-1]


def _latest_picture(lines: Sequence[Message], listed: Collection[str], own: Patches, start: int) -> range:
    """The latest prompt and the hidden lines that go with it, if it has a picture, which no record can hold."""
    at = next((at for at in reversed(range(len(lines))) if is_prompt(lines[at])), start)
    if at >= start or lines[at]["uuid"] not in listed or own.get(at, [lines[at]]) != [lines[at]]:
        return range(0)
    stop = next((later for later in range(at + 1, start) if lines[later]["uuid"] in listed), start)
    return range(at, stop if any(part.attachments for part in FORMAT.parts(lines[at])) else at)


def _newest_instructions(pieces: list[Piece]) -> list[Piece]:
    """The host sends a subfolder's CLAUDE.md again after a restart, as it then stands."""
    topics = [found[0] if (found := _MEMORY.match(piece.text)) else piece.text for piece in pieces]
    last = {topics[at]: at for at, piece in enumerate(pieces) if piece.label == Kind.SYSTEM}
    return [piece for at, piece in enumerate(pieces) if piece.label != Kind.SYSTEM or last[topics[at]] == at]


def _is_standing(part: Part) -> bool:
    return part.kind is Kind.SKILL or (part.kind is Kind.SYSTEM and bool(_MEMORY.match(part.text)))


def _pieces(line: Message, results: Mapping[str, Part]) -> Iterator[Piece]:
    for part in FORMAT.parts(line):
        if part.kind is Kind.CALL:
            yield Piece(record.CALL, json.dumps(part.arguments, ensure_ascii=False), part.name)
            if result := results.get(part.call_id):
                yield Piece(record.ERROR if result.failed else record.RESULT, result.content)
        elif part.kind is Kind.SPEECH:
            yield Piece(record.ASSISTANT, part.content)
        elif part.kind is Kind.PROMPT:
            foreign = foreign_text(line, part)
            yield Piece(record.USER, part.content) if foreign is None else Piece(part.kind.value, foreign)
        elif part.name == NOTICE_TOPIC:
            yield Piece(record.NOTICE, part.content)
        elif part.kind not in (Kind.RESULT, Kind.REASONING, Kind.BLANK) and not _is_spent(part.text):
            yield Piece(part.kind.value, unlabelled(part.content), part.name)


def _is_spent(text: str) -> bool:
    """The notice holds what is pinned from now on."""
    is_restored = text == ALREADY_IN_VIEW or _AFTER_A_COMPACTION.match(text)
    return bool(is_restored or text.startswith("<local-command-caveat>") or PINNED in text[:300])


# Turns an earlier record back into lines. They are for planning, and are never written.


def unquoted(lines: Sequence[Message]) -> list[Message]:
    made: list[Message] = []
    gap = None
    for line in lines:
        pieces = quoted_in(line)
        if pieces is None:
            made.insert(gap if gap is not None and is_prompt(line) else len(made), line)
            gap = None if line["type"] in ("user", "assistant") else gap
            continue
        call = ""
        for number, piece in enumerate(pieces):
            uuid = uuid_from(f"{line['uuid']} {number}")
            if piece.label == record.MOVED:
                gap = len(made)
            else:
                made.append({**_line(piece, uuid, call), "uuid": uuid})
            call = uuid if made and _calls(made[-1]) else ""
    return made


def _line(piece: Piece, uuid: str, call: str) -> Message:
    """`call` is the id of a call that has no result yet."""
    if piece.label == record.ASSISTANT:
        return _entry("assistant", {"type": "text", "text": piece.text})
    if piece.label == record.CALL and (arguments := _arguments(piece.text)) is not None:
        return _entry("assistant", {"type": "tool_use", "id": uuid, "name": piece.name, "input": arguments})
    if piece.label in (record.RESULT, record.ERROR) and call:
        result = {"tool_use_id": call, "content": piece.text, "is_error": piece.label == record.ERROR}
        return _entry("user", {"type": "tool_result", **result})
    part, entry = part_of_piece(piece, 0), _entry("user", {"type": "text", "text": piece.text})
    return marked({**entry, "isMeta": piece.label != record.USER}, kind=part.kind.value, topic=part.name)


def _arguments(text: str) -> dict[str, Any] | None:
    """None for a call that a closed compaction has since made a stub of."""
    try:
        arguments = json.loads(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _calls(line: Message) -> bool:
    return any(part.kind is Kind.CALL for part in FORMAT.parts(line))


def _entry(role: str, block: dict[str, Any]) -> Message:
    return {"type": role, "message": {"role": role, "content": [block]}}
