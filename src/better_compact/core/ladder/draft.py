"""A plan in the making."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate

from better_compact.core.history import History, Item, Kind
from better_compact.core.ladder.goal import Goal, Surroundings
from better_compact.core.ladder.ranking import Rank, Ranking
from better_compact.core.ladder.records import Findings
from better_compact.core.plan import Edit, Fold, Plan, Stage, sizes_under
from better_compact.core.refs import ref_of
from better_compact.core.text import to_bytes


class Draft:
    """It starts from the previous plan, and only ever takes more of the history away."""

    def __init__(self, history: History, goal: Goal, surroundings: Surroundings, previous: Plan | None) -> None:
        self.history, self.items, self.goal, self.surroundings = history, history.items, goal, surroundings
        self.edits = {edit.item: edit for edit in previous.edits} if previous else {}
        self.folds = list(previous.folds) if previous else []
        self.folded = {index for fold in self.folds for index in fold.items}
        self.sizes = sizes_under(history, previous)
        for index in history.thoughts if goal.unseen_reasoning else ():
            self.sizes[index] += goal.unseen_reasoning if self.sizes[index] else 0
        self.tokens = sum(self.sizes) + sum(fold.tokens for fold in self.folds)
        """With the room that is set aside for the notice."""
        self.tail = max(self._find_tail(), previous.tail if previous else 0)
        self.target = 0 if goal.drops_all_work else goal.target
        self.freed = Counter[Stage]()
        self.listings: dict[str, str] = {}
        """Lists of refs that the plan's records point to. They are archived with the items."""
        self.findings: Findings = {}
        """What records will say of the old Work. It is chosen before the stages run."""
        self.most_records = 0
        self._quoted: dict[int, int] = {}

    @property
    def excess(self) -> int:
        return self.tokens - self.target

    @cached_property
    def ranks(self) -> Ranking:
        return Ranking(self.history, self.sizes, self.tail, self.goal, self.surroundings.workspace)

    @cached_property
    def ages(self) -> list[int]:
        """For each item, the tokens of raw history after it. That measures work done since, which time does not."""
        ends = list(accumulate(item.tokens for item in self.items))
        return [ends[-1] - end for end in ends]

    def original(self, index: int) -> Item:
        return self.surroundings.original(self.items[index])

    def old_work(self, *kinds: Kind) -> Iterator[int]:
        """Work of these kinds that is before the tail and still in view. Oldest first."""
        for index in range(self.tail):
            if self.sizes[index] and self.items[index].kind in kinds and self.ranks[index] is Rank.WORK:
                yield index

    def shows_content(self, index: int) -> bool:
        return index not in self.folded and (index not in self.edits or self.edits[index].partial)

    def shows_file(self, index: int) -> bool:
        """Whether what the item read or wrote is still in view. A stub leaves what a call wrote."""
        item, edit = self.items[index], self.edits.get(index)
        if index in self.folded or item.kind is not Kind.CALL:
            return False
        return bool(item.action.edits) or (edit is None and self.original(index) is item)

    def quote(self, tokens_by_item: Mapping[int, int]) -> None:
        """The notice will take these many tokens of each item, once it has left the view."""
        self.tokens += sum(tokens for index, tokens in tokens_by_item.items() if not self.shows_file(index))
        self._quoted = {index: tokens for index, tokens in tokens_by_item.items() if self.shows_file(index)}

    def apply(self, edit: Edit, stage: Stage) -> None:
        """Take the edit, unless it would free nothing or the item may leave only with its step."""
        index, item = edit.item, self.items[edit.item]
        quoted = 0 if item.action.edits else self._quoted.get(index, 0)
        saved = self.sizes[index] - edit.tokens - quoted
        if saved <= 0 or item.part.bound or (edit.text is not None and self.original(index) is not item):
            return
        if quoted:
            del self._quoted[index]
        self.edits[index], self.sizes[index] = edit, edit.tokens
        self._free(saved, stage)

    def remove(self, index: int, stage: Stage) -> None:
        self.apply(Edit(index, self.items[index].ref, None, 0), stage)

    def write_off(self, index: int) -> None:
        """Archive reasoning and count it as gone, though it is sent for as long as its step is."""
        if size := self.sizes[index]:
            self.edits[index], self.sizes[index] = Edit(index, self.items[index].ref, None, 0), 0
            self._free(size, Stage.REASONING)

    def fold(self, fold: Fold, absorbed: list[Fold], listing: str | None, stage: Stage) -> None:
        """Put `fold` in the place of its items and of the folds that it absorbs, unless that would free nothing."""
        fresh = [index for index in fold.items if index not in self.folded]
        saved = sum(self.sizes[index] for index in fresh) + sum(old.tokens for old in absorbed) - fold.tokens
        if saved <= 0:
            return
        for index in fresh:
            saved -= self._quoted.pop(index, 0)
            self.sizes[index] = 0
            self.edits.pop(index, None)
        self.folded.update(fresh)
        gone = {old.items[0] for old in absorbed}
        self.folds = sorted([*(old for old in self.folds if old.items[0] not in gone), fold])
        if listing:
            self.archive(listing)
        self._free(saved, stage)

    def archive(self, listing: str) -> str:
        ref = ref_of(to_bytes(listing))
        self.listings[ref] = listing
        return ref

    def _free(self, saved: int, stage: Stage) -> None:
        self.tokens -= saved
        self.freed[stage] += max(saved, 1)

    def _find_tail(self) -> int:
        """The oldest step from which everything fits the tail's budget. The newest step always counts."""
        steps = list(self.history.steps)
        if not steps:
            newest = self.items[-1].place.message
            return next(at for at, item in enumerate(self.items) if item.place.message == newest)
        tail, size, stop = steps[-1], 0, len(self.items)
        for start in reversed(steps):
            size += sum(self.sizes[start:stop])
            if size > self.goal.tail:
                break
            tail = stop = start
        return tail
