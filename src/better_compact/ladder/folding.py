"""Stages 6 and 7. They replace whole steps with user-role records, and leave the person's words in place."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from better_compact.history.parts import Kind
from better_compact.history.text import ref_of, to_bytes
from better_compact.history.tokens import block_tokens
from better_compact.ladder.digest import digest, listing_line, record_heading
from better_compact.ladder.draft import Draft
from better_compact.plan.model import Fold, Stage

_RUN_DIGEST_TOKENS = 120
_RUN_DIGEST_SHARE = 25
_ROLLING_DIGEST_TOKENS = 1_000
_ROLLING_DIGEST_SHARE = 25
_HEADING_TOKENS = 30
_PASSING = (Kind.EVENT, Kind.SKILL, Kind.RESULT)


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
