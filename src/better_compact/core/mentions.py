"""Finds the texts that a person's instructions, such as "keep the details of the auth refactor", are about."""

import re
from collections import defaultdict
from collections.abc import Mapping
from math import log

from better_compact.core.terms import STOP_WORDS

_WORD = re.compile(r"\w[\w./-]{2,}\w|\w{3}")
_START_OF_A_WORD = r"(?:(?<![A-Za-z])|(?![a-z]))"
"""Or of a part of an identifier, so that "tar" is in `readTarFile` and not in "start"."""
_FEW = 3


def most_about(instructions: str, texts: Mapping[int, str]) -> list[int]:
    """The keys of those texts, best first, and of equals the highest first.

    The texts themselves tell a subject from a word such as "keep": they repeat the one, and use the other in passing.
    A single mention counts only of a word that few of them have.
    """
    lowered, scores = {key: text.lower() for key, text in texts.items()}, defaultdict[int, float](float)
    for word in sorted(set(_WORD.findall(instructions.lower())) - STOP_WORDS):
        mention = re.compile(f"{_START_OF_A_WORD}(?i:{re.escape(word)})")
        counts = {key: len(mention.findall(texts[key])) for key, text in lowered.items() if word in text}
        least = 1 if sum(map(bool, counts.values())) <= _FEW else 2
        for key, count in counts.items():
            if count >= least:
                scores[key] += log(1 + count)
    return sorted(scores, key=lambda key: (scores[key], key), reverse=True)
