"""The stages that change single items of the Work, so that every step stays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from better_compact.core.actions import Read, Verb
from better_compact.core.history import Kind
from better_compact.core.ladder import stubs
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.ranking import Rank, is_own_record
from better_compact.core.ladder.records import REPORT_TOKENS, is_report
from better_compact.core.markup import NOTICE_TOPIC
from better_compact.core.paths import located
from better_compact.core.plan import Edit, Stage


def void_bound_reasoning(draft: Draft) -> None:
    """An edit invalidates all later reasoning on a model that binds it to its prefix, the tail's too."""
    if draft.goal.binds_reasoning:
        for index in draft.history.thoughts:
            draft.remove(index, Stage.REASONING)


def write_off_dropped_reasoning(draft: Draft) -> None:
    """Some providers want a call's reasoning sent with it, and then drop in silence all that follows a change.

    It runs last, since only then is the first change known.
    """
    if not (draft.goal.binds_reasoning and draft.freed):
        return
    first_change = min([draft.tail, *draft.edits, *draft.folded])
    for index in draft.history.thoughts:
        if index >= first_change:
            draft.write_off(index)


def remove_superseded_instructions(draft: Draft) -> None:
    old = (index for index in sorted(draft.ranks.superseded) if index < draft.tail and draft.shows_content(index))
    _take(draft, (_superseded(draft, index) for index in old), Stage.SKILLS)


def remove_old_notices(draft: Draft) -> None:
    """A rewritten history holds the notice of its last compaction. The new one supersedes it."""
    for index, item in enumerate(draft.items):
        if item.kind is Kind.REMINDER and item.part.name == NOTICE_TOPIC:
            draft.remove(index, Stage.SKILLS)


def supersede_reads(draft: Draft) -> None:
    covered = _covered_reads(draft)
    old = (index for index in draft.old_work(Kind.CALL) if index in covered)
    _take(draft, (_stub(draft, index, "superseded by a later read") for index in old), Stage.SUPERSEDED)


def stub_old_results(draft: Draft) -> None:
    """Those outside the recent tool budget."""
    room, stop = draft.goal.recent_tools, len(draft.items)
    while stop and room >= 0:
        stop -= 1
        room -= draft.sizes[stop] if draft.items[stop].result and draft.shows_content(stop) else 0
    stop += room < 0
    _take(draft, (_stub(draft, index) for index in _old_results(draft) if index < stop), Stage.OLD_TOOLS)


def stub_results_of_kept_steps(draft: Draft) -> None:
    """Where all other steps are about to be folded, their stubs would be made in vain."""
    kept = (index for index in _old_results(draft) if draft.items[index].step in draft.ranks.kept_steps)
    # The files in work say more than an outline would.
    edits = (_stub(draft, at, bare=draft.items[at].action.verb is Verb.READ) for at in kept)
    _take(draft, edits, Stage.OLD_TOOLS)


def remove_reasoning(draft: Draft) -> None:
    """A remark stays for as long as its step does, as it would if it had come as text."""
    thoughts = (index for index in draft.old_work(Kind.REASONING) if not draft.items[index].part.remark)
    edits = (Edit(index, draft.items[index].ref, None, 0) for index in thoughts)
    _take(draft, edits, Stage.REASONING)


def stub_remaining_results(draft: Draft) -> None:
    # A recent result is worth more than the outlines of old reads.
    reads = (at for at in draft.old_work(Kind.CALL) if draft.items[at].action.verb is Verb.READ and at in draft.edits)
    outlined = [at for at in reads if draft.sizes[at] and not (draft.shows_content(at) or draft.items[at].failed)]
    _take(draft, (_stub(draft, index, bare=True) for index in outlined), Stage.REMAINING_TOOLS)
    _take(draft, (_stub(draft, index) for index in _old_results(draft)), Stage.REMAINING_TOOLS)


def shorten_reports(draft: Draft) -> None:
    """Where no record can quote them, subagents' long reports lose their middle."""
    reports = [index for index in draft.old_work(Kind.CALL, Kind.EVENT) if is_report(draft.items[index])]
    cuts = (stubs.cut_middle(at, draft.items[at], REPORT_TOKENS, draft.ranks.injected.get(at, ())) for at in reports)
    _take(draft, cuts, Stage.REMAINING_TOOLS)


def shorten_stubs(draft: Draft) -> None:
    """Where no step may be folded, stubs add up, and so they lose their details."""
    stubbed = [index for index in draft.old_work(Kind.CALL, Kind.EVENT) if not draft.shows_content(index)]
    _take(draft, (_stub(draft, index, bare=True) for index in stubbed), Stage.REMAINING_TOOLS)


def _take(draft: Draft, edits: Iterable[Edit], stage: Stage) -> None:
    """Apply proposed edits in order, only as far as the target."""
    if draft.excess <= 0:
        return
    for edit in edits:
        draft.apply(edit, stage)
        if draft.excess <= 0:
            return


def _stub(draft: Draft, index: int, remark: str = "", *, bare: bool = False) -> Edit:
    return stubs.stub(index, draft.items[index], draft.ranks.injected.get(index, ()), remark=remark, bare=bare)


def _superseded(draft: Draft, index: int) -> Edit:
    item = draft.items[index]
    return Edit(index, item.ref, None, 0) if item.kind is Kind.REMINDER else _stub(draft, index, "skill text")


def _old_results(draft: Draft) -> Iterator[int]:
    """The old output that a stub can replace, oldest first."""
    for index in draft.old_work(Kind.CALL, Kind.EVENT, Kind.RESULT, Kind.SKILL, Kind.REMINDER):
        item = draft.items[index]
        is_output = (item.result or item.kind is not Kind.CALL) and not item.action.quotes_person
        if is_output and draft.shows_content(index) and not (is_report(item) or is_own_record(item)):
            yield index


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
