"""The stages that take what normally stays, when the window or a refusal leaves no other way."""

from collections.abc import Iterator

from better_compact.core import markup
from better_compact.core.history import Kind
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.excerpts import without
from better_compact.core.ladder.findings import Candidates, lines_of_step
from better_compact.core.ladder.folding import HEADING_TOKENS, Piece, fold_pieces, refresh_records
from better_compact.core.ladder.ranking import Rank
from better_compact.core.ladder.records import tokens_of
from better_compact.core.plan import Stage

_LEAST_RESULT = 60
_TAIL_SHARE = 0.1
"""Of the limit, what the tail keeps before the conversation gives way."""
_ROOM_LEFT = 0.25
"""Of the conversation's room, what is freed at once, or each prompt would cost another cut."""
_PASTE, _LEAST_PASTE = 200, 500


def shorten_tail(draft: Draft) -> None:
    goal = draft.goal
    if draft.tokens > goal.ceiling:
        # Half-way, so that the next few steps do not meet the trigger again.
        aim = (min(goal.target, goal.ceiling) + goal.ceiling) // 2
        before_tail = draft.tokens - sum(draft.sizes[draft.tail :])
        _cap_work(draft, max(aim, before_tail + int(goal.limit * _TAIL_SHARE)))


def shorten_records(draft: Draft) -> None:
    """Their room was an estimate, and their lines rank below the conversation."""
    while draft.findings and (excess := draft.tokens - draft.goal.limit) > 0:
        room = (tokens_of(draft.findings) - excess) * 19 // 20
        fewer = Candidates(draft, room).within(room)
        if tokens_of(fewer) >= tokens_of(draft.findings):
            return
        draft.findings = fewer
        refresh_records(draft)


def give_way(draft: Draft) -> None:
    goal = draft.goal
    if draft.tokens <= goal.limit:
        return
    fixed = sum(size for index, size in enumerate(draft.sizes) if size and draft.ranks[index] is Rank.FIXED)
    # A cap below the fixed parts cannot be met, and is no reason to lose the conversation.
    limit = goal.limit if fixed < goal.limit * 0.9 else goal.window
    if draft.tokens <= limit:
        return
    aim = limit if goal.target >= limit else limit - int((limit - fixed) * _ROOM_LEFT)
    for index in range(len(draft.items)):
        if draft.tokens > aim and draft.sizes[index]:
            _drop_instructions(draft, index)
    if draft.tokens > limit:
        _shorten_pastes(draft, aim)
    # Where even the newest prompt is too large, losing the rest would not help.
    can_fit = fixed + sum(draft.sizes[index] for index in _newest_prompt(draft)) < limit
    if draft.tokens > limit and goal.may_fold and can_fit:
        _fold_oldest(draft, aim)
    if draft.tokens > limit:
        _cap_work(draft, limit)


def _drop_instructions(draft: Draft, index: int) -> None:
    item = draft.items[index]
    if draft.ranks[index] is Rank.STANDING and (item.result or item.kind is not Kind.CALL):
        edit = stubs.stub(index, item, draft.ranks.injected.get(index, ()))
        if index < draft.tail or item.kind is Kind.REMINDER:
            draft.apply(edit, Stage.OVERSIZED)
    elif item.kind is Kind.PROMPT and item.part.added:
        typed = without(item.part.text, item.part.added)
        text = f"{typed}\n{markup.stub_line('what the host added to this message', item.ref)}"
        draft.apply(stubs.edit_of(index, item, text, partial=True), Stage.OVERSIZED)


def _shorten_pastes(draft: Draft, aim: int) -> None:
    """The longest keep their opening and their end. The newest prompt stays whole."""
    newest = _newest_prompt(draft)
    long = [
        index
        for index, item in enumerate(draft.items)
        if draft.sizes[index] > _LEAST_PASTE
        and draft.ranks[index] is not Rank.FIXED
        and (item.kind in (Kind.PROMPT, Kind.RECORD) or item.action.quotes_person)
        and index not in newest
    ]
    for index in sorted(long, key=lambda index: -draft.sizes[index]):
        if draft.tokens > aim:
            draft.apply(stubs.cut_middle(index, draft.items[index], _PASTE), Stage.CONVERSATION)


def _fold_oldest(draft: Draft, aim: int) -> None:
    taken, excess = [], draft.tokens - aim + 2 * HEADING_TOKENS
    for piece in _all_but_fixed(draft):
        if excess > 0:
            taken.append(piece)
            excess -= piece.tokens
    if taken:
        fold_pieces(draft, taken, {}, Stage.CONVERSATION)


def _all_but_fixed(draft: Draft) -> Iterator[Piece]:
    starts, newest = {fold.items[0]: fold for fold in draft.folds}, _newest_prompt(draft)
    for index, item in enumerate(draft.items[: draft.tail]):
        if fold := starts.get(index):
            yield Piece(fold.items, fold.tokens, fold)
        elif index not in draft.folded and index not in newest and item.step in (None, index):
            members = draft.history.steps.get(index, [index])
            if (size := sum(draft.sizes[at] for at in members)) and Rank.FIXED not in map(
                draft.ranks.__getitem__, members
            ):
                yield Piece(members, size)


def _newest_prompt(draft: Draft) -> set[int]:
    prompts = [index for index, item in enumerate(draft.items) if item.kind is Kind.PROMPT]
    return {at for at in prompts if draft.items[at].place.message == draft.items[prompts[-1]].place.message}


def _cap_work(draft: Draft, aim: int) -> None:
    """The largest results keep their head, their end and a ref. A step whose calls are too long leaves whole."""
    large = [
        index
        for index, item in enumerate(draft.items)
        if draft.sizes[index] > _LEAST_RESULT
        and draft.ranks[index] >= (Rank.STANDING if index >= draft.tail else Rank.WORK)
        and (item.result or item.kind in (Kind.EVENT, Kind.RESULT, Kind.SKILL))
        and draft.shows_content(index)
        and not item.action.quotes_person
    ]
    large.sort(key=lambda index: draft.sizes[index])
    room = aim - draft.tokens + sum(draft.sizes[index] for index in large)
    for position, index in enumerate(large):
        share, item, injected = room // (len(large) - position), draft.items[index], draft.ranks.injected.get(index, ())
        if draft.sizes[index] > share:
            left = share - (item.part.tokens if item.result else 0) - _LEAST_RESULT
            is_bare = left < _LEAST_RESULT or not item.body.text
            draft.apply(
                stubs.stub(index, item, injected) if is_bare else stubs.cut_middle(index, item, left, injected),
                Stage.OVERSIZED,
            )
        room -= draft.sizes[index]
    steps = (members for step, members in draft.history.steps.items() if step >= draft.tail and draft.goal.may_fold)
    pieces = [Piece(members, sum(draft.sizes[at] for at in members)) for members in steps]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        items = [draft.items[at] for at in piece.items]
        is_done = all(item.result and not item.action.injected for item in items if item.kind is Kind.CALL)
        is_work = piece.items[0] not in draft.ranks.kept_steps and not any(item.action.quotes_person for item in items)
        if draft.tokens > max(aim, draft.goal.ceiling) and piece.tokens > draft.goal.tail and is_done and is_work:
            fold_pieces(draft, [piece], lines_of_step(draft, piece.items), Stage.OVERSIZED)
