"""The descriptions of unused skills and agents: the line that stays of each, and which a prompt brings back whole."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import log

from better_compact.core.terms import distinct_terms_in
from better_compact.core.unused import is_among

ELLIPSIS = "…"
_LONGEST_LINE, _LEAST_GAIN = 90, 40
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)[.!?](?=\s)|[。！？\n]")
_RARE_IN, _MOST_BROUGHT = 3, 4


def short_line(description: str) -> str:
    """The first sentence, or its start. A description that is hardly longer stays as it is."""
    text = description.strip()
    end = _SENTENCE_END.search(text, _LONGEST_LINE // 4, _LONGEST_LINE)
    line = text[: end.end()] if end else text[:_LONGEST_LINE].rpartition(" ")[0] or text[:_LONGEST_LINE]
    return f"{' '.join(line.split())} {ELLIPSIS}" if len(text) - len(line) > _LEAST_GAIN else description


def called_for(prompt: str, descriptions: Mapping[str, str], hidden: Collection[str]) -> list[str]:
    """Those of `hidden` that the prompt names, and those that it matches best. All are keys of `descriptions`.

    A word is one sign of a match if few descriptions have it, another if no other does, and another if it is part of
    the name. It takes two signs.
    """
    asked = _terms(prompt)
    shared = {name: asked & _terms(f"{name} {text}") for name, text in descriptions.items()}
    spread = Counter(term for terms in shared.values() for term in terms)

    def signs(name: str) -> int:
        rarity = sum((spread[term] <= _RARE_IN) + (spread[term] == 1) for term in shared[name])
        return rarity + len(asked & _terms(name))

    def score(name: str) -> float:
        return sum(log(1 + len(shared) / spread[term]) for term in sorted(shared[name]))

    words = set(re.findall(r"\w(?:[\w:-]*\w)?", prompt.casefold()))
    named = [name for name in hidden if is_among(name.casefold(), words)]
    matched = sorted((name for name in hidden if name not in named and signs(name) > 1), key=score, reverse=True)
    return named + matched[:_MOST_BROUGHT]


def _terms(text: str) -> set[str]:
    return {term for term in distinct_terms_in(text.encode(errors="replace")) if not term.isdigit()}
