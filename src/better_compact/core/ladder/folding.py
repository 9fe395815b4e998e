"""The stages that replace whole steps with user-role records. The conversation stays in its place between them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from better_compact.core.history import Item, Kind, Verb
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.findings import PERSON_SAID, Findings, record_text
from better_compact.core.ladder.ranks import Rank, is_own_record
from better_compact.core.ladder.summarized import summary_in
from better_compact.core.plan import Fold, Stage
from better_compact.core.text import base_name, one_line, ref_of, to_bytes
from better_compact.core.tokens import block_tokens

HEADING_TOKENS = 28

_STALE_AFTER_STEPS = 4
_BULKY_CALL = 200


class Piece(NamedTuple):
    """What a new fold can take in: a step, a user-role item, or an earlier fold."""

    items: Sequence[int]
    tokens: int
    fold: Fold | None = None


def refresh_records(draft: Draft, findings: Findings) -> None:
    """Lines of earlier records expire."""
    for fold in list(draft.folds):
        text = record_text(fold.text.partition("\n")[0], fold.items, _quotable(draft, fold.items, findings))
        if text != fold.text and not holds_conversation(draft, fold):
            draft.fold(fold._replace(text=text, tokens=block_tokens(text)), [fold], None, Stage.ROLLING)


def fold_stale_failures(draft: Draft, findings: Findings) -> None:
    """A long call that failed, such as a refused edit, tells nothing once the agent has moved on."""
    recent = list(draft.history.steps)[-_STALE_AFTER_STEPS:]
    for piece in list(filter(None, _pieces(draft))) if draft.goal.may_fold and not draft.goal.drops_all_work else ():
        calls = [item for item in map(draft.items.__getitem__, piece.items) if item.kind is Kind.CALL]
        is_stale = not piece.fold and calls and piece.items[0] not in recent and all(call.failed for call in calls)
        if draft.excess > 0 and is_stale and sum(call.part.tokens for call in calls) > _BULKY_CALL:
            fold_pieces(draft, [piece], findings, Stage.SUPERSEDED)


def fold_steps(draft: Draft, findings: Findings) -> None:
    """Each run of Work becomes a record, oldest first. A run ends at a prompt, a final reply or a step that stays."""
    if not (draft.goal.may_fold and draft.excess > 0):
        return
    draft.target -= draft.goal.summary_room
    for run in list(_runs(draft)):
        taken, freed = [], -HEADING_TOKENS
        for piece in run:
            if freed < draft.excess:
                taken.append(piece)
                quoted = () if piece.fold else (line for index in piece.items for line in findings.get(index, ()))
                freed += HEADING_TOKENS if piece.fold else piece.tokens - sum(line.tokens for line in quoted)
        if draft.excess > 0 and any(not piece.fold for piece in taken):
            fold_pieces(draft, taken, findings, Stage.RUNS)


def roll_up(draft: Draft, findings: Findings, most_records: int) -> None:
    """Where records have piled up, the oldest become one."""
    if not draft.goal.may_fold:
        return
    records = [Piece(f.items, f.tokens, f) for f in draft.folds if not (f.rolling or holds_conversation(draft, f))]
    written = [index for index in draft.old_work(Kind.RECORD, Kind.EVENT) if is_own_record(draft.items[index])]
    records += (Piece([at], draft.sizes[at]) for at in written if PERSON_SAID not in draft.items[at].part.text)
    records.sort(key=lambda piece: piece.items[0])
    expired = [at for at, piece in enumerate(records, 1) if not piece.fold and piece.items[0] not in findings]
    surplus = len(records) - most_records * 3 // 4 if len(records) > most_records else 0
    oldest = [piece for at, piece in enumerate(records, 1) if at <= surplus or at in expired]
    if oldest:
        earlier = [Piece(fold.items, fold.tokens, fold) for fold in draft.folds if fold.rolling]
        fold_pieces(draft, earlier + oldest, findings, Stage.ROLLING)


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
    steps = max(sum(draft.items[index].step == index for index in indexes), 1)
    heading = f"[Archive record of {steps} earlier step{'' if steps == 1 else 's'}: {ref}]"
    if stage is Stage.CONVERSATION:
        heading += "\nThe oldest part of the conversation no longer fits. This ref lists every message of it."
    text = record_text(heading, indexes, _quotable(draft, indexes, findings))
    # A summary was paid for, and outlasts the lines of its record.
    summaries = [summary_in(item.part.text) for item in map(draft.items.__getitem__, indexes) if is_own_record(item)]
    text += next(filter(None, reversed(summaries)), "") if stage is Stage.ROLLING else ""
    fold = Fold(indexes, ref, text, block_tokens(text), stage is Stage.ROLLING)
    draft.fold(fold, [piece.fold for piece in pieces if piece.fold], listing, stage)


def listing_line(item: Item) -> str:
    """One entry in the list that a record's ref recalls."""
    if item.kind is not Kind.CALL:
        return f"{item.ref} {item.kind}: {one_line(item.part.text, 50)}"
    action = item.action
    subject = base_name(action.subject) if action.verb in (Verb.READ, Verb.EDIT) else action.subject
    return f"{item.ref} {item.part.name} {one_line(subject, 60)}{' (failed)' if item.failed else ''}"


def holds_conversation(draft: Draft, fold: Fold) -> bool:
    return "\nThe oldest part of the conversation" in fold.text[:120]


def _quotable(draft: Draft, indexes: Sequence[int], findings: Findings) -> Findings:
    """A record is never quoted in another."""
    return {at: findings[at] for at in indexes if at in findings and not is_own_record(draft.items[at])}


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
            yield None if holds_conversation(draft, fold) else Piece(fold.items, fold.tokens, fold)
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
