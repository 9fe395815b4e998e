"""Content that normally stays, when there is too much of it. It keeps its opening, its end and a ref."""

from better_compact.history.parts import Kind
from better_compact.ladder import stubs
from better_compact.ladder.draft import Draft
from better_compact.plan.model import Stage

_PASTE_TOKENS = 200
_LEAST_RESULT_TOKENS = 60


def shorten_pastes(draft: Draft) -> None:
    """The longest old pastes give way once typed text is over its limit. The newest prompt never does."""
    prompts = [index for index, item in enumerate(draft.items) if item.kind is Kind.PROMPT]
    answers = [index for index, item in enumerate(draft.items) if item.action.quotes_person]
    typed = sum(draft.sizes[index] for index in prompts + answers)
    if typed <= draft.goal.typed_limit:
        return
    newest_message = draft.items[prompts[-1]].place.message if prompts else None
    old = [index for index in prompts + answers if draft.items[index].place.message != newest_message]
    # Some way below the limit, or the next prompt would cost another cut.
    _shorten(draft, sorted(old, key=lambda index: -draft.sizes[index]), typed - draft.goal.typed_limit * 3 // 4)


def shorten_records(draft: Draft) -> None:
    """Summaries from earlier compactions of a file stay, until they pile up."""
    records = list(draft.old(Kind.RECORD))
    surplus = sum(draft.sizes[index] for index in records) - draft.goal.typed_limit // 3
    for index in records[:-1]:
        if surplus > 0:
            surplus -= draft.sizes[index]
            draft.remove(index, Stage.ROLLING)


def _shorten(draft: Draft, indexes: list[int], surplus: int) -> None:
    for index in indexes:
        size = draft.sizes[index]
        if surplus > 0 and size > 2 * _PASTE_TOKENS:
            item = draft.items[index]
            draft.apply(stubs.cut_middle(index, item, _PASTE_TOKENS, stubs.bulky_arguments(item)), Stage.OVERSIZED)
            surplus -= size - draft.sizes[index]


def shorten_tail(draft: Draft, limit: int) -> None:
    """Bring the context down to `limit` by capping the largest things in the raw tail."""
    large = [
        index
        for index, item in enumerate(draft.items)
        if draft.sizes[index] > _LEAST_RESULT_TOKENS
        and index not in draft.protected
        and (item.result or item.kind in (Kind.EVENT, Kind.RESULT, Kind.SKILL, Kind.RECORD))
        and draft.shows_content(index)
    ]
    large.sort(key=lambda index: draft.sizes[index])
    room = limit - draft.tokens + sum(draft.sizes[index] for index in large)
    for position, index in enumerate(large):
        share = room // (len(large) - position)
        if draft.sizes[index] > share:
            _cap(draft, index, share)
        room -= draft.sizes[index]


def _cap(draft: Draft, index: int, tokens: int) -> None:
    item, omitted = draft.items[index], draft.omitted(index)
    if item.result and item.part.tokens > tokens // 2:
        omitted = tuple(dict.fromkeys(omitted + stubs.bulky_arguments(item)))
    call = item.part.tokens - sum(item.part.argument_tokens[key] for key in omitted) if item.result else 0
    room = tokens - call - _LEAST_RESULT_TOKENS
    if index in draft.edits and item.action.spent:
        edit = stubs.stub(index, item, omitted=omitted)
    elif item.body.tokens <= room and omitted and not item.body.attachments:
        edit = stubs.leave_out(index, item, omitted)
    elif room < _LEAST_RESULT_TOKENS or not item.body.text:
        edit = stubs.stub(index, item, omitted=omitted)
    else:
        edit = stubs.cut_middle(index, item, room, omitted)
    draft.apply(edit, Stage.OVERSIZED)
