"""The stages that replace whole steps with user-role records. The conversation stays in its place between them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.actions import Verb
from better_compact.core.history import Item, Kind
from better_compact.core.ladder.calls import listed_arguments
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.ranking import Rank, is_own_record
from better_compact.core.ladder.records import Findings, record_text
from better_compact.core.plan import Fold, Stage
from better_compact.core.refs import ref_of
from better_compact.core.text import base_name, one_line, to_bytes
from better_compact.core.tokens import block_tokens

HEADING_TOKENS = 28

_STALE_AFTER_STEPS = 4
_BULKY_CALL = 200
_LARGE_CALL = 120
_WORTH_A_REWRITE = 0.85


class Piece(NamedTuple):
    """What a new fold can take in: a step, a user-role item, or an earlier fold."""

    items: Sequence[int]
    tokens: int
    fold: Fold | None = None


def refresh_records(draft: Draft) -> None:
    """Lines of earlier records expire, whether a plan holds the record or it was written into the history."""
    for fold in list(draft.folds):
        text = _record(draft, fold.text.partition("\n")[0], fold.items, draft.findings)
        if text != fold.text and not markup.holds_conversation(fold.text):
            draft.fold(fold._replace(text=text, tokens=block_tokens(text)), [fold], None, Stage.ROLLING)
    for index in _written_records(draft):
        lines = draft.findings.get(index)
        # Each new form of a record is one more ref on the way to its steps, so a small gain is not worth it.
        if lines and sum(line.tokens for line in lines) + HEADING_TOKENS < draft.sizes[index] * _WORTH_A_REWRITE:
            fold_pieces(draft, [Piece([index], draft.sizes[index])], draft.findings, Stage.RUNS)


def fold_stale_failures(draft: Draft) -> None:
    """A long call that failed, such as a refused edit, tells nothing once the agent has moved on."""
    recent = list(draft.history.steps)[-_STALE_AFTER_STEPS:]
    for piece in list(filter(None, _pieces(draft))):
        calls = [item for item in map(draft.items.__getitem__, piece.items) if item.kind is Kind.CALL]
        is_stale = not piece.fold and calls and piece.items[0] not in recent and all(call.failed for call in calls)
        if draft.excess > 0 and is_stale and sum(call.part.tokens for call in calls) > _BULKY_CALL:
            fold_pieces(draft, [piece], draft.findings, Stage.SUPERSEDED)


def fold_steps(draft: Draft) -> None:
    """Each run of Work becomes a record, oldest first. A run ends at a prompt, a final reply or a step that stays."""
    if draft.excess <= 0:
        return
    draft.target -= draft.goal.summary_room
    before = draft.tokens
    _fold_runs(draft)
    # What a fold will free is an estimate. A few tokens too few must not cost the newest result its middle.
    while draft.target > 0 and draft.excess > 0 and draft.tokens < before:
        before = draft.tokens
        _fold_runs(draft)


def _fold_runs(draft: Draft) -> None:
    for run in list(_runs(draft)):
        taken, freed = [], -HEADING_TOKENS
        for piece in run:
            if freed < draft.excess:
                taken.append(piece)
                quoted = () if piece.fold else (line for index in piece.items for line in draft.findings.get(index, ()))
                freed += HEADING_TOKENS if piece.fold else piece.tokens - sum(line.tokens for line in quoted)
        if draft.excess > 0 and any(not piece.fold for piece in taken):
            fold_pieces(draft, taken, draft.findings, Stage.RUNS)


def fold_large_calls(draft: Draft) -> None:
    """A call is shown whole or not at all, so a long edit or script leaves only with its step."""

    def is_large(piece: Piece) -> bool:
        calls = (item for item in map(draft.items.__getitem__, piece.items) if item.kind is Kind.CALL)
        return not piece.fold and sum(call.part.tokens for call in calls) > _LARGE_CALL

    for run in list(_runs(draft)):
        for are_large, pieces in groupby(run, is_large):
            if are_large and draft.excess > 0:
                fold_pieces(draft, list(pieces), draft.findings, Stage.RUNS)


def roll_up(draft: Draft) -> None:
    """Where records have piled up, the oldest become one."""
    records = [Piece(f.items, f.tokens, f) for f in draft.folds if not (f.rolling or markup.holds_conversation(f.text))]
    records += (Piece([index], draft.sizes[index]) for index in _written_records(draft))
    records.sort(key=lambda piece: piece.items[0])
    expired = [at for at, piece in enumerate(records, 1) if not piece.fold and piece.items[0] not in draft.findings]
    surplus = len(records) - draft.most_records * 3 // 4 if len(records) > draft.most_records else 0
    oldest = [piece for at, piece in enumerate(records, 1) if at <= surplus or at in expired]
    if oldest:
        earlier = [Piece(fold.items, fold.tokens, fold) for fold in draft.folds if fold.rolling]
        fold_pieces(draft, earlier + oldest, draft.findings, Stage.ROLLING)


def fold_pieces(draft: Draft, pieces: Sequence[Piece], findings: Findings, stage: Stage) -> None:
    # An absorbed fold is listed by its ref, so that no step is ever listed twice.
    lines = []
    for piece in pieces:
        if piece.fold:
            lines.append(f"{piece.fold.ref} list of {len(piece.items)} items")
        else:
            lines += [listing_line(draft.original(index)) for index in piece.items]
    listing = "\n".join(lines)
    ref = ref_of(to_bytes(listing))
    indexes = tuple(sorted(index for piece in pieces for index in piece.items))
    items = {index: draft.items[index] for index in indexes}
    steps = sum(
        markup.record_steps(item.part.text) if is_own_record(item) else item.step == at for at, item in items.items()
    )
    heading = markup.record_heading(max(steps, 1), ref, holds_conversation=stage is Stage.CONVERSATION)
    text = heading if stage is Stage.CONVERSATION else _record(draft, heading, indexes, findings)
    fold = Fold(indexes, ref, text, block_tokens(text), stage is Stage.ROLLING)
    draft.fold(fold, [piece.fold for piece in pieces if piece.fold], listing, stage)


def listing_line(item: Item) -> str:
    """One entry in the list that a record's ref recalls."""
    if item.kind is not Kind.CALL:
        return f"{item.ref} {item.kind}: {one_line(item.part.text, 50)}"
    action = item.action
    subject = base_name(action.subject) if action.verb in (Verb.READ, Verb.EDIT) else action.subject
    named = listed_arguments(item) if action.is_act and not action.command else one_line(subject, 60)
    return f"{item.ref} {item.part.name} {named}{' (failed)' if item.failed else ''}"


