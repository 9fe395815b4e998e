"""Scores relevance with no model, by the words that a text shares with the task."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

_WORD = re.compile(r"[^\W_]+")
_WORD_PART = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|\d+")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|es|ers?|s|e)$")
_EMPTY = (
    "about add after again all also and any are because been before but can check continue could did does done each "
    "find fix for from get had has have help here how into its just let like look make may more must need not now "
    "okay only other our out please see should some still sure than thank thanks that the their them then there "
    "these they this too try use very want was were what when where which while who why will with would yes you your"
)
_EMPTY_WORDS = frozenset(_EMPTY.split())
_HALF_WAY = 0.6
"""Times the root of the task's weight, this is the weight of shared words that scores 0.5."""


def lexical_scores(task: str, texts: Sequence[str]) -> list[float]:
    """From 0, for no shared word, towards 1. With no telling word in the task, nothing can be ruled out."""
    wanted = _terms(task)
    if not wanted:
        return [1.0] * len(texts)
    shared = [wanted & _terms(text) for text in texts]
    holding = Counter(term for terms in shared for term in terms)
    # A word that is everywhere tells half as much as one that is in a single text.
    weights = {term: 1 - 0.5 * max(holding[term] - 1, 0) / max(len(texts) - 1, 1) for term in wanted}
    half_way = _HALF_WAY * math.sqrt(math.fsum(weights.values()))
    return [1 - 2 ** (-math.fsum(weights[term] for term in terms) / half_way) for terms in shared]


def _terms(text: str) -> set[str]:
    return {term for word in set(_WORD.findall(text)) for term in _terms_in_word(word)}


@lru_cache(maxsize=20_000)
def _terms_in_word(word: str) -> tuple[str, ...]:
    pairs = [run[at : at + 2] for run in _UNSPACED.findall(word) for at in range(len(run) - 1)]
    parts = map(str.casefold, _WORD_PART.findall(word) if word.isascii() or pairs else [word])
    return (*pairs, *(_ENDING.sub("", part) for part in parts if len(part) > 2 and part not in _EMPTY_WORDS))
