"""A bounded account of folded steps, made with no model."""

import re
from collections.abc import Iterator, Sequence

from better_compact.history.actions import Verb
from better_compact.history.items import Item
from better_compact.history.parts import Kind
from better_compact.history.text import one_line
from better_compact.history.tokens import estimate_tokens
from better_compact.ladder import excerpts
from better_compact.ladder.failures import attempt_of

RECORD_LINE = re.compile(r"^\[Archive record of \d+ earlier steps?: (bc:\d{18})\]$", re.MULTILINE)


def record_heading(items: Sequence[Item], ref: str) -> str:
    steps = len({item.step for item in items if item.step is not None})
    return f"[Archive record of {steps} earlier step{'' if steps == 1 else 's'}: {ref}]"


def digest(heading: str, items: Sequence[Item], tokens: int) -> str:
    """The heading, then as many of the most telling lines as fit `tokens`."""
    lines = [heading]
    width = max(60, tokens)
    for line in _findings(items, width):
        cost = estimate_tokens(line) + 1
        if cost <= tokens:
            lines.append(line)
            tokens -= cost
        if tokens < 12:
            break
    return "\n".join(lines)


def listing_line(item: Item) -> str:
    """One entry in the list that a record's ref recalls."""
    if item.kind is not Kind.CALL:
        return f"{item.ref} {item.kind}: {one_line(item.part.text, 50)}"
    action = item.action
    subject = excerpts.base_name(action.subject) if action.verb in (Verb.READ, Verb.EDIT) else action.subject
    return f"{item.ref} {item.part.name} {one_line(subject, 60)}{' (failed)' if item.failed else ''}"


def _findings(items: Sequence[Item], width: int) -> Iterator[str]:
    calls = [item for item in reversed(items) if item.kind is Kind.CALL]
    done = [call for call in calls if not call.failed]
    changed = dict.fromkeys(excerpts.base_name(path) for call in done for path in call.action.changes)
    if changed:
        yield f"Changed: {excerpts.listed(changed, width)}"
    failures = _failures(calls)
    yield from (_failure(call) for call in failures[:1])
    read = dict.fromkeys(excerpts.base_name(view.path) for call in done for view in call.action.reads)
    if only_read := [name for name in read if name not in changed]:
        yield f"Read: {excerpts.listed(only_read, width)}"
    test = next((call for call in calls if call.action.verb is Verb.TEST), None)
    if test and test.result and not test.failed:
        outcome = "".join(excerpts.last_lines(test.result.text, 1))
        yield f"Last test: {_call(test)}, output (data): {one_line(outcome, 80)!r}"
    if said := next((item for item in reversed(items) if item.kind is Kind.SPEECH and item.part.text), None):
        yield f"The assistant last wrote (quoted): {one_line(said.part.text, width)!r}"
    yield from (_failure(call) for call in failures[1:8])
    commands: dict[tuple[str, str], Item] = {}
    for call in done:
        if call.action.verb is Verb.RUN:
            commands.setdefault(attempt_of(call), call)
    if commands:
        yield f"Ran: {excerpts.listed(map(_call, commands.values()), width // 2)}"


def _failures(newest_first: Sequence[Item]) -> list[Item]:
    """The last failure of each call, those that no later attempt mended first."""
    mended: dict[tuple[str, str], bool] = {}
    failures: dict[tuple[str, str], Item] = {}
    for call in newest_first:
        key = attempt_of(call)
        mended.setdefault(key, not call.failed)
        if call.failed:
            failures.setdefault(key, call)
    return [failures[key] for key in sorted(failures, key=mended.__getitem__)]


def _failure(call: Item) -> str:
    why = "".join(excerpts.failure_lines(call.body.text, 1))
    return f"Failed: {_call(call)}, output (data): {why!r} {call.ref}"


def _call(call: Item) -> str:
    subject = call.action.subject
    if call.action.verb in (Verb.RUN, Verb.TEST):
        return f"`{one_line(subject, 60)}`"
    return f"{call.part.name} {one_line(excerpts.base_name(subject), 60)}".strip()
