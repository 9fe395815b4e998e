"""The stages that change single items, so that every step stays."""

from collections import defaultdict
from collections.abc import Iterable

from better_compact.core.history import NOTICE_TOPIC, Kind, Read, Verb
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.files import located
from better_compact.core.ladder.findings import REPORT_TOKENS, is_report
from better_compact.core.ladder.ranks import Rank, is_own_record
from better_compact.core.plan import Edit, Stage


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
