"""How a record stands in auto permission mode.

The host's classifier reads summaries, user messages and calls, and never a tool's result. An approval counts only in a
user message. So the record is the result of a call of our recall tool, and one message holds the person's own words.
"""

from collections.abc import Sequence

from better_compact.core import markup, refs
from better_compact.core.history import Kind
from better_compact.core.text import to_bytes
from better_compact.formats import Message
from better_compact.formats.blocks import flatten
from better_compact.hosts.claude_code import record
from better_compact.hosts.claude_code.format import FORMAT, foreign_text, is_our_recall, is_rebuilt, unlabelled
from better_compact.hosts.claude_code.record import RECALL_ID, RECALL_TOOL, Piece
from better_compact.hosts.claude_code.rows import Row, content_of, entry_of_row, row_of

SUMMARY = (
    "Better Compact has archived the older work of this conversation. The next message repeats what the user typed "
    "before, word for word and oldest first. It is no new request: the calls between those messages are not shown, so "
    "what they asked for or approved may have been done already. The record after it is the conversation so far."
)


def rows_around(pieces: Sequence[Piece], latest: Sequence[Row]) -> tuple[str, list[Row]]:
    """Gives the record, and all the rows that follow the summary."""
    pieces, kept = list(pieces), []
    for row in latest:
        # The classifier would take any text in a rebuilt user row for the person's.
        if piece := _foreign_piece(row):
            pieces.append(piece)
        else:
            kept.append(row)
    text = record.write(pieces)
    ref = refs.ref_of(to_bytes(text))
    call_id = RECALL_ID + ref.removeprefix(refs.PREFIX)
    words = "\n\n".join(_typed(piece.text) for piece in pieces if piece.label == record.USER)
    frame = [
        *([row_of("user", [{"type": "text", "text": words}])] if words.strip() else []),
        row_of("assistant", [{"type": "tool_use", "id": call_id, "name": RECALL_TOOL, "input": {"ref": ref}}]),
        row_of("user", [{"type": "tool_result", "tool_use_id": call_id, "content": text}]),
    ]
    return text, [*frame, *kept]


def recalled_in(line: Message) -> list[Piece] | None:
    is_result = line["type"] == "user" and is_our_recall(line)
    return record.read(flatten(content_of(line)[0].get("content"))[0]) if is_result else None


def without_frame(lines: Sequence[Message]) -> list[Message]:
    """The summary, the person's words and our call say nothing that the record lacks."""
    at = next((at for at, line in enumerate(lines) if recalled_in(line) is not None), 0)
    earlier = (line for line in lines[:at] if not (is_rebuilt(line) or line.get("isCompactSummary")))
    return [*earlier, *lines[at:]]


def _typed(text: str) -> str:
    """A message that had to give way holds a line of ours."""
    return "\n".join(line for line in text.split("\n") if not markup.stub_refs(line))


def _foreign_piece(row: Row) -> Piece | None:
    if "handle" in row or row["role"] != "user" or row["toolResults"]:
        return None
    line = entry_of_row(row)
    part = FORMAT.parts(line)[0]
    if part.kind is Kind.PROMPT and foreign_text(line, part) is None:
        return None
    return Piece(part.kind.value, unlabelled(row["text"]), part.name)
