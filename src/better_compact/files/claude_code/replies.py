"""Parallel calls and their results sit off the chain of parents. The host sends each reply whole, then its results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from better_compact.formats.base import Message


def with_whole_replies(entries: Sequence[Message], chain: list[int], beside: Iterable[int]) -> list[int]:
    siblings, answers = defaultdict[object, list[int]](list), dict[str, int]()
    for at in beside:
        if entries[at]["type"] == "assistant" and (reply := entries[at]["message"].get("id")):
            siblings[reply].append(at)
        answers.update(dict.fromkeys(results_in(entries[at]), at))
    if answers:
        for call in (call for at in chain for call in results_in(entries[at])):
            answers.pop(call, None)

    ordered: list[int] = []
    for reply, said, results, rest in _replies(entries, chain):
        if reply in siblings:
            said = sorted(said + siblings.pop(reply))
        if answers:
            found = {
                answers.pop(call) for at in said for call in _ids_in(entries[at], "tool_use", "id") if call in answers
            }
            results = sorted({*results, *found}) if found else results
        ordered += said + results + rest
    return list(dict.fromkeys(ordered))


def results_in(entry: Message) -> list[str]:
    """The ids of the calls that the line answers."""
    return _ids_in(entry, "tool_result", "tool_use_id") if entry["type"] == "user" else []


def _ids_in(entry: Message, kind: str, key: str) -> list[str]:
    content = entry["message"]["content"]
    blocks = content if type(content) is list else ()
    return [str(block.get(key)) for block in blocks if type(block) is dict and block.get("type") == kind]


def _replies(entries: Sequence[Message], chain: list[int]) -> Iterator[tuple[object, list[int], list[int], list[int]]]:
    """Each reply's id, its lines, its results, and whatever else came before the next."""
    reply, said, results, rest = None, list[int](), list[int](), list[int]()
    is_open = False
    for at in chain:
        entry = entries[at]
        if entry["type"] == "assistant":
            named = entry["message"].get("id")
            if not (is_open and named and named == reply):
                yield reply, said, results, rest
                reply, said, results, rest, is_open = named, [], [], [], True
            said.append(at)
        elif is_open and results_in(entry):
            results.append(at)
        else:
            is_open = is_open and (entry["type"] != "user" or bool(entry.get("isMeta")))
            rest.append(at)
    yield reply, said, results, rest
