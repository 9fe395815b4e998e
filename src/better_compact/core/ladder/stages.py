"""The ladder's ordinary stages. They take only the Work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from better_compact.core.history import NOTICE_TOPIC, Item, Kind, Read, Verb
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft, Rank, is_own_record
from better_compact.core.ladder.files import located
from better_compact.core.ladder.findings import PERSON_SAID, REPORT_TOKENS, Findings, is_report, record_text
from better_compact.core.plan import Edit, Fold, Stage, summary_in
from better_compact.core.text import base_name, block_tokens, one_line, ref_of, to_bytes

# The stages that change single items, so that every step stays.


def void_bound_reasoning(draft: Draft) -> None:
    """An edit invalidates all later reasoning on a model that binds it to its prefix, the tail's too."""
    for index in draft.history.thoughts if draft.goal.binds_reasoning else ():
        draft.remove(index, Stage.REASONING)


def remove_superseded_instructions(draft: Draft) -> None:
    old = (index for index in sorted(draft.ranks.superseded) if index < draft.tail and draft.shows_content(index))
    _take(draft, (_superseded(draft, index) for index in old), Stage.SKILLS)


def remove_old_notices(draft: Draft) -> None:
    """A rewritten history holds the notice of its last compaction. The new one supersedes it."""
    for index, item in enumerate(draft.items):
        if item.kind is Kind.REMINDER and item.part.name == NOTICE_TOPIC:
            draft.remove(index, Stage.SKILLS)


def supersede_reads(draft: Draft) -> None:
    if not _will_fold(draft):
        covered = _covered_reads(draft)
        old = (index for index in draft.old_work(Kind.CALL) if index in covered)
        _take(draft, (_stub(draft, index, "superseded by a later read") for index in old), Stage.SUPERSEDED)


def stub_old_results(draft: Draft) -> None:
    """Those outside the recent tool budget."""
    room, stop = draft.goal.recent_tools, len(draft.items)
    while stop and room >= 0:
        stop -= 1
        room -= draft.sizes[stop] if draft.items[stop].result and draft.shows_content(stop) else 0
    _stub_results(draft, stop + (room < 0), Stage.OLD_TOOLS)


def remove_reasoning(draft: Draft) -> None:
    edits = (Edit(index, draft.items[index].ref, None, (), 0) for index in draft.old_work(Kind.REASONING))
    _take(draft, edits, Stage.REASONING)


def stub_remaining_results(draft: Draft) -> None:
    # A recent result is worth more than the outlines of old reads.
    reads = (at for at in draft.old_work(Kind.CALL) if draft.items[at].action.verb is Verb.READ and at in draft.edits)
    outlined = [at for at in reads if draft.sizes[at] and not (draft.shows_content(at) or draft.items[at].failed)]
    _take(draft, (_stub(draft, index, bare=True) for index in outlined), Stage.REMAINING_TOOLS)
    _stub_results(draft, draft.tail, Stage.REMAINING_TOOLS)
    if draft.goal.may_fold:
        return
    # Where every step must stay, long reports lose their middle, and stubs, which add up, their details.
    reports = [index for index in draft.old_work(Kind.CALL, Kind.EVENT) if is_report(draft.items[index])]
    cuts = (stubs.cut_middle(at, draft.items[at], REPORT_TOKENS, draft.ranks.riders.get(at, ())) for at in reports)
    _take(draft, cuts, Stage.REMAINING_TOOLS)
    if not draft.goal.drops_all_work:
        stubbed = [index for index in draft.old_work(Kind.CALL, Kind.EVENT) if not draft.shows_content(index)]
        _take(draft, (_stub(draft, index, bare=True) for index in stubbed), Stage.REMAINING_TOOLS)


def _take(draft: Draft, edits: Iterable[Edit], stage: Stage) -> None:
    """Apply proposed edits in order, only as far as the target."""
    for edit in edits if draft.excess > 0 else ():
        draft.apply(edit, stage)
        if draft.excess <= 0:
            return


def _stub(draft: Draft, index: int, remark: str = "", *, bare: bool = False) -> Edit:
    return stubs.stub(index, draft.items[index], draft.ranks.riders.get(index, ()), remark=remark, bare=bare)


def _superseded(draft: Draft, index: int) -> Edit:
    item = draft.items[index]
    return Edit(index, item.ref, None, (), 0) if item.kind is Kind.REMINDER else _stub(draft, index, "skill text")


def _stub_results(draft: Draft, stop: int, stage: Stage) -> None:
    items, will_fold = draft.items, _will_fold(draft)

    def is_stubbed(index: int) -> bool:
        item = items[index]
        is_output = (item.result or item.kind is not Kind.CALL) and not item.action.quotes_person
        stays = not will_fold or item.step in draft.ranks.kept_steps
        return bool(is_output and stays and draft.shows_content(index) and not (is_report(item) or is_own_record(item)))

    work = draft.old_work(Kind.CALL, Kind.EVENT, Kind.RESULT, Kind.SKILL, Kind.REMINDER)
    _take(draft, (_stub(draft, index) for index in work if index < stop and is_stubbed(index)), stage)


def _will_fold(draft: Draft) -> bool:
    """Whether all the Work is to be folded, so that its stubs would be made in vain."""
    return draft.goal.may_fold and draft.goal.drops_all_work


def _covered_reads(draft: Draft) -> set[int]:
    later: defaultdict[str, set[Read]] = defaultdict(set)
    covered = set()
    for index, action in reversed(list(located(draft.items))):
        if not (draft.shows_content(index) and action.reads) or draft.items[index].failed:
            continue
        only_reads = action.verb is Verb.READ and draft.ranks[index] is Rank.WORK
        if only_reads and all(any(newer.covers(read) for newer in later[read.path]) for read in action.reads):
            covered.add(index)
        elif index not in draft.edits:
            for read in action.reads:
                later[read.path].add(read)
    return covered


# The stages that replace whole steps with user-role records. The conversation stays in its place between them.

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