def _record(draft: Draft, heading: str, indexes: Sequence[int], findings: Findings) -> str:
    # A summary was paid for, and outlasts the lines of its record.
    written = (draft.items[index] for index in reversed(indexes) if is_own_record(draft.items[index]))
    summary = next(filter(None, (markup.summary_in(item.part.text) for item in written)), "")
    return record_text(heading, indexes, findings) + summary


def _written_records(draft: Draft) -> list[int]:
    """Those that an earlier cut wrote into the history. One that holds any of the conversation is never shortened."""
    written = (index for index in draft.old_work(Kind.RECORD, Kind.EVENT) if is_own_record(draft.items[index]))
    return [index for index in written if not markup.holds_persons_words(draft.items[index].part.text)]


def _runs(draft: Draft) -> Iterator[list[Piece]]:
    run: list[Piece] = []
    for piece in [*_pieces(draft), None]:
        if piece:
            run.append(piece)
        elif run:
            yield run
            run = []


def _pieces(draft: Draft) -> Iterator[Piece | None]:
    """The old history in order, with None for whatever ends a run."""
    starts = {fold.items[0]: fold for fold in draft.folds if not fold.rolling}
    for index, item in enumerate(draft.items[: draft.tail]):
        if fold := starts.get(index):
            yield None if markup.holds_conversation(fold.text) else Piece(fold.items, fold.tokens, fold)
        elif index in draft.folded or item.step not in (None, index):
            continue
        elif item.step is not None:
            members = draft.history.steps[index]
            stays = index in draft.ranks.kept_steps or members[-1] >= draft.tail
            yield None if stays else Piece(members, sum(draft.sizes[at] for at in members))
        elif draft.ranks[index] is Rank.CONVERSATION or (draft.sizes[index] and is_own_record(item)):
            yield None
        elif draft.sizes[index] and draft.ranks[index] is Rank.WORK:
            yield Piece([index], draft.sizes[index])
