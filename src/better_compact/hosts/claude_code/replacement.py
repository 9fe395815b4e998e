"""What a live compaction hands the host: a record of the older part, and rows for the last step.

The record takes the place of the summary in the host's own compaction, so the host restores all that it does after one.
The next compaction turns the record back into lines.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from better_compact.core.history import Kind, Part
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.tokens import block_tokens
from better_compact.formats import Message, Patches
from better_compact.hosts.claude_code import record, shelter
from better_compact.hosts.claude_code.attachments import attachment_type
from better_compact.hosts.claude_code.format import FORMAT, foreign_text, is_our_command, is_prompt
from better_compact.hosts.claude_code.own_lines import marked, unlabelled, uuid_from
from better_compact.hosts.claude_code.record import PINNED, Piece, part_of_piece, quoted_in
from better_compact.hosts.claude_code.rows import MADE_AFRESH, Row, entry_of_row, rows_for, tokens_of

ALREADY_IN_VIEW = "(Better Compact has kept this text in the conversation.)"
"""Stands in for a skill or a CLAUDE.md that the host restores a second time."""

_MEMORY = re.compile(r"(?:<system-reminder>\n)?Contents of .*")
_AFTER_A_COMPACTION = re.compile(r"(?:<system-reminder>\n)?SessionStart:compact hook ")
"""The hook runs again after this one."""
_NOT_SHOWN = "an attachment of the user's, which its ref recalls"
_MOVED = "The user's message here has a picture, and follows this record."


class Replacement(NamedTuple):
    summary: str
    rows: list[Row]
    standing: list[str]
    """The skills and subfolders' CLAUDE.md files that stay in view."""
    tokens: int
    """Our estimate of the conversation afterwards."""
    recalled: str = ""
    """The record, where a row holds it as the result of a recall. It must be archived."""


def replacement_for(
    lines: Sequence[Message],
    listed: Collection[str],
    restored: Collection[str],
    patches: Patches,
    *,
    sheltered: bool = False,
) -> Replacement:
    """`listed` names the lines that have a row, and `restored` those that the host will add again."""
    own = {at: [new for new in news if new["uuid"] == lines[at]["uuid"]] for at, news in patches.items()}
    if sheltered:
        # A line that stays would stay in the classifier's view.
        exposed = max((at for at, line in enumerate(lines) if shelter.exposes(line)), default=-1)
        listed = {line["uuid"] for line in lines[exposed + 1 :]}.intersection(listed)
    start = _first_row(lines, listed)
    latest = rows_for(lines[start:], listed, {at - start: news for at, news in own.items() if at >= start})
    moved = _latest_picture(lines, listed, own, start)

    pieces, standing, tokens = list[Piece](), dict[str, None](), latest.tokens
    added_again = dict[str, int]()
    planned = [(at, new) for at, line in enumerate(lines) for new in patches.get(at, (line,))]
    results = {part.call_id: part for _, new in planned for part in FORMAT.parts(new) if part.kind is Kind.RESULT}
    for at, new in planned:
        # A note is quoted wherever it stands: among the rows it would be listed as a prompt.
        is_note = new["uuid"] != lines[at]["uuid"]
        if not is_note and (new["uuid"] in restored or attachment_type(lines[at]) in MADE_AFRESH):
            # An undo spans several compactions, each of which added the same again.
            added_again["".join(part.text for part in FORMAT.parts(new))] = tokens_of(new) if at < start else 0
            continue
        standing.update({part.text: None for part in FORMAT.parts(new) if _is_standing(part)})
        if at in moved and not is_note:
            pieces += [Piece(record.MOVED, _MOVED)] if at == moved.start else []
            tokens += tokens_of(lines[at])
        elif at < start or is_note:
            # A new notice holds what is pinned from now on.
            pieces += (piece for piece in _pieces(new, results) if not (patches and _shows_a_pin(piece)))

    tokens += sum(added_again.values())
    pieces, rows = _newest_instructions(pieces), [*({"handle": lines[at]["uuid"]} for at in moved[:1]), *latest.rows]
    if not sheltered:
        text = record.write(pieces)
        return Replacement(text, rows, list(standing), tokens + block_tokens(text))
    text, frame, rows = shelter.rows_around(pieces, rows)
    tokens += block_tokens(shelter.SUMMARY) + sum(tokens_of(entry_of_row(row)) for row in frame)
    return Replacement(shelter.SUMMARY, [*frame, *rows], list(standing), tokens, text)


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
    for part in () if is_our_command(line) else FORMAT.parts(line):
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
            # A record holds only a picture's ref. With a name, the next cut knows it for an attachment.
            name = part.name or (_NOT_SHOWN if part.kind is Kind.EVENT and part.attachments else "")
            yield Piece(part.kind.value, unlabelled(part.content), name)


def _is_spent(text: str) -> bool:
    is_restored = text == ALREADY_IN_VIEW or _AFTER_A_COMPACTION.match(text)
    return bool(is_restored or text.startswith("<local-command-caveat>"))


def _shows_a_pin(piece: Piece) -> bool:
    return piece.label in (Kind.SYSTEM, Kind.EVENT, Kind.REMINDER) and PINNED in piece.text[:300]


def unquoted(lines: Sequence[Message]) -> list[Message]:
    """Turns an earlier record back into lines. They are for planning, and are never written."""
    made: list[Message] = []
    gap = None
    for line in shelter.without_frame(lines):
        pieces = quoted_in(line) or shelter.recalled_in(line)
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
    if piece.label == record.CALL and (arguments := piece.arguments) is not None:
        return _entry("assistant", {"type": "tool_use", "id": uuid, "name": piece.name, "input": arguments})
    if piece.label in (record.RESULT, record.ERROR) and call:
        result = {"tool_use_id": call, "content": piece.text, "is_error": piece.label == record.ERROR}
        return _entry("user", {"type": "tool_result", **result})
    part, entry = part_of_piece(piece, 0), _entry("user", {"type": "text", "text": piece.text})
    return marked({**entry, "isMeta": piece.label != record.USER}, kind=part.kind.value, topic=part.name)


def _calls(line: Message) -> bool:
    return any(part.kind is Kind.CALL for part in FORMAT.parts(line))


def _entry(role: str, block: dict[str, Any]) -> Message:
    return {"type": role, "message": {"role": role, "content": [block]}}
