"""The stages that change single items, so that every step stays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from better_compact.core.history import NOTICE_TOPIC, Kind, Read, Verb
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft
from better_compact.core.plan import Edit, Stage

_STALE_AFTER_STEPS = 4

_PASTE_TOKENS = 200
_LEAST_RESULT_TOKENS = 60


# Stages 1 to 5. They change single items, so every step stays.


def take(draft: Draft, edits: Iterable[Edit], stage: Stage) -> None:
    """Apply proposed edits in order, only as far as the target."""
    if draft.excess > 0:
        for edit in edits:
            draft.apply(edit, stage)
            if draft.excess <= 0:
                return


def skills_and_reminders(draft: Draft) -> Iterator[Edit]:
    newest = {item.part.name or item.ref: at for at, item in enumerate(draft.items) if item.kind is Kind.REMINDER}
    for index in draft.old(Kind.REMINDER, Kind.SKILL, Kind.CALL):
        item = draft.items[index]
        if item.kind is Kind.REMINDER:
            if newest[item.part.name or item.ref] != index:
                yield Edit(index, item.ref, None, (), 0)
        elif index not in draft.edits and (item.kind is Kind.SKILL or (item.action.verb is Verb.SKILL and item.result)):
            yield stubs.stub(index, item, remark="skill text")


def remove_old_notices(draft: Draft) -> None:
    """A file can hold the notice of an earlier compaction. The new one supersedes it."""
    for index, item in enumerate(draft.items):
        if item.kind is Kind.REMINDER and item.part.name == NOTICE_TOPIC:
            draft.remove(index, Stage.SKILLS)


def superseded(draft: Draft) -> Iterator[Edit]:
    stale_before = list(draft.history.steps)[-_STALE_AFTER_STEPS:][:1] or [0]
    covered = _covered_reads(draft)
    for index in draft.old(Kind.CALL):
        item = draft.items[index]
        if not draft.shows_content(index):
            continue
        if index in covered:
            yield stubs.stub(index, item, remark="superseded by a later read", omitted=draft.omitted(index))
        elif item.failed and index < stale_before[0] and stubs.bulky_arguments(item):
            yield stubs.stub(index, item, omitted=draft.omitted(index))


def _covered_reads(draft: Draft) -> set[int]:
    later: defaultdict[str, set[Read]] = defaultdict(set)
    covered = set()
    for index in reversed(range(len(draft.items))):
        item = draft.items[index]
        if not draft.shows_content(index) or item.failed or not (reads := item.action.reads):
            continue
        only_reads = item.action.verb is Verb.READ
        if only_reads and all(any(newer.covers(read) for newer in later[read.path]) for read in reads):
            covered.add(index)
        elif index not in draft.edits:
            for read in reads:
                later[read.path].add(read)
    return covered


def spent_arguments(draft: Draft) -> Iterator[Edit]:
    """The text that an edit replaced is gone from the file, while the text that it wrote is the newest view."""
    for index in draft.old(Kind.CALL):
        item = draft.items[index]
        if item.action.spent and item.result and not item.failed and index not in draft.edits:
            yield stubs.without_spent(index, item)


def answered_arguments(draft: Draft) -> Iterator[Edit]:
    """The person's words stay, but not the long plan or edit that they turned down."""
    for index, item in enumerate(draft.items[: draft.tail]):
        if item.action.quotes_person and item.failed and draft.sizes[index] and index not in draft.edits:
            yield stubs.leave_out(index, item, stubs.bulky_arguments(item))


def tool_traffic(draft: Draft, ranked: Sequence[int]) -> Iterator[Edit]:
    for index in ranked:
        if draft.shows_content(index):
            yield stubs.stub(index, draft.items[index], omitted=draft.omitted(index))


def bare_stubs(draft: Draft) -> Iterator[Edit]:
    """Where every step must stay, stubs add up, so the oldest give up their details."""
    for index in draft.old(Kind.CALL, Kind.EVENT):
        item = draft.items[index]
        if item.result or item.kind is Kind.EVENT:
            yield stubs.stub(index, item, bare=True, omitted=draft.omitted(index))


def reasoning(draft: Draft) -> Iterator[Edit]:
    for index in draft.old(Kind.REASONING):
        yield Edit(index, draft.items[index].ref, None, (), 0)


def void_reasoning(draft: Draft) -> None:
    """An edit invalidates all later reasoning on a model that binds it to its prefix, the tail's too."""
    for index, item in enumerate(draft.items):
        if item.kind is Kind.REASONING:
            draft.remove(index, Stage.REASONING)


# Content that normally stays, when there is too much of it. It keeps its opening, its end and a ref.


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
