"""Rows, which are all that the host's hook is shown of a line, and all that the host can build a line from."""

from typing import Any

from better_compact.formats.base import Message
from better_compact.formats.blocks import blocks_of, flatten

Row = dict[str, Any]
REASONING = ("thinking", "redacted_thinking")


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
