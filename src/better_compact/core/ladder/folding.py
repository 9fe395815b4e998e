"""Stages 6 and 7. They replace whole steps with user-role records, and leave the person's words in place."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from better_compact.core.history import Item, Kind, Verb
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.stubs import base_name, failure_lines, last_lines, listed
from better_compact.core.ladder.value import attempt_of
from better_compact.core.plan import Fold, Stage
from better_compact.core.text import one_line, ref_of, to_bytes
from better_compact.core.tokens import block_tokens, estimate_tokens

_RUN_DIGEST_TOKENS = 120
_RUN_DIGEST_SHARE = 25
_ROLLING_DIGEST_TOKENS = 1_000
_ROLLING_DIGEST_SHARE = 25
_HEADING_TOKENS = 30
_PASSING = (Kind.EVENT, Kind.SKILL, Kind.RESULT)

RECORD_LINE = re.compile(r"^\[Archive record of \d+ earlier steps?: (bc:\d{18})\]$", re.MULTILINE)


class _Piece(NamedTuple):
    """What a new fold can take in: a step, a passing user-role item, or an earlier fold."""

    items: Sequence[int]
    tokens: int
    fold: Fold | None = None


def collapse_runs(draft: Draft, kept: Collection[int]) -> None:
    """Stage 6: fold the oldest runs, around the steps that hold anything in `kept`."""
    for run in list(_runs(draft, kept)):
        if draft.excess <= 0:
            return
        pieces = _enough(run, draft.excess + _RUN_DIGEST_TOKENS + _HEADING_TOKENS)
        if len(pieces) > 1 or not pieces[0].fold:
            raw = sum(draft.items[index].tokens for piece in pieces for index in piece.items)
            _fold(draft, pieces, min(_RUN_DIGEST_TOKENS, raw // _RUN_DIGEST_SHARE), Stage.RUNS)


def roll_up(draft: Draft, kept: Collection[int]) -> None:
    """Stage 7: one bounded record for the whole old prefix."""
    if draft.excess <= 0:
        return
    tokens = min(_ROLLING_DIGEST_TOKENS, max(draft.goal.target // _ROLLING_DIGEST_SHARE, 40))
    earlier = [_Piece(fold.items, fold.tokens, fold) for fold in draft.folds if fold.rolling]
    rest = [piece for piece in _pieces(draft, kept) if piece]
    pieces = _enough(earlier + rest, draft.excess + tokens + _HEADING_TOKENS)
    if len(pieces) > len(earlier):
        _fold(draft, pieces, tokens, Stage.ROLLING)


def _enough(pieces: Sequence[_Piece], tokens: int) -> Sequence[_Piece]:
    for count, piece in enumerate(pieces, 1):
        tokens -= piece.tokens
        if tokens <= 0:
            return pieces[:count]
    return pieces


def _fold(draft: Draft, pieces: Sequence[_Piece], tokens: int, stage: Stage) -> None:
    # An absorbed fold is listed by its ref, so that no step is ever listed twice.
    lines = []
    for piece in pieces:
        if piece.fold:
            lines.append(f"{piece.fold.ref} list of {len(piece.items)} items")
        else:
            lines += [listing_line(draft.items[index]) for index in piece.items]
    listing = "\n".join(lines)
    ref = ref_of(to_bytes(listing))
    indexes = tuple(sorted(index for piece in pieces for index in piece.items))
    absorbed = [piece.fold for piece in pieces if piece.fold]
    heading = record_heading([draft.items[index] for index in indexes], ref)
    text = digest(heading, [draft.items[index] for index in indexes if index not in draft.goal.off_topic], tokens)
    fold = Fold(indexes, ref, text, block_tokens(text), stage is Stage.ROLLING)
    draft.fold(fold, absorbed, listing, stage)


def _runs(draft: Draft, kept: Collection[int]) -> Iterator[list[_Piece]]:
    """Stretches with nothing in between that has to stay."""
    run: list[_Piece] = []
    for piece in [*_pieces(draft, kept), None]:
        if piece:
            run.append(piece)
        elif run:
            yield run
            run = []


def _pieces(draft: Draft, kept: Collection[int]) -> Iterator[_Piece | None]:
    """The old history in order, with None for whatever has to stay."""
    starts = {fold.items[0]: fold for fold in draft.folds if not fold.rolling}
    stays = draft.protected.union(kept)
    for index, item in enumerate(draft.items[: draft.tail]):
        if fold := starts.get(index):
            yield _Piece(fold.items, fold.tokens, fold)
        elif index in draft.folded or item.step not in (None, index):
            continue
        elif item.step is not None or item.kind in _PASSING:
            members = draft.history.steps.get(index, [index])
            yield _Piece(members, sum(draft.sizes[at] for at in members)) if stays.isdisjoint(members) else None
        elif draft.sizes[index]:
            yield None


# A bounded account of folded steps, made with no model.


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
    subject = base_name(action.subject) if action.verb in (Verb.READ, Verb.EDIT) else action.subject
    return f"{item.ref} {item.part.name} {one_line(subject, 60)}{' (failed)' if item.failed else ''}"


def _findings(items: Sequence[Item], width: int) -> Iterator[str]:
    calls = [item for item in reversed(items) if item.kind is Kind.CALL]
    done = [call for call in calls if not call.failed]
    changed = dict.fromkeys(base_name(path) for call in done for path in call.action.changes)
    if changed:
        yield f"Changed: {listed(changed, width)}"
    failures = _failures(calls)
    yield from (_failure(call) for call in failures[:1])
    read = dict.fromkeys(base_name(view.path) for call in done for view in call.action.reads)
    if only_read := [name for name in read if name not in changed]:
        yield f"Read: {listed(only_read, width)}"
    test = next((call for call in calls if call.action.verb is Verb.TEST), None)
    if test and test.result and not test.failed:
        outcome = "".join(last_lines(test.result.text, 1))
        yield f"Last test: {_call(test)}, output (data): {one_line(outcome, 80)!r}"
    if said := next((item for item in reversed(items) if item.kind is Kind.SPEECH and item.part.text), None):
        yield f"The assistant last wrote (quoted): {one_line(said.part.text, width)!r}"
    yield from (_failure(call) for call in failures[1:8])
    commands: dict[tuple[str, str], Item] = {}
    for call in done:
        if call.action.verb is Verb.RUN:
            commands.setdefault(attempt_of(call), call)
    if commands:
        yield f"Ran: {listed(map(_call, commands.values()), width // 2)}"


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
    why = "".join(failure_lines(call.body.text, 1))
    return f"Failed: {_call(call)}, output (data): {why!r} {call.ref}"


def _call(call: Item) -> str:
    subject = call.action.subject
    if call.action.verb in (Verb.RUN, Verb.TEST):
        return f"`{one_line(subject, 60)}`"
    return f"{call.part.name} {one_line(base_name(subject), 60)}".strip()
