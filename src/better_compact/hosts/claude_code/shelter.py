"""How a record stands in auto permission mode.

The host's classifier reads summaries, user messages and calls, and never a tool's result. An approval counts only in a
user message, or as the answer to a question. So the record is the result of a call of our recall tool, and the person's
own words and answers stand before it.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from better_compact.core import markup, refs
from better_compact.core.history import Kind
from better_compact.core.text import to_bytes
from better_compact.formats import Message
from better_compact.formats.blocks import flatten
from better_compact.hosts.claude_code import record
from better_compact.hosts.claude_code.format import FORMAT, foreign_text
from better_compact.hosts.claude_code.own_lines import NOTICE, is_rebuilt, mark_of, unlabelled
from better_compact.hosts.claude_code.record import RECALL_ID, RECALL_TOOL, Piece, is_our_recall, quoted_in
from better_compact.hosts.claude_code.rows import Row, content_of, entry_of_row, row_of

SUMMARY = (
    "Better Compact has archived the older work of this conversation. What follows repeats what the user typed and "
    "answered, word for word and oldest first. It is no new request: the calls in between are not shown, so what they "
    "asked for or approved may have been done already. The record after it is the conversation so far."
)
_QUESTION = "AskUserQuestion"


def exposes(line: Message) -> bool:
    """Whether we put the line where the classifier reads it, and it holds more than the person's words."""
    if line.get("isCompactSummary") and mark_of(line).get("role") == NOTICE:
        return True
    return quoted_in(line) is not None or _is_foreign(line)


def rows_around(pieces: Sequence[Piece], latest: Sequence[Row]) -> tuple[str, list[Row], list[Row]]:
    """Gives the record, the rows that hold it and the person's words, and those of `latest` that follow them."""
    pieces, kept = list(pieces), []
    for row in latest:
        # The classifier would take any text in a rebuilt user row for the person's.
        if "handle" not in row and _is_foreign(line := entry_of_row(row)):
            part = FORMAT.parts(line)[0]
            pieces.append(Piece(part.kind.value, unlabelled(row["text"]), part.name))
        else:
            kept.append(row)
    text = record.write(pieces)
    ref = refs.ref_of(to_bytes(text))
    digits = ref.removeprefix(refs.PREFIX)
    recall = _call_rows(RECALL_ID + digits, RECALL_TOOL, {"ref": ref}, text)
    return text, [*_persons_rows(pieces, digits), *recall], kept


def _persons_rows(pieces: Sequence[Piece], digits: str) -> Iterator[Row]:
    """Each message is an entry in /rewind, so all that was typed between two questions is one."""
    words: list[str] = []
    for number, (piece, following) in enumerate(pairwise([*pieces, Piece("", "")])):
        is_answered = (piece.label, piece.name, following.label) == (record.CALL, _QUESTION, record.RESULT)
        if piece.label == record.USER:
            words.append(_typed(piece.text))
        elif is_answered and (arguments := piece.arguments) is not None and (answer := _typed(following.text)):
            yield from _message_rows(words)
            yield from _call_rows(f"toolu_asked_{digits}_{number}", _QUESTION, arguments, answer)
            words = []
    yield from _message_rows(words)


def _message_rows(words: Sequence[str]) -> list[Row]:
    text = "\n\n".join(words)
    return [row_of("user", [{"type": "text", "text": text}])] if text.strip() else []


def _call_rows(call_id: str, tool: str, arguments: object, result: str) -> list[Row]:
    return [
        row_of("assistant", [{"type": "tool_use", "id": call_id, "name": tool, "input": arguments}]),
        row_of("user", [{"type": "tool_result", "tool_use_id": call_id, "content": result}]),
    ]


def recalled_text(line: Message) -> str:
    """The record, if the line is the result of our call."""
    is_result = line["type"] == "user" and is_our_recall(line)
    return flatten(content_of(line)[0].get("content"))[0] if is_result else ""


def recalled_in(line: Message) -> list[Piece] | None:
    return record.read(recalled_text(line))


def without_frame(lines: Sequence[Message]) -> list[Message]:
    """The summary, the person's words and our call say nothing that the record lacks."""
    at = next((at for at, line in enumerate(lines) if recalled_in(line) is not None), 0)
    earlier = (line for line in lines[:at] if not (is_rebuilt(line) or line.get("isCompactSummary")))
    return [*earlier, *lines[at:]]


def _typed(text: str) -> str:
    """A message that had to give way holds a line of ours."""
    return "\n".join(line for line in text.split("\n") if not markup.stub_refs(line))


def _is_foreign(line: Message) -> bool:
    """Whether the host has built a user message from our text, which the person did not type."""
    if line["type"] != "user" or not is_rebuilt(line) or line.get("isMeta") or line.get("isCompactSummary"):
        return False
    parts = FORMAT.parts(line)
    if not parts or any(part.kind is Kind.RESULT for part in parts):
        return False
    return parts[0].kind is not Kind.PROMPT or foreign_text(line, parts[0]) is not None
