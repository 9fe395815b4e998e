"""A plan is plain data. Replaying one applies what it recorded and runs no stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from better_compact.core import markup
from better_compact.core.history import History, Kind
from better_compact.core.tokens import estimate_tokens


class Stage(StrEnum):
    SKILLS = "skills and reminders"
    SUPERSEDED = "superseded reads"
    OLD_TOOLS = "old tool traffic"
    REASONING = "reasoning"
    REMAINING_TOOLS = "remaining tool traffic"
    RUNS = "collapsed runs"
    ROLLING = "rolling summary"
    OVERSIZED = "oversized content"
    ATTACHMENTS = "pictures and documents"
    CONVERSATION = "oldest conversation"


class Size(NamedTuple):
    tokens: int
    """Estimated from what the messages show."""
    thoughts: int = 0
    """Blocks of reasoning, which can be billed for more than they show."""


class Edit(NamedTuple):
    """A change to one item."""

    item: int
    ref: str
    text: str | None
    """What stands in for the item's text, or for a call's result. None removes the item."""
    tokens: int
    """The size of the item afterwards."""
    partial: bool = False
    """Whether the item still shows some of its content, so that a later stage can take more."""


class Fold(NamedTuple):
    """Whole steps, replaced by one user-role record."""

    items: tuple[int, ...]
    ref: str
    """Lists the refs of all that the fold holds. It is a hash of that content."""
    text: str
    tokens: int
    rolling: bool = False
    """The rolling record, which stands after the last of its items and not in place of the first."""
    summary: str = ""
    """A side model's words within `text`. Empty where `text` was made with no model."""
    summarized: tuple[int, ...] = ()
    """The items that `summary` tells of. The rest were folded in later."""


@dataclass(frozen=True)
class Plan:
    format: str
    stop: int
    """The plan concerns the items before this index."""
    digest: str
    """The content hash of those items."""
    tail: int
    """The first item of the raw tail. The notice stands before it."""
    edits: tuple[Edit, ...]
    folds: tuple[Fold, ...]
    notice: str
    notice_tokens: int
    removed_ref: str
    """Lists what left with no stub of its own, such as reasoning. Empty if nothing did."""
    stages: tuple[tuple[str, int], ...]
    """The tokens that each stage freed when this plan was made."""
    tokens_before: int
    tokens_after: int
    tokens_saved: int
    """How much smaller than the raw history a request is under this plan."""
    window: int
    voids_reasoning: bool
    """Whether all reasoning older than the plan is gone, as models that bind it to its prefix require."""
    transcript: str
    description: str = ""
    """What its cut removed and kept, in a person's words."""
    without_note: str = ""
    """Why its cut has no hand-over note of its own."""
    _savings: dict[int, Size] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def note_tokens(self) -> int:
        """What the plan adds: its notice and its folds' records."""
        return self.notice_tokens + sum(fold.tokens for fold in self.folds)

    def saving_in(self, history: History) -> Size:
        """By this release's estimates, which need not be those that the plan was made with."""
        if history.checkpoint not in self._savings:
            gone = [
                history.items[at] for at in (*(e.item for e in self.edits), *(at for f in self.folds for at in f.items))
            ]
            tokens = sum(item.tokens for item in gone) - sum(edit.tokens for edit in self.edits) - self.note_tokens
            thoughts = sum(item.kind is Kind.REASONING and not item.part.ignored for item in gone)
            self._savings[history.checkpoint] = Size(tokens, thoughts)
        return self._savings[history.checkpoint]

    @property
    def transcript_name(self) -> str:
        return self.transcript.replace("\\", "/").rpartition("/")[2].removesuffix(".txt")

    def fits(self, history: History) -> bool:
        """Whether `history` still starts with the content that the plan was made for."""
        return len(history.items) > self.tail and self.digest == history.digest(self.stop)


def sizes_under(history: History, plan: Plan | None) -> list[int]:
    """What each item still takes. A folded one takes nothing: its record is counted apart."""
    sizes = [item.tokens for item in history.items]
    if plan:
        for edit in plan.edits:
            sizes[edit.item] = edit.tokens
        for fold in plan.folds:
            for index in fold.items:
                sizes[index] = 0
    return sizes


