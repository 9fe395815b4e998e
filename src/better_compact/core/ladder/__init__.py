"""The ladder: a list of stages, and the one loop that runs them.

Before the stages run, `findings` and `files` choose what will outlast the Work, so that each stage knows what it frees.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.handover import MOST_RESULT_TOKENS, latest_reply
from better_compact.core.history import History, Kind
from better_compact.core.ladder.attachments import with_pinned_attachments
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.files import FilesInWork
from better_compact.core.ladder.findings import Candidates
from better_compact.core.ladder.folding import HEADING_TOKENS, listing_line
from better_compact.core.ladder.goal import Goal, Surroundings
from better_compact.core.ladder.ranking import Rank, refs_of
from better_compact.core.ladder.records import tokens_of
from better_compact.core.ladder.remarks import Remarks
from better_compact.core.ladder.stages import stages_for
from better_compact.core.plan import Plan, Stage, size_under
from better_compact.core.refs import ref_numbered
from better_compact.core.tokens import block_tokens

_LONGEST_REF = ref_numbered(int("1234567890" * 2))
_FINDINGS_SHARE = 0.6
_HEADINGS_SHARE = 0.25
_SURE_SHARE = 0.96
"""Lines that are estimated one by one come to a little less than the record that they make."""
_NOTE_SHARE = 0.2
_CEILING_SHARE = 0.8
"""What stays fills no more of the room below the trigger than this, if findings and files can give way."""


class Proposal(NamedTuple):
    plan: Plan
    listings: Mapping[str, str]
    """Texts that the plan refers to, by ref. They must be archived, with the items, before the plan is used."""


def make_plan(
    history: History, goal: Goal, surroundings: Surroundings, previous: Plan | None = None
) -> Proposal | None:
    """Go on from `previous`, which must fit `history`. None if there is nothing more to take."""
    if not history.items:
        return None
    start = with_pinned_attachments(history, previous, goal) if previous and goal.pins else previous
    draft = Draft(history, goal, surroundings, start)
    if draft.excess + (previous.notice_tokens if previous else 0) <= 0 and not (goal.must_change or goal.payload):
        return None
    pinned = _pinned(draft) + _noted(draft)
    draft.tokens += block_tokens(f"{_explanation(surroundings, _LONGEST_REF)}{pinned}")
    remarks = Remarks(draft)
    draft.tokens += remarks.tokens
    room = _room_beside_what_stays(draft)
    most_records = max(int(room * _HEADINGS_SHARE) // HEADING_TOKENS, 2)
    room -= min(len(draft.ranks.kept_steps) + 1, most_records) * HEADING_TOKENS
    candidates = Candidates(draft, room) if goal.may_fold or goal.folds_large_calls else None
    findings = candidates.within(int(room * _FINDINGS_SHARE)) if candidates else {}
    files = FilesInWork(draft, room - tokens_of(findings))
    draft.quote(files.tokens_by_item)
    if candidates and tokens_of(findings) > room * _FINDINGS_SHARE * 0.9:
        findings = candidates.within(room - files.tokens_by_item.total())
    draft.findings, draft.most_records = findings, most_records
    for stage in stages_for(goal):
        stage(draft)
    if not (draft.freed or (previous and goal.must_change)):
        return None
    return _finish(draft, previous, pinned, "\n".join(filter(None, [files.text(), remarks.text()])))


def _room_beside_what_stays(draft: Draft) -> int:
    """For findings and the files in work."""
    goal, items, ranks = draft.goal, draft.items, draft.ranks
    staying = draft.tokens - sum(fold.tokens for fold in draft.folds)
    for index in range(draft.tail):
        item = items[index]
        is_bound_to_stay = item.part.bound and item.step in ranks.kept_steps
        if draft.sizes[index] and ranks[index] is Rank.WORK and not is_bound_to_stay:
            stays = item.result and (item.step in ranks.kept_steps or not goal.may_fold)
            staying -= max(draft.sizes[index] - (item.part.tokens + 50 if stays else 0), 0)
    # A tail that is too large will be shortened.
    staying -= max(sum(draft.sizes[draft.tail :]) - max(goal.tail, goal.ceiling // 3), 0)
    most = min(goal.most_kept, int(max(goal.ceiling * _CEILING_SHARE, min(goal.target, goal.ceiling))) - staying)
    below_target = int((goal.target - goal.summary_room - staying) * _SURE_SHARE)
    return max(min(max(below_target, goal.least_kept), most), 0)


def _pinned(draft: Draft) -> str:
    """What the person pinned after it had left the view."""
    pins = {ref: text for ref, text in draft.goal.pins.items() if text}
    for index, item in enumerate(draft.items) if pins else ():
        if draft.sizes[index] and index not in draft.edits:
            for ref in refs_of(item):
                pins.pop(ref, None)
    share = draft.goal.limit // 4 // max(len(pins), 1)
    return "".join(f"\n{markup.pinned(ref, text, share)}" for ref, text in sorted(pins.items()))


def _noted(draft: Draft) -> str:
    """The hand-over note, and the results that it names. They give way in a window that is too small for them."""
    note, room = draft.goal.note, int(draft.goal.ceiling * _NOTE_SHARE)
    if note is None or block_tokens(note.text) > room:
        return ""
    results = {ref: text for ref, text in note.results.items() if ref not in draft.goal.pins}
    for index, item in enumerate(draft.items) if results else ():
        if draft.sizes[index] == item.tokens and (index >= draft.tail or draft.ranks[index] is not Rank.WORK):
            results.pop(item.ref, None)
            results.pop(item.body.ref, None)
    room, quoted = min(room, MOST_RESULT_TOKENS), {}
    # What a short result does not need of its share goes to the longer ones.
    for position, ref in enumerate(sorted(results, key=lambda ref: len(results[ref]))):
        quoted[ref] = markup.noted_result(ref, results[ref], max(room, 0) // (len(results) - position))
        room -= block_tokens(quoted[ref])
    return "\n".join(["", markup.handover_note(note.text, is_new=note.is_new), *map(quoted.__getitem__, results)])


def _explanation(surroundings: Surroundings, removed_ref: str) -> str:
    return markup.notice(removed_ref, surroundings.recall_hint, surroundings.transcript)


def _finish(draft: Draft, previous: Plan | None, pinned: str, quoted: str) -> Proposal:
    history, surroundings = draft.history, draft.surroundings
    removed_ref = _list_removed(draft, previous)
    notice = _explanation(surroundings, removed_ref) + pinned + (f"\n{quoted}" if quoted else "")
    stop = max([draft.tail, *(index + 1 for index in draft.edits), *(fold.items[-1] + 1 for fold in draft.folds)])
    if draft.goal.note:
        stop = max(stop, _end_of_the_latest_reply(history, stop))
    plan = Plan(
        format=surroundings.format,
        stop=stop,
        digest=history.digest(stop),
        tail=draft.tail,
        edits=tuple(sorted(draft.edits.values())),
        folds=tuple(draft.folds),
        notice=notice,
        notice_tokens=block_tokens(notice),
        removed_ref=removed_ref,
        stages=tuple((stage.value, draft.freed[stage]) for stage in Stage if draft.freed[stage]),
        tokens_before=size_under(history, previous).tokens,
        tokens_after=0,
        tokens_saved=0,
        window=surroundings.window,
        voids_reasoning=draft.goal.binds_reasoning,
        transcript=surroundings.transcript,
    )
    after = size_under(history, plan).tokens
    return Proposal(replace(plan, tokens_after=after, tokens_saved=history.tokens - after), draft.listings)


def _end_of_the_latest_reply(history: History, start: int) -> int:
    """A note tells of the tail too. A fork or a rewind that parts from the history before this must not get it."""
    latest, stop = latest_reply(history), start
    for index, item in enumerate(history.items[start:], start):
        # A result that is still to come will change its item.
        if item.kind is Kind.CALL and item.result is None and (item.reply == latest or item.part.awaits):
            break
        stop = stop if item.reply is None else index + 1
    return stop


def _list_removed(draft: Draft, previous: Plan | None) -> str:
    """Name what newly left with no stub of its own, and chain the list to the one before."""
    known = {edit.item for edit in previous.edits if edit.text is None} if previous else set()
    earlier = previous.removed_ref if previous else ""
    fresh = sorted(index for index, edit in draft.edits.items() if edit.text is None and index not in known)
    lines = dict.fromkeys(listing_line(draft.items[index]) for index in fresh if draft.items[index].content)
    if not lines:
        return earlier
    return draft.archive("\n".join([f"{earlier} earlier removals", *lines] if earlier else lines))
