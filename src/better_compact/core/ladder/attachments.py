"""Pictures and documents: those that a provider refused go, and those that the person pinned come back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from better_compact.core import markup
from better_compact.core.history import Attachment, History, Item, Kind
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.findings import lines_of_step
from better_compact.core.ladder.folding import Piece, fold_pieces
from better_compact.core.ladder.goal import Goal
from better_compact.core.ladder.ranking import Rank, refs_of
from better_compact.core.plan import Plan, Stage, sizes_under
from better_compact.core.rules import Payload


def attachments_of(item: Item, media: str = "") -> Sequence[Attachment]:
    if item.kind in (Kind.REASONING, Kind.SYSTEM):
        return ()
    return [each for each in item.body.attachments if each.media_type.startswith(media)]


def with_pinned_attachments(history: History, plan: Plan, goal: Goal) -> Plan:
    """No record can hold a picture, so its step comes back as it was. Together they get a quarter of the limit."""
    sizes, room, seen = sizes_under(history, plan), goal.limit // 4, set[str]()
    edits, folds = plan.edits, plan.folds
    for index, item in reversed(list(enumerate(history.items))):
        pinned = goal.pins.keys() & refs_of(item) - seen if attachments_of(item) else set()
        seen |= pinned
        if not pinned or item.tokens > room:
            continue
        room -= item.tokens
        if sizes[index] != item.tokens:
            step = {index} if item.step is None else set(history.steps[item.step])
            edits = tuple(edit for edit in edits if edit.item != index)
            folds = tuple(fold._replace(items=tuple(at for at in fold.items if at not in step)) for fold in folds)
    return replace(plan, edits=edits, folds=tuple(sorted(fold for fold in folds if fold.items)))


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
        marks = [markup.stub_line(each.media_type, each.ref) for each in item.body.attachments]
        text = "\n".join(filter(None, [item.body.text, *marks]))
        draft.apply(stubs.edit_of(index, item, text, partial=bool(item.body.text)), Stage.ATTACHMENTS)
    elif item.step is not None and item.step not in draft.ranks.kept_steps:
        members = draft.history.steps[item.step]
        piece = Piece(members, sum(draft.sizes[at] for at in members))
        fold_pieces(draft, [piece], lines_of_step(draft, members), Stage.ATTACHMENTS)
