"""A plan is plain data. Replaying one applies what it recorded and runs no stage."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from better_compact.core.history import History, Kind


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
    omitted: tuple[str, ...]
    """Arguments of the call that are left out. Only plans of the first release have any."""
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
        digests = (history.digest(self.stop, exact=exact) for exact in (False, True))
        return len(history.items) > self.tail and self.digest in digests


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
