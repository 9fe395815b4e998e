"""How a record shows a call. It may leave the call out, but what it shows means what the call meant.

So a command keeps its `cd`, its variables and its line breaks, any other call keeps its arguments, and a gap is marked.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise, takewhile
from typing import Any

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.history import Item
from better_compact.core.ladder.excerpts import GAP
from better_compact.core.patterns import regex
from better_compact.core.refs import without_cut_ref
from better_compact.core.text import one_line

WIDTH, BRIEF = 300, 100
"""About how many characters of a call are shown."""

_LEAST_VALUE = 60
_LONGEST_SCANNED = 20_000
_DATA = regex(
    r"""<<-? ?['"]?(?P<end>\w++)['"]?[^\n]*+\n(?P<document>.*?)\n\t*(?P=end)\b"""
    r"""|"(?!\$\(cat <<)(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>[^']*+)'""",
    re.DOTALL,
)
"""The scripts and messages within a command."""
_NAMED_BY_SUBJECT = (Verb.READ, Verb.EDIT, Verb.DELEGATE, Verb.SKILL, Verb.PLAN)


def shown_call(call: Item, width: int = WIDTH) -> str:
    action, name = call.action, markup.inline(call.part.name, 100)
    if action.command:
        command = _shortened_command(action.command, width)
        remarks = [markup.code(_arguments(action.scope, width))] if action.scope else []
        if action.purpose and (GAP in command or "\n" in command):
            remarks.append(_purpose(call))
        # A server's shell may be on another machine.
        tool = f"{name} " if "__" in name else ""
        return f"{tool}{markup.code(command)}" + (f" ({', '.join(remarks)})" if remarks else "")
    if action.verb in _NAMED_BY_SUBJECT and not action.is_act:
        return f"{name} {markup.inline(action.subject, 200)}".strip()
    return f"{name} {markup.code(_arguments(action.scope, width))}" if action.scope else name


def script_by_purpose(call: Item) -> str:
    """For a line that shows none of the output. It claims no more than the agent did."""
    return f"a script {GAP} ({_purpose(call)})"


def listed_arguments(call: Item) -> str:
    """For the list that a record's ref recalls, which is all that is left of an act that had no room."""
    return one_line(_arguments(call.action.scope, WIDTH // 2), WIDTH)


def differences(calls: Iterable[Item]) -> dict[str, str]:
    """For calls that would be shown alike: by the text of each, the words at which it first departs from the others."""
    texts = sorted({call.part.content for call in calls})
    departs = dict.fromkeys(texts, 0)
    for pair in pairwise(texts):
        shared = sum(1 for _ in takewhile(bool, map(str.__eq__, *pair)))
        departs.update((text, max(departs[text], shared)) for text in pair)
    return {text: text[max(at - 30, 0) : at + _LEAST_VALUE] for text, at in departs.items()} if len(texts) > 1 else {}


def _purpose(call: Item) -> str:
    return markup.quote(markup.SAID, one_line(call.action.purpose, 100))


def _shortened_command(command: str, width: int) -> str:
    """Its scripts and messages lose their middle first, so that the programs and their options stay."""
    command = command.strip()
    # A line of options is worth more than as much of a script.
    if len(command) <= (width if "\n" in command else max(width, WIDTH)):
        return command
    command = _ends(command, _LONGEST_SCANNED)
    spans = [found.span(found.lastindex or 0) for found in _DATA.finditer(command)]
    spans = [(start, stop) for start, stop in spans if stop - start > _LEAST_VALUE]
    rest = len(command) - sum(stop - start for start, stop in spans)
    share = max((width - rest) // max(len(spans), 1), min(_LEAST_VALUE, width // 3))
    for start, stop in reversed(spans):
        command = command[:start] + _ends(command[start:stop], share) + command[stop:]
    return _ends(command, width + WIDTH // 2)


def _arguments(arguments: Mapping[str, Any], width: int) -> str:
    """Every argument has its name. The short ones, which mostly say whom or what the call concerns, are whole."""
    values = {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in arguments.items()}
    for position, key in enumerate(sorted(values, key=lambda key: len(values[key]))):
        values[key] = _ends(values[key], max(width // (len(values) - position), _LEAST_VALUE))
        width -= len(values[key])
    return _ends(", ".join(f"{key}={value}" for key, value in values.items()), 4 * WIDTH)


def _ends(text: str, width: int) -> str:
    if len(text) <= width + len(GAP):
        return text
    if width < _LEAST_VALUE:
        return f"{without_cut_ref(text[:width])}{GAP}"
    return f"{without_cut_ref(text[: width * 2 // 3])}{GAP}{text[-(width // 3) :]}"
