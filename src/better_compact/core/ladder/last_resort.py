"""The stages that take what normally stays, when the window or a refusal leaves no other way."""

from collections.abc import Callable, Iterator, Sequence

from better_compact.core.history import Attachment, Item, Kind, Payload
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft, Rank
from better_compact.core.ladder.findings import Findings, choose_findings, lines_of_step, tokens_of
from better_compact.core.ladder.stages import HEADING_TOKENS, Piece, fold_pieces, refresh_records
from better_compact.core.plan import Stage
from better_compact.core.text import without_elements

# Over the window: the raw tail, standing instructions and the conversation give way.

_LEAST_RESULT = 60
_TAIL_SHARE = 0.1
"""Of the limit, what the tail keeps before the conversation gives way."""
_ROOM_LEFT = 0.25
"""Of the conversation's room, what is freed at once, or each prompt would cost another cut."""
_PASTE, _LEAST_PASTE = 200, 500
_INJECTED = ("system-reminder", "system_reminder", "environment_details", "ide_selection", "bash-stdout")


def shorten_tail(draft: Draft) -> None:
    goal = draft.goal
    if draft.tokens > goal.ceiling:
        # Half-way, so that the next few steps do not meet the trigger again.
        aim = (min(goal.target, goal.ceiling) + goal.ceiling) // 2
        before_tail = draft.tokens - sum(draft.sizes[draft.tail :])
        _cap_work(draft, max(aim, before_tail + int(goal.limit * _TAIL_SHARE)))


def shorten_records(draft: Draft, findings: Findings) -> None:
    """Their room was an estimate, and their lines rank below the conversation."""
    while findings and (excess := draft.tokens - draft.goal.limit) > 0:
        fewer = choose_findings(draft, (tokens_of(findings) - excess) * 19 // 20)
        if tokens_of(fewer) >= tokens_of(findings):
            return
        refresh_records(draft, findings := fewer)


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
    if draft.tokens > limit and goal.may_fold:
        _fold_oldest(draft, aim)
    if draft.tokens > limit:
        _cap_work(draft, limit)


def _drop_instructions(draft: Draft, index: int) -> None:
    item = draft.items[index]
    if draft.ranks[index] is Rank.STANDING and (item.result or item.kind is not Kind.CALL):
        edit = stubs.stub(index, item, draft.ranks.riders.get(index, ()))
        if index < draft.tail or item.kind is Kind.REMINDER:
            draft.apply(edit, Stage.OVERSIZED)
    elif item.kind is Kind.PROMPT and len(typed := without_elements(item.part.text, _INJECTED)) < len(item.part.text):
        text = f"{typed}\n[archived: what the host added to this message; recall {item.ref}]"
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
        share, item, riders = room // (len(large) - position), draft.items[index], draft.ranks.riders.get(index, ())
        if draft.sizes[index] > share:
            left = share - (item.part.tokens if item.result else 0) - _LEAST_RESULT
            is_bare = left < _LEAST_RESULT or not item.body.text
            draft.apply(
                stubs.stub(index, item, riders) if is_bare else stubs.cut_middle(index, item, left, riders),
                Stage.OVERSIZED,
            )
        room -= draft.sizes[index]
    steps = (members for step, members in draft.history.steps.items() if step >= draft.tail and draft.goal.may_fold)
    pieces = [Piece(members, sum(draft.sizes[at] for at in members)) for members in steps]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        items = [draft.items[at] for at in piece.items]
        is_done = all(item.result and not item.action.riders for item in items if item.kind is Kind.CALL)
        is_work = piece.items[0] not in draft.ranks.kept_steps and not any(item.action.quotes_person for item in items)
        if draft.tokens > max(aim, draft.goal.ceiling) and piece.tokens > draft.goal.tail and is_done and is_work:
            fold_pieces(draft, [piece], lines_of_step(draft, piece.items), Stage.OVERSIZED)


# The answer to a refusal over pictures or bytes: what it names goes, and the text stays.


def attachments_of(item: Item, media: str = "") -> Sequence[Attachment]:
    if item.kind in (Kind.REASONING, Kind.SYSTEM):
        return ()
    return [each for each in item.body.attachments if each.media_type.startswith(media)]


def shed_attachments(draft: Draft) -> None:
    """Well past what is asked, or the next screenshot would be refused again."""
    payload = draft.goal.payload
    if payload is None:
        return
    if payload.largest is not None:
        for index in _in_view(draft, payload):
            if any(len(each.data) > payload.largest for each in attachments_of(draft.items[index], payload.media)):
                _shed(draft, index)
    if payload.most is not None:
        held = sum(each.pages for at in _in_view(draft, payload) for each in attachments_of(draft.items[at]))
        aim = (min(payload.most, held - 1) + 1) // 2
        _free(draft, payload, lambda each: each.pages, held - min(payload.most, held - 1), held - aim)
    if payload.surplus:
        _free(draft, payload, lambda each: len(each.data), payload.surplus, payload.surplus + payload.margin)


def _free(draft: Draft, payload: Payload, weigh: Callable[[Attachment], int], needed: int, wanted: int) -> None:
    """Oldest first. What the person attached, and what the model has yet to see, go only if they must."""
    newest_step, freed = max(draft.history.steps, default=0), 0

    def worth(index: int) -> tuple[bool, bool]:
        return index >= newest_step, draft.items[index].step is None

    for index in sorted(_in_view(draft, payload), key=worth):
        # A loop that sends each screenshot as a user message has no others to give.
        is_dear = index >= newest_step or (freed >= needed and worth(index)[1] and draft.ranks[index] < Rank.WORK)
        if freed < (needed if is_dear else wanted):
            _shed(draft, index)
            if index in draft.edits or index in draft.folded:
                freed += sum(map(weigh, attachments_of(draft.items[index], payload.media)))


def _in_view(draft: Draft, payload: Payload) -> Iterator[int]:
    for index, item in enumerate(draft.items):
        if draft.sizes[index] and index not in draft.edits and attachments_of(item, payload.media):
            yield index


def _shed(draft: Draft, index: int) -> None:
    item = draft.items[index]
    if index in draft.folded or draft.ranks[index] is Rank.FIXED:
        return
    if not (item.part.bound or item.part.served):
        marks = [f"[archived: {each.media_type}; recall {each.ref}]" for each in item.body.attachments]
        text = "\n".join(filter(None, [item.body.text, *marks]))
        draft.apply(stubs.edit_of(index, item, text, partial=bool(item.body.text)), Stage.ATTACHMENTS)
    elif item.step is not None and item.step not in draft.ranks.kept_steps:
        members = draft.history.steps[item.step]
        piece = Piece(members, sum(draft.sizes[at] for at in members))
        fold_pieces(draft, [piece], lines_of_step(draft, members), Stage.ATTACHMENTS)
