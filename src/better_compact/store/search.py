"""All of a search that needs no database: what is indexed, what matches, and in which order.

A store numbers the records that are `Entry.is_searchable` in order, indexes their `terms_of`, and gives `find` a
`Index`. The index only says which passages have a term. The likeliest are then read and ranked.
"""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple, Protocol

from better_compact.core.history import Kind
from better_compact.core.terms import distinct_terms_in, terms_in, words_in
from better_compact.core.text import from_bytes, to_bytes
from better_compact.errors import InvalidInput
from better_compact.store import Hits, Query
from better_compact.store.entries import NARRATION, Call, Entry, hit_of
from better_compact.store.passages import PASSAGE_BITS, PASSAGE_BYTES, indexed_terms_in, passages

_MOST_TERMS = 32
_READ, _READ_IF_CAPPED = 80, 30
"""Passages that are ranked by their text. The rest keep the index's order."""
_READ_OF_ONE_RECORD = 3
_LEAST_SHARE = 0.3
"""Of the best passage's weight. What has less is no match."""

_SATURATION, _LENGTH_EFFECT = 1.5, 0.3
"""BM25's k1 and b. Passages are of one size but for short records, which are no likelier to hold an answer."""
_COVERAGE = 0.6
"""The bonus for each term that is there at all, however common, as a share of an average term's weight."""
_NEIGHBOURS = 0.3
"""The bonus for two terms that stand side by side, as they do in the query."""
_SAME_FORM = 0.5
"""The bonus for a word in the very form that was asked for. A stem does not tell "generator" from "generate"."""
_KIN, _KIN_LETTERS = 0.5, 4
"""How often a term counts as found where only a longer or shorter one is, as "bench" is for "benchmark"."""
_CONTEXT, _CONTEXT_RECORDS = 0.2, 3
"""The share that a record gets of the best score nearby. An output seldom repeats the words that led to it."""
_REPETITION = 0.5
"""The share of its score that a hit loses for saying just what a better one says."""

# What a session found out is asked for more often than the files that it had open, which can also be read again.
_KIND_WEIGHTS: dict[str, float] = {NARRATION: 1.15, Kind.REASONING: 0.75, Kind.SKILL: 0.75, Kind.REMINDER: 0.75}
_SAID, _SAID_AND_IN_VIEW = 1.15, 0.8
_FAILED = 1.15
_TOOL_WEIGHTS = (
    (re.compile("(?i)todo|task.?(?:create|update|list)|update.?plan"), 0.7),
    (re.compile("(?i)read|view|edit|write|patch|grep|glob|^ls$|^find$"), 0.95),
    (re.compile("(?i)task|agent"), 1.1),
)


class Postings(NamedTuple):
    passages: Mapping[str, Collection[int]]
    """For each term, the passages that have it. One is its record's number << PASSAGE_BITS, plus its own."""
    counts: Mapping[str, int]
    """For each term, how many passages have it. More than are listed where a wide search has left some out."""


class Index(Protocol):
    """The transcripts that one search covers."""

    def size(self) -> int:
        """The number of passages."""

    def postings(self, terms: Sequence[str], records: Collection[int] | None) -> Postings:
        """Passages outside `records`, where those are given, may be left out."""

    def calls(self, query: Query) -> Iterable[tuple[int, Call]]:
        """At least those that pass its filters, each with its record's number."""

    def containing(self, text: str, likely: Sequence[int]) -> Collection[int]:
        """The records that hold `text` in any case. The `likely` ones have all of its terms, and come newest first."""

    def refs(self, records: Collection[int]) -> Mapping[int, Hashable]:
        """Anything that is equal for records with the same ref."""

    def entry(self, record: int) -> Entry | None:
        """None for one that is damaged or gone."""


def terms_of(entry: Entry, call: Call) -> Iterator[set[str]]:
    """Of each passage. What the tool was given counts for all that it returned."""
    shared = distinct_terms_in(call.label)
    return (indexed_terms_in(entry.data[start:stop]) | shared for start, stop in passages(entry.data))


