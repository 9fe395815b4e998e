"""Cuts text to what a side model can read at once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from better_compact.core.tokens import estimate_tokens
from better_compact.summaries.exchange import Effort

_LONGEST_INPUT = 60_000
"""Summaries of more than this lose the middle, whatever the window."""
_LONGEST_TASK = 1_500
_INSTRUCTIONS = 300
_SAFE_SHARE = 0.65
"""Other tokenizers count up to half as much again as our estimate."""
_REASONING: dict[Effort, int] = {"high": 8_000, "max": 16_000}
_USUAL_REASONING = 4_000


class Limits(NamedTuple):
    """In tokens, for one request."""

    summary: int
    reply: int
    task: int
    input: int


def limits_for(window: int, summary: int, effort: Effort) -> Limits:
    summary, task = min(summary, window // 12), min(_LONGEST_TASK, window // 16)
    reply = min(2 * summary + _REASONING.get(effort, _USUAL_REASONING), window // 4)
    return Limits(summary, reply, task, min(int((window - reply) * _SAFE_SHARE) - _INSTRUCTIONS - task, _LONGEST_INPUT))


def packed(texts: Iterable[str], tokens: int) -> list[list[str]]:
    """All of the texts in order, in batches of at most `tokens`. Only one that is too large alone is cut."""
    batches: list[list[str]] = []
    room = 0
    for text in texts:
        for piece, size in _pieces(text, tokens):
            if size > room or not batches:
                batches.append([])
                room = tokens
            batches[-1].append(piece)
            room -= size + 2
    return batches


def ends_of(text: str, tokens: int) -> str:
    """The text, or its opening and its end."""
    while (size := estimate_tokens(text)) > tokens and len(text) > 20:
        keep = max(len(text) * tokens * 9 // (size * 20) - 4, 1)
        text = f"{text[:keep]}\n[…]\n{text[-keep:]}"
    return text


def _pieces(text: str, tokens: int) -> Iterator[tuple[str, int]]:
    size = estimate_tokens(text)
    if size <= tokens:
        yield text, size
        return
    width, start = max(len(text) * tokens * 9 // (size * 10), 1), 0
    while start < len(text):
        stop = start + width
        if stop < len(text):
            stop = text.rfind("\n", start + width // 2, stop) + 1 or stop
        yield from _pieces(text[start:stop], tokens)
        start = stop
