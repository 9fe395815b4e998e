"""A rollout holds each tool output whole, and Codex cuts a long one as it replays it.

It does not cut those of a replacement history. So we must, or a compaction could make the context larger.
"""

from better_compact.core.text import to_bytes
from better_compact.formats import Message

_USUAL_TOKENS = 12_000
_BYTES_A_TOKEN = 4


def as_replayed(line: Message) -> Message:
    item = line["payload"]
    if item.get("type") not in ("function_call_output", "custom_tool_call_output"):
        return line
    limit = (line.get("metadata") or {}).get("fallback_token_limit_override") or _USUAL_TOKENS
    output = _cut(item["output"], limit) if isinstance(item["output"], str) else _cut_blocks(item["output"], limit)
    return line if output == item["output"] else {**line, "payload": {**item, "output": output}}


def _cut(text: str, tokens: int) -> str:
    data, room = to_bytes(text), max(tokens, 0) * _BYTES_A_TOKEN
    if len(data) <= room:
        return text
    head, end = (piece.decode(errors="ignore") for piece in (data[: room // 2], data[len(data) - room // 2 :]))
    return f"{head}…{_tokens_in(len(data) - room)} tokens truncated…{end}"


def _cut_blocks(blocks: list[Message], tokens: int) -> list[Message]:
    kept, omitted = [], 0
    for block in blocks:
        if block["type"] != "input_text":
            kept.append(block)
        elif not block["text"]:
            continue
        elif tokens > 0:
            kept.append({**block, "text": _cut(block["text"], tokens)})
            tokens -= _tokens_in(len(to_bytes(block["text"])))
        else:
            omitted += 1
    return [*kept, {"type": "input_text", "text": f"[omitted {omitted} text items ...]"}] if omitted else kept


def _tokens_in(size: int) -> int:
    return -(-size // _BYTES_A_TOKEN)
