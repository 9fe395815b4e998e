"""Damages JSON in the ways that a fuzzer would."""

import copy

from hypothesis import strategies as st

ODD_VALUES = [None, True, 0, -1, 2**70, 1e308, "", "x", "\ud83d", "\0", "../x", [], [None], [[]], {}, {"type": 1}]
ODD_VALUES += ["user", "assistant", "message", "compacted", [{"type": "text"}], [{"type": "input_text", "text": 1}]]


def mutated(value):
    """A strategy for copies of `value` with a few members deleted, repeated or replaced."""
    return st.randoms(use_true_random=True).map(lambda chance: _mutate(copy.deepcopy(value), chance))


def _mutate(value, chance):
    for _ in range(chance.randint(1, 4)):
        holder, key = chance.choice(list(_places(value)))
        action = chance.random()
        if action < 0.25:
            del holder[key]
        elif action < 0.35 and isinstance(holder, list):
            holder.insert(chance.randrange(len(holder)), copy.deepcopy(holder[key]))
        else:
            holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return value


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
