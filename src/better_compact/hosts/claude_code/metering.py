"""Reads and corrects the usage in a session file. The host believes the last one, whatever the file now holds."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from better_compact.core.calibration import Calibration, Metered
from better_compact.core.history import Kind
from better_compact.core.prices import LONG_TTL, SHORT_TTL
from better_compact.formats import Message, without
from better_compact.formats.conversation import Conversation
from better_compact.hosts.claude_code.format import FORMAT
from better_compact.hosts.claude_code.own_lines import MARK, mark_of, marked
from better_compact.hosts.claude_code.usage import last_round

_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def input_tokens(entry: Message) -> int:
    """What the request for this reply held. 0 for any other line."""
    body = entry.get("message") if entry.get("type") == "assistant" else None
    usage = last_round(body.get("usage")) if type(body) is dict else None
    return sum([count for count in map(usage.get, _INPUT) if type(count) is int]) if type(usage) is dict else 0


def cache_ttl(messages: Sequence[Message]) -> float | None:
    """What the latest request asked for, or else what the latest write to the cache got."""
    for entry in filter(input_tokens, reversed(messages)):
        writes = entry["message"]["usage"].get("cache_creation") or {}
        for name, seconds in (("1h", LONG_TTL), ("5m", SHORT_TTL)):
            if entry.get("promptCacheRequested") == name or writes.get(f"ephemeral_{name}_input_tokens"):
                return seconds
    return None


def calibrate(
    conversation: Conversation, stale: Collection[str], fixed: int = 0, *, is_fresh: bool = False
) -> Calibration:
    """`stale` names the lines that a compaction preserved, with the usage of before it.

    `fixed` is the host's own estimate of its system prompt and tools, which no file shows.
    """
    messages = conversation.messages

    def is_metered(at: int) -> bool:
        return bool(input_tokens(messages[at])) and (messages[at]["uuid"] not in stale or MARK in messages[at])

    every = range(len(messages))
    metered = [at for order in (every, every[::-1]) for at in islice(filter(is_metered, order), 1)]
    requests = [Metered(at, input_tokens(messages[at])) for at in metered]
    hidden = mark_of(messages[metered[-1]]).get("hidden") if metered else None
    return Calibration.recorded(conversation.history, requests, fixed=fixed, hidden=hidden, is_fresh=is_fresh)


def corrections(messages: Sequence[Message], tokens: int, hidden: float) -> dict[int, Message]:
    """Put `tokens` on the last reply that has usage, and give one that we corrected before its true figures back."""
    changed = {
        at: _uncorrected(entry) for at, entry in enumerate(messages) if MARK in entry and "usage" in mark_of(entry)
    }
    newest = range(len(messages))[::-1]
    metered = (at for at in newest if _is_reply(messages[at]) and input_tokens(messages[at]))
    for at in list(_through_last_spoken(messages, metered)) or islice((n for n in newest if _is_reply(messages[n])), 1):
        entry = changed.get(at, messages[at])
        changed[at] = marked(with_usage(entry, tokens), usage=entry["message"].get("usage"), hidden=round(hidden))
    return changed


def with_usage(entry: Message, tokens: int) -> Message:
    """As tokens read from the cache, which a cost tracker prices lowest."""
    old = found if type(found := entry["message"].get("usage")) is dict else {}
    usage = {**old, **dict.fromkeys(_INPUT, 0), "cache_read_input_tokens": tokens, "iterations": []}
    if type(old.get("cache_creation")) is dict:
        usage["cache_creation"] = dict.fromkeys(old["cache_creation"], 0)
    if not tokens:
        usage["output_tokens"] = 0
    return {**entry, "message": {**entry["message"], "usage": usage}}


def reported(entry: Message) -> Message:
    """The line with the usage that the provider gave it."""
    return _uncorrected(entry) if "usage" in mark_of(entry) else entry


def _uncorrected(entry: Message) -> Message:
    return {**without(entry, (MARK,)), "message": {**entry["message"], "usage": mark_of(entry)["usage"]}}


def _through_last_spoken(messages: Sequence[Message], newest_first: Iterable[int]) -> Iterator[int]:
    """The host drops a reply that was cut off while thinking, and then believes the one before."""
    for at in newest_first:
        yield at
        if any(part.kind in (Kind.SPEECH, Kind.CALL) for part in FORMAT.parts(messages[at])):
            return


def _is_reply(entry: Message) -> bool:
    return bool(entry["type"] == "assistant" and entry["message"].get("model") != "<synthetic>")
