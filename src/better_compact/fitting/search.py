"""Finds the mildest plan whose exact size meets a budget. The ladder only estimates, so it is aimed and measured."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from better_compact.engine.planning import Planning
from better_compact.engine.policy import Reason
from better_compact.errors import DoesNotFit
from better_compact.fitting.size import sizes_of
from better_compact.history.parts import Kind
from better_compact.ladder.planner import Proposal
from better_compact.ladder.summarized import allot
from better_compact.plan.model import Plan

_MOST_ROUNDS = 8
_NEAR_ENOUGH = 0.96
_AIM = 0.985


class Found(NamedTuple):
    proposal: Proposal
    size: int


@dataclass(frozen=True)
class Search:
    planning: Planning
    limit: int

    @cached_property
    def raw_sizes(self) -> list[int]:
        return sizes_of(self.planning.conversation.messages)

    def sizes(self, plan: Plan | None) -> list[int]:
        """For each message of the raw history, the exact size of what stands in its place."""
        sizes = list(self.raw_sizes)
        for at, messages in self.planning.conversation.patches(plan).items() if plan else ():
            sizes[at] = sum(sizes_of(messages))
        return sizes

    def mildest(self, summary_room: int) -> Found:
        """Leaves `summary_room` free beside records that deserve a summary, where the budget allows."""
        history = self.planning.conversation.history
        best, too_mild, enough = None, history.tokens, 0
        target = int(history.tokens * _AIM * self.limit / sum(self.raw_sizes))
        for _ in range(_MOST_ROUNDS):
            if not enough < target < too_mild:
                target = (enough + too_mild) // 2
            found = self._aimed_at(target)
            if found is None:
                too_mild = target
                continue
            needed = found.size + (summary_room if allot(history, found.proposal.plan.folds, summary_room) else 0)
            if needed > self.limit:
                too_mild = target
            elif needed >= self.limit * _NEAR_ENOUGH:
                return found
            else:
                best, enough = found, target
            target = int(target * _AIM * self.limit / needed)
        if best or summary_room:
            return best or self.mildest(0)
        found = self._aimed_at(0)
        if found is None or found.size > self.limit:
            raise self._does_not_fit(found)
        return found

    def _aimed_at(self, target: int) -> Found | None:
        policy = replace(self.planning.policy, target_tokens=target)
        proposal = replace(self.planning, policy=policy, summarizer=None).propose(Reason.MANUAL)
        return proposal and Found(proposal, sum(self.sizes(proposal.plan)))

    def _does_not_fit(self, smallest: Found | None) -> DoesNotFit:
        plan = smallest.proposal.plan if smallest and smallest.size < sum(self.raw_sizes) else None
        items, sizes = self.planning.conversation.history.items, self.sizes(plan)
        names = {Kind.SYSTEM: "system and developer instructions", Kind.PROMPT: "the person's messages"}
        fixed = {item.place.message: names[item.kind] for item in items if item.kind in names}
        parts = Counter[str]()
        for at, name in fixed.items():
            # A record of ours may stand beside it.
            parts[name] += min(sizes[at], self.raw_sizes[at])
        parts["the latest step and archive records"] = sum(sizes) - parts.total()
        named = ", ".join(f"{name} {size:,}" for name, size in parts.most_common() if size)
        return DoesNotFit(
            f"The history takes {sum(self.raw_sizes):,} tokens and cannot be brought below {sum(sizes):,} ({named}), "
            f"but context_limit is {self.limit:,}. Nothing was written. Raise the limit, or shorten the largest part."
        )
