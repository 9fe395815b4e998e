"""Turns text into the terms that search and relevance compare: its words' stems, without the most common words.

An index holds these terms, so a change to what they are needs a new version of each store's index.
"""

import re
import string
import unicodedata
from collections.abc import Iterator
from itertools import chain

import Stemmer

STEMMER_VERSION: str = Stemmer.version()
_LONGEST_TERM = 12
"""A longer word is found by its start, and then checked in full."""
SHORT_HASH = 7

_COMMON = """a about after all also am an and any are as at be been before being but by can could did do does doing
for from had has have he her here him his how i if in into is it its just me my no nor not of on or our s she should
so some such t than that the their them then there these they this those to too us very was we were what when where
which while who whom whose why will with would you your continue ok okay please thanks yes"""
STOP_WORDS = frozenset(_COMMON.split())
"""The one list of words that tell nothing. It leaves in "up", "down", "off" and "once", which mean much in code."""

_APART = string.punctuation.encode() + bytes([*range(32), 127])
_TO_SPACES = bytes.maketrans(_APART, b" " * len(_APART))
_UUID_TAIL = re.compile(rb"-(?<=[0-9a-fA-F]{8}-)(?:[0-9a-fA-F]{4}-){3}[0-9a-fA-F]{12}")
# Chinese characters, and Hangul, whose particles cling to its words. Pairs of them would outgrow the text.
_SYLLABLES = "\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003134f"
_PARTICLES = frozenset("的了吗呢吧什么哪")
# Thai, Lao, Burmese, Khmer and kana.
_UNSPACED = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff"
_ACCENTS = re.compile("[\u0300-\u036f]")
_RUNS = re.compile(
    rf"([{_SYLLABLES}])|([{_UNSPACED}]+)|((?:[^\W_{_SYLLABLES}{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)"
)
_PARTS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_MOST_PARTS = 8
_HASH = re.compile(f"[0-9a-f]{{{SHORT_HASH},}}")
_MOST_REMEMBERED = 100_000


def terms_in(text: bytes) -> list[str]:
    """In order, and as often as they occur."""
    return list(chain.from_iterable(map(_TERMS.__getitem__, words_in(text))))


def distinct_terms_in(text: bytes) -> set[str]:
    return set(chain.from_iterable(map(_TERMS.__getitem__, set(words_in(text)))))


def words_in(text: bytes) -> list[bytes]:
    # Output that is JSON has its line ends as escapes, whose letter would cling to the next word.
    return _UUID_TAIL.sub(b" ", text.replace(b"\\n", b" ")).translate(_TO_SPACES).split()


def stem(word: str) -> str:
    """What "migrate", "migrated" and "migrations" have in common, by Snowball's English stemmer."""
    # Threads may not share a stemmer, and one without a cache costs next to nothing to make.
    found: str = Stemmer.Stemmer("english", 0).stemWord(word)
    return found[:_LONGEST_TERM]


class _Terms(dict[bytes, tuple[str, ...]]):
    """The terms of each word. Most words recur, and a dictionary is several times faster than `lru_cache`."""

    def __missing__(self, word: bytes) -> tuple[str, ...]:
        text = word.decode("utf-8", "replace")
        terms = tuple(_of_ascii(text) if text.isascii() else _of_unicode(text))
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        if len(word) < 64:
            self[word] = terms
        return terms


_TERMS = _Terms()


def _of_ascii(word: str) -> list[str]:
    """The word, and the parts of an identifier such as `parseHTTPHeader`."""
    lowered = word.lower()
    if lowered in STOP_WORDS:
        return []
    if word.isalpha() and word[1:] == lowered[1:]:
        return [stem(lowered)]
    whole = stem(lowered) if word.isalpha() else lowered[:_LONGEST_TERM]
    if _HASH.fullmatch(lowered):
        # Git shows the same commit by its start, too.
        return [lowered[:SHORT_HASH], whole] if len(word) >= _LONGEST_TERM else [lowered[:SHORT_HASH]]
    parts = _PARTS.findall(word)
    # Base64 falls into many short parts, which mean nothing.
    if not 1 < len(parts) <= _MOST_PARTS:
        return [whole]
    return [whole, *(stem(part) for part in map(str.lower, parts) if len(part) > 1 and part not in STOP_WORDS)]


def _of_unicode(word: str) -> Iterator[str]:
    """A script without spaces gives each syllable, or else each pair of neighbouring letters."""
    plain = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", word)))
    for syllable, unspaced, spaced in _RUNS.findall(plain):
        if syllable:
            yield from {syllable} - _PARTICLES
        elif unspaced:
            yield from (unspaced[at : at + 2] for at in range(len(unspaced) - 1))
        elif spaced.isascii():
            yield from _of_ascii(spaced)
        else:
            # Inflection changes the end of a word in most such languages.
            yield spaced.casefold()[: _LONGEST_TERM // 2]