def find(index: Index, query: Query, limit: int) -> Hits:
    """Best first: the exact string, then BM25 over its words, then the newest."""
    text = query.text.strip()
    if not (text or query.file or query.tool):
        raise InvalidInput("There is nothing to search for. Give some words or an exact string.")
    admitted = {n for n, call in index.calls(query) if call.passes(query)} if query.file or query.tool else None
    sequence = terms_in(to_bytes(text))
    terms = list(dict.fromkeys(sequence))[:_MOST_TERMS]
    postings, size = index.postings(terms, admitted), index.size()
    weights = {term: _rarity(count or size // 50, size) for term, count in postings.counts.items()}
    matches, complete = _matches(postings, weights, admitted, _least_terms(text, terms))
    exact = set(index.containing(text, complete)) if text else admitted or set()
    exact = exact if admitted is None else exact & admitted

    # The index's order, with each ref once.
    records = [record for record in matches if record in exact]
    records += [*sorted(exact - matches.keys(), reverse=True), *(record for record in matches if record not in exact)]
    first: dict[Hashable, int] = {}
    refs = index.refs(records)
    for record in records:
        first.setdefault(refs[record], record)

    words = list(dict.fromkeys(words_in(to_bytes(text).lower())))[:_MOST_TERMS]
    hits, ranker = Hits(), _Ranker(text, words, weights, set(pairwise(sequence)), query.sees_conversation)
    hits.total = len(first)
    hits.capped = any(len(postings.passages[term]) < count for term, count in postings.counts.items())
    read = (_Match(n, entry, matches.get(n, [0])) for n in first.values() if (entry := index.entry(n)))
    shown = set[str]()
    for entry, passage in ranker.order(read, _READ_IF_CAPPED if hits.capped else _READ):
        if len(hits) >= limit:
            return hits
        # Two calls may have had the same result.
        if (hit := hit_of(entry, text, weights, passage)).ref not in shown:
            shown.add(hit.ref)
            hits.append(hit)
    hits.total = len(hits)
    return hits


def _least_terms(text: str, terms: Sequence[str]) -> float:
    """A few parts of a path or an identifier are not it, and neither is one character of a Chinese word."""
    if text.isascii():
        return len(terms) / 2 if len(text.split()) == 1 else 1
    return min(sum(map(_is_syllable, terms)), 2)


def _is_syllable(term: str) -> bool:
    return len(term) == 1 and not term.isascii()


def _rarity(count: int, size: int) -> float:
    return math.log(1 + (size - count + 0.5) / (count + 0.5))


def _matches(
    postings: Postings, weights: Mapping[str, float], admitted: Collection[int] | None, least_count: float
) -> tuple[dict[int, list[int]], list[int]]:
    """The matching records with their best passages, best first. Then those with every term in one passage."""
    scores, counts = defaultdict[int, float](float), Counter[int]()
    for term, found in postings.passages.items():
        kept = found if admitted is None else [passage for passage in found if passage >> PASSAGE_BITS in admitted]
        counts.update(kept)
        weight = weights[term]
        for passage in kept:
            scores[passage] += weight
    least_score = _LEAST_SHARE * max(scores.values(), default=0)
    matches: dict[int, list[int]] = {}
    for score, passage in sorted(zip(scores.values(), scores, strict=True), reverse=True):
        if score < least_score:
            break
        if counts[passage] >= least_count:
            record, number = divmod(passage, 1 << PASSAGE_BITS)
            matches.setdefault(record, []).append(number)
    complete = {passage >> PASSAGE_BITS for passage, count in counts.items() if count == len(weights)}
    return matches, sorted(complete, reverse=True)


class _Match(NamedTuple):
    record: int
    entry: Entry
    passages: list[int]


class _Ranked(NamedTuple):
    closeness: int
    """2 for the exact string, 1 for it in another case, 0 for its words only."""
    score: float
    weight: float
    """Of its kind of content."""
    entry: Entry
    passage: int
    terms: set[str]


class _Ranker(NamedTuple):
    text: str
    words: Sequence[bytes]
    weights: Mapping[str, float]
    neighbours: set[tuple[str, str]]
    sees_conversation: bool

    def order(self, matches: Iterator[_Match], to_rank: int) -> Iterator[tuple[Entry, int]]:
        """Each record with its best passage. The order does not depend on how many are taken, so pages agree."""
        ranked, left = dict[int, _Ranked](), to_rank if self.text else 0
        while left > 0 and (match := next(matches, None)):
            ranked[match.record] = self._rank(match.entry, match.passages[:_READ_OF_ONE_RECORD])
            left -= len(match.passages[:_READ_OF_ONE_RECORD])

        def merit(record: int) -> float:
            around = range(record - _CONTEXT_RECORDS, record + _CONTEXT_RECORDS + 1)
            context = max((ranked[near].score for near in around if near != record and near in ranked), default=0)
            own = ranked[record]
            return (own.score + (0 if own.closeness else _CONTEXT * context)) * own.weight

        merits = {record: merit(record) for record in ranked}
        yield from ((each.entry, each.passage) for each in _diversified(ranked, merits))
        yield from ((match.entry, match.passages[0]) for match in matches)

    def _rank(self, entry: Entry, numbers: list[int]) -> _Ranked:
        bounds, call = list(islice(passages(entry.data), max(numbers) + 1)), entry.call()
        shared = terms_in(call.label)
        scored = []
        for number in numbers:
            start, stop = bounds[number]
            terms = terms_in(entry.data[start:stop]) + (shared if number or call.failed else [])
            score = self._score(terms, stop - start) + _SAME_FORM * self._weight_as_asked(entry.data[start:stop])
            scored.append((score, -number, terms))
        score, number, terms = max(scored)
        whole = from_bytes(entry.data)
        closeness = 2 if self.text in whole else 1 if self.text.lower() in whole.lower() else 0
        weight = _weight_of(entry.kind, call.tool, self.sees_conversation) * (_FAILED if call.failed else 1)
        return _Ranked(closeness, score, weight, entry, -number, set(terms))

    def _weight_as_asked(self, passage: bytes) -> float:
        lowered = passage.lower()
        found = (terms_in(word) for word in self.words if word in lowered)
        return sum(max((self.weights.get(term, 0) for term in terms), default=0) for terms in found)

    def _score(self, terms: list[str], length: int) -> float:
        weights = self.weights
        counts: dict[str, float] = dict(Counter(filter(weights.__contains__, terms)))
        score = 0.0
        if len(counts) > 1:
            side_by_side = self.neighbours.intersection([*pairwise(terms), *pairwise(reversed(terms))])
            for pair in sorted(side_by_side):
                # Two syllables side by side are likely a word.
                score += (2 if _is_syllable(pair[0]) else _NEIGHBOURS) * min(weights.get(term, 0) for term in pair)
        spaced = f" {' '.join(terms)} "
        for term in weights.keys() - counts.keys():
            if len(term) >= _KIN_LETTERS and term.isalpha() and f" {term[:_KIN_LETTERS]}" in spaced:
                shorter = (f" {term[:size]} " for size in range(_KIN_LETTERS, len(term)))
                counts[term] = _KIN * any(kin in spaced for kin in (f" {term}", *shorter))
        score += _COVERAGE * sum(weights.values()) * sum(map(bool, counts.values())) / max(len(weights), 1)
        damping = _SATURATION * (1 - _LENGTH_EFFECT + _LENGTH_EFFECT * length / PASSAGE_BYTES)
        return score + sum(weights[term] * n * (_SATURATION + 1) / (n + damping) for term, n in sorted(counts.items()))


@lru_cache(256)
def _weight_of(kind: str, tool: str, sees_conversation: bool) -> float:
    if kind in (Kind.PROMPT, Kind.SPEECH):
        return _SAID_AND_IN_VIEW if sees_conversation else _SAID
    return next((weight for pattern, weight in _TOOL_WEIGHTS if pattern.search(tool)), _KIND_WEIGHTS.get(kind, 1))


def _diversified(ranked: Mapping[int, _Ranked], merits: Mapping[int, float]) -> Iterator[_Ranked]:
    """By maximal marginal relevance, so that neither five reads of a file nor five runs of a command take five places.

    What only resembles a better hit loses a little, since the answer may be in the one line that differs.
    """

    def place(record: int) -> tuple[int, float, int]:
        likeness = max((_likeness(ranked[record].terms, other) for other in shown), default=0)
        return -ranked[record].closeness, -merits[record] * (1 - _REPETITION * likeness), -record

    shown: list[set[str]] = []
    waiting = sorted(map(place, ranked))
    while waiting:
        # A place only ever worsens, so one that has not changed since it was queued is the best.
        record = -waiting[0][-1]
        if (now := place(record)) == waiting[0]:
            heapq.heappop(waiting)
            shown.append(ranked[record].terms)
            yield ranked[record]
        else:
            heapq.heapreplace(waiting, now)


def _likeness(terms: set[str], other: set[str]) -> float:
    shared = len(terms & other)
    return shared / max(len(terms) + len(other) - shared, 1)
