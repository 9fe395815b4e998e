"""Finds archived content by scanning the transcripts. An index of words would more than double the store."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from better_compact.core.text import from_bytes, one_line
from better_compact.errors import InvalidInput
from better_compact.store import Hit
from better_compact.store.codecs import LISTING, spans

_MOST_WORDS = 32
_SNIPPET = 200
_TYPICAL_LENGTH = 2_000


class _Match(NamedTuple):
    hit: Hit
    closeness: int
    """2 for the exact string, 1 for it in another case, 0 for its words only."""
    counts: tuple[int, ...]
    length: int


def search(transcripts: Iterable[Path], query: str, limit: int) -> list[Hit]:
    """Best first: the exact string, then BM25 over its words, then the newest."""
    query = query.strip()
    if not query:
        raise InvalidInput("There is nothing to search for. Give some words or an exact string.")
    words = list(dict.fromkeys(re.findall(r"\w+", query.lower())))[:_MOST_WORDS]
    matches: dict[str, _Match] = {}
    total = 0
    for kind, ref, text, result_ref, result in _records(transcripts):
        total += 1
        if match := _match(kind, ref, text, result_ref, result, query, words):
            matches[match.hit.ref] = match
    holding = [sum(match.counts[at] > 0 for match in matches.values()) for at in range(len(words))]
    weights = [math.log(1 + (total - count + 0.5) / (count + 0.5)) for count in holding]

    def merit(match: _Match) -> tuple[int, bool, float]:
        damping = 0.3 + 0.9 * match.length / _TYPICAL_LENGTH
        score = sum(weight * count / (count + damping) for weight, count in zip(weights, match.counts, strict=True))
        return match.closeness, all(match.counts), score

    return [match.hit for match in heapq.nlargest(limit, reversed(matches.values()), key=merit)]


def _records(transcripts: Iterable[Path]) -> Iterator[tuple[str, str, str, str, str]]:
    for path in transcripts:
        data = path.read_bytes()
        for span in spans(data):
            if span.kind != LISTING:
                text, result = from_bytes(data[span.start : span.stop]), from_bytes(data[span.result_start : span.stop])
                yield span.kind, span.ref, text, span.result_ref, result


def _match(kind: str, ref: str, text: str, result_ref: str, result: str, query: str, words: list[str]) -> _Match | None:
    lowered = text.lower()
    closeness = 2 if query in text else 1 if query.lower() in lowered else 0
    counts = tuple(lowered.count(word) for word in words)
    # Fewer than half of the words is noise.
    if not closeness and 2 * sum(map(bool, counts)) < max(len(words), 1):
        return None
    needle = (
        query.lower()
        if closeness
        else min((count, word) for count, word in zip(counts, words, strict=True) if count)[1]
    )
    source = one_line(text[: len(text) - len(result)].removesuffix("--- result ---\n"), 80) if result_ref else kind
    if needle in result.lower():
        ref, text = result_ref, result
    at = text.find(query) if query in text else text.lower().find(needle)
    start = max(text.rfind("\n", 0, at) + 1, at - _SNIPPET // 3)
    hit = Hit(ref, one_line(text[start : start + 2 * _SNIPPET], _SNIPPET), source, text.count("\n", 0, at) + 1)
    return _Match(hit, closeness, counts, len(lowered))