def size_under(history: History, plan: Plan | None) -> Size:
    saved = plan.saving_in(history) if plan else Size(0)
    return Size(history.tokens - saved.tokens, len(history.thoughts) - saved.thoughts)


# Where a side model's summaries go in a plan.
#
# The stages never see one. They plan with digests and leave room, and each summary is then added below its record's
# digest. So a summary cannot cost a record its heading or its refs, and can always be taken out again.

_ROOM_SHARE = 10
_MOST_ROOM = 6_000
_LEAST_RUN = 600
"""A summary of fewer tokens than this would say little that the digest does not."""
_SUMMARY_SHARE = 15
_LEAST_SUMMARY, _USUAL_SUMMARY, _LONGEST_SUMMARY = 40, 250, 2_000

LABEL_TOKENS = estimate_tokens(markup.PARTIAL_SUMMARY) + 4


class Written(NamedTuple):
    text: str
    items: tuple[int, ...]
    """The items that it tells of."""


def room_for(target: int) -> int:
    """What all of a plan's summaries may take together."""
    return min(target // _ROOM_SHARE, _MOST_ROOM)


def allot(history: History, folds: Collection[Fold], room: int) -> dict[Fold, int]:
    """Choose the folds that get a summary, and the size of each.

    The rolling record comes first. A run counts by the tokens that it saves, and the oldest for half as much.
    """
    raw = {fold: sum(history.items[index].tokens for index in fold.items) for fold in folds}

    def merit(fold: Fold) -> tuple[bool, float]:
        return fold.rolling, (raw[fold] - fold.tokens) * (1 + fold.items[-1] / len(history.items))

    worthy = sorted((fold for fold in folds if raw[fold] >= _LEAST_RUN), key=merit, reverse=True)
    chosen = worthy[: max(room // (_USUAL_SUMMARY + LABEL_TOKENS), 1)]
    sizes = {}
    for position, fold in enumerate(sorted(chosen, key=raw.__getitem__)):
        wanted = min(max(raw[fold] // _SUMMARY_SHARE, _USUAL_SUMMARY), _LONGEST_SUMMARY)
        size = min(wanted, room // (len(chosen) - position) - LABEL_TOKENS)
        if size >= _LEAST_SUMMARY:
            sizes[fold] = size
            room -= size + LABEL_TOKENS
    return {fold: sizes[fold] for fold in chosen if fold in sizes}


def with_summaries(plan: Plan, summaries: Mapping[Fold, Written]) -> Plan:
    """`plan` must hold none yet."""
    return _with_folds(plan, tuple(_added(fold, summaries[fold]) if fold in summaries else fold for fold in plan.folds))


def without_summaries(plan: Plan) -> Plan:
    return _with_folds(plan, tuple(_removed(fold) if fold.summary else fold for fold in plan.folds))


def _added(fold: Fold, written: Written) -> Fold:
    label = markup.WHOLE_SUMMARY if written.items == fold.items else markup.PARTIAL_SUMMARY
    summary = markup.unquoted(written.text)
    addition = f"\n{label}\n{summary}"
    tokens = fold.tokens + estimate_tokens(addition)
    return fold._replace(text=fold.text + addition, tokens=tokens, summary=summary, summarized=written.items)


def _removed(fold: Fold) -> Fold:
    digest = fold.text.removesuffix(f"\n{fold.summary}").rpartition("\n")[0]
    tokens = fold.tokens - estimate_tokens(fold.text[len(digest) :])
    return fold._replace(text=digest, tokens=tokens, summary="", summarized=())


def _with_folds(plan: Plan, folds: tuple[Fold, ...]) -> Plan:
    if folds == plan.folds:
        return plan
    grown = sum(fold.tokens for fold in folds) - sum(fold.tokens for fold in plan.folds)
    return replace(plan, folds=folds, tokens_after=plan.tokens_after + grown, tokens_saved=plan.tokens_saved - grown)
