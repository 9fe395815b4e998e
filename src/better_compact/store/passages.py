"""Cuts a record into the passages that are indexed. A change to them needs a new version of each store's index."""

from collections.abc import Iterator
from itertools import filterfalse

from better_compact.core.terms import SHORT_HASH, distinct_terms_in

PASSAGE_BYTES = 800
PASSAGE_BITS = 8
"""The number of a passage within its record fits in these. A very long record has longer passages."""
_BYTES_FOR_A_NUMBER = 20


def passages(text: bytes) -> Iterator[tuple[int, int]]:
    """The start and stop of each. They end with a line where they can, else with a word, else with a character."""
    start, size = 0, max(PASSAGE_BYTES, (len(text) >> PASSAGE_BITS) + 1)
    while start < len(text):
        stop = start + size
        if stop + size // 2 >= len(text):
            stop = len(text)
        elif after := text.find(b"\n", stop, stop + size) + 1 or text.find(b" ", stop, stop + size) + 1:
            stop = after
        else:
            while stop < len(text) and text[stop] & 0xC0 == 0x80:
                stop += 1
        yield start, stop
        start = stop


def indexed_terms_in(passage: bytes) -> set[str]:
    """A table of numbers would take more room in an index than as text, so only some of them are kept."""
    terms, room = distinct_terms_in(passage), max(len(passage), PASSAGE_BYTES) // _BYTES_FOR_A_NUMBER + 2
    numbers = [term for term in filterfalse(str.isalpha, terms) if term.isascii()]
    if len(numbers) > room:
        terms.difference_update(sorted(numbers, key=lambda term: (abs(len(term) - SHORT_HASH), term))[room:])
    return terms
