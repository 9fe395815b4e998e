"""A plan in the making, and what it is asked to achieve."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from better_compact.core.history import History, Kind, Verb
from better_compact.core.ladder.stubs import is_stub
from better_compact.core.plan import Edit, Fold, Plan, Stage, sizes_under
from better_compact.core.text import ref_of, to_bytes

# What one compaction is asked to achieve.


@dataclass(frozen=True, kw_only=True)
class Goal:
    """Sizes are estimated tokens of messages. The system prompt and tools are already taken off."""

    target: int
    ceiling: int
    """Above this even the raw tail gives way."""
    typed_limit: int
    """Typed text beyond this costs the longest old pastes their middle."""
    tail: int
    recent_tools: int
    may_fold: bool = True
    """Whether stages 6 and 7 may run. Without them every message stays."""
    binds_reasoning: bool = False
    """Whether the model refuses reasoning that is older than an edit."""
    must_void_reasoning: bool = False
    """Whether the prefix has changed already, so that such reasoning goes even below the target."""
    summary_room: int = 0
    """Left free when folding, for a side model's summaries to outgrow the digests."""
    off_topic: frozenset[int] = frozenset()
    """Items that relevance filtering leaves out of a digest's findings. They are archived and listed all the same."""
    keep_words: frozenset[str] = frozenset()
    """Lower-case words from the person's instructions. What mentions them goes last."""


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """Facts that a plan records and its notice tells the model."""

    format: str
    window: int
    transcript: str
    way_back: str
    """How the model recalls a ref in this host, as the end of "To get any of it back, ..."."""


# A plan in the making. It starts from the previous plan and only ever takes more away.


class Draft:
    def __init__(self, history: History, goal: Goal, previous: Plan | None) -> None:
        self.history = history
        self.items = history.items
        self.goal = goal
        self.edits = {edit.item: edit for edit in previous.edits} if previous else {}
        self.folds = list(previous.folds) if previous else []
        self.folded = {index for fold in self.folds for index in fold.items}
        self.sizes = sizes_under(history, previous)
        self.tokens = sum(self.sizes) + sum(fold.tokens for fold in self.folds)
        self.tail = max(self._find_tail(), previous.tail if previous else 0)
        self.target = goal.target
        """What the stages aim at. The planner lowers it by what the notice will take."""
        self.freed = Counter[Stage]()
        self.listings: dict[str, str] = {}
        """Lists of refs that the plan's records point to. They are archived with the items."""

    @property
    def excess(self) -> int:
        return self.tokens - self.target

    def old(self, *kinds: Kind) -> Iterator[int]:
        """Items of these kinds, before the tail, that are still in view and may be changed. Oldest first."""
        for index in range(self.tail):
            if self.sizes[index] and self.items[index].kind in kinds and index not in self.protected:
                yield index

    def shows_content(self, index: int) -> bool:
        return index not in self.folded and (index not in self.edits or self.edits[index].partial)

    def omitted(self, index: int) -> tuple[str, ...]:
        return self.edits[index].omitted if index in self.edits else ()

    def apply(self, edit: Edit, stage: Stage) -> bool:
        """Take the edit, unless it would free nothing or the item may leave only with its step."""
        saved = self.sizes[edit.item] - edit.tokens
        item = self.items[edit.item]
        if saved <= 0 or item.part.bound or (edit.text is not None and is_stub(item)):
            return False
        self.edits[edit.item] = edit
        self.sizes[edit.item] = edit.tokens
        self._free(saved, stage)
        return True

    def remove(self, index: int, stage: Stage) -> None:
        self.apply(Edit(index, self.items[index].ref, None, (), 0), stage)

    def fold(self, fold: Fold, absorbed: list[Fold], listing: str, stage: Stage) -> bool:
        """Put `fold` in the place of its items and of the folds that it absorbs, unless that would free nothing."""
        saved = sum(self.sizes[index] for index in fold.items) + sum(old.tokens for old in absorbed) - fold.tokens
        if saved <= 0:
            return False
        for index in fold.items:
            self.sizes[index] = 0
            self.edits.pop(index, None)
        self.folded.update(fold.items)
        gone = {old.items[0] for old in absorbed}
        self.folds = sorted([*(old for old in self.folds if old.items[0] not in gone), fold])
        self.archive(listing)
        self._free(saved, stage)
        return True

    def archive(self, listing: str) -> str:
        ref = ref_of(to_bytes(listing))
        self.listings[ref] = listing
        return ref

    @cached_property
    def protected(self) -> frozenset[int]:
        """Items that no stage may touch: the pinned ones, the person's answers, and the latest todo state."""
        kept = set()
        todos: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            if not self.sizes[index]:
                continue
            if item.part.pinned or item.body.pinned or item.action.quotes_person:
                kept.add(index)
            elif item.action.verb is Verb.TODO and not item.failed:
                task = item.action.subject
                todos[task] = [] if item.action.closes else [*todos.get(task, ()), index] if task else [index]
        return frozenset(kept.union(*todos.values()))

    @cached_property
    def ages(self) -> list[int]:
        """For each item, the tokens of raw history after it. That measures work done since, which time does not."""
        ends = list(accumulate(item.tokens for item in self.items))
        return [ends[-1] - end for end in ends]

    def _free(self, saved: int, stage: Stage) -> None:
        self.tokens -= saved
        self.freed[stage] += saved

    def _find_tail(self) -> int:
        """The oldest step from which everything fits the tail's budget. The newest step always counts."""
        steps = list(self.history.steps)
        if not steps:
            return next((at for at, item in enumerate(self.items) if item.kind is not Kind.SYSTEM), 0)
        tail, size, stop = steps[-1], 0, len(self.items)
        for start in reversed(steps):
            size += sum(self.sizes[start:stop])
            if size > self.goal.tail:
                break
            tail = stop = start
        return tail
