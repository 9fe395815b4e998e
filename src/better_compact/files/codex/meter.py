"""Codex believes the last usage that a rollout records, and starts its own compaction if that is high."""

from collections.abc import Sequence

from better_compact.engine.calibration import Calibration
from better_compact.formats.base import Message
from better_compact.formats.codex.items import ITEM_LINE
from better_compact.formats.conversation import Conversation

_MOST_HIDDEN = 40_000
"""Of tool definitions, which no rollout shows."""
_MOST_SCALE = 1.6


def usage_in(line: Message) -> Message | None:
    payload = line.get("payload")
    is_count = line.get("type") == "event_msg" and type(payload) is dict and payload.get("type") == "token_count"
    return line["payload"].get("info") if is_count else None


def with_size(line: Message, tokens: int) -> Message:
    """The running total, which cost trackers add up, stays as it was."""
    info = line["payload"]["info"]
    last = dict.fromkeys(info["last_token_usage"], 0) | {"input_tokens": tokens, "total_tokens": tokens}
    return {**line, "payload": {**line["payload"], "info": {**info, "last_token_usage": last}}}


def calibrate(conversation: Conversation, overhead: int, since_boundary: Sequence[Message]) -> Calibration:
    """The first count tells what is hidden, and the last how dense the model's tokens are. Both may be stale."""
    readings = []
    held = counted = len(conversation.messages) - sum(line.get("type") == ITEM_LINE for line in since_boundary)
    for line in since_boundary:
        if line.get("type") == ITEM_LINE:
            held += 1
            # A count covers the request and its reply, but not the results that were written before it.
            counted = counted if str(line["payload"].get("type")).endswith("_output") else held
        elif (info := usage_in(line)) and (total := info["last_token_usage"].get("total_tokens")):
            readings.append((counted, total))
    if not readings:
        return Calibration()
    (first, first_total), (last, last_total) = readings[0], readings[-1]
    hidden = min(max(first_total - overhead - _tokens_before(conversation, first), 0), _MOST_HIDDEN)
    scale = (last_total - hidden) / max(overhead + _tokens_before(conversation, last), 1)
    return Calibration(min(max(scale, 1.0), _MOST_SCALE), hidden)


def _tokens_before(conversation: Conversation, stop: int) -> int:
    items = [item for item in conversation.history.items if item.place.message < stop]
    return sum(i.part.tokens if i.result_place and i.result_place.message >= stop else i.tokens for i in items)
