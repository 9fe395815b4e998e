"""Totals over sessions, for each preset and for no compaction."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from better_compact.engine.policy import Policy
from better_compact.insight.prices import input_bill
from better_compact.insight.recording import Recording
from better_compact.insight.replay import Replay
from better_compact.ladder.presets import PRESETS

NO_COMPACTION = "none"
CAVEAT = (
    "This is a replay that holds the agent's actions fixed. It estimates cost and loss, "
    "and is not a measure of task success."
)


@dataclass
class Total:
    tokens: int = 0
    """Input tokens over all requests, cached ones too."""
    largest_request: int = 0
    dollars: float = 0
    compactions: int = 0
    rereads: int = 0


@dataclass
class Savings:
    totals: dict[str, Total] = field(default_factory=lambda: {name: Total() for name in (NO_COMPACTION, *PRESETS)})
    sessions: int = 0
    requests: int = 0
    edits: int = 0
    """Those that replace text, and so can need a re-read."""
    unpriced_sessions: int = 0
    assumptions: list[str] = field(default_factory=list)
    """Each combination of model, window and cache lifetime that was replayed."""

    def add(self, recording: Recording, policy: Policy, on_progress: Callable[[float], object]) -> None:
        """`on_progress` is given shares of this session's work, which add up to one."""
        share = 1 / max(len(recording.requests) * len(self.totals), 1)
        for name, total in self.totals.items():
            terms = replace(policy, preset=PRESETS.get(name, policy.preset), automatic=name != NO_COMPACTION)
            replay = Replay(recording, terms).run(lambda: on_progress(share))
            dollars = input_bill(replay.sent, policy.model, policy.cache_ttl or 0)
            total.tokens += sum(sent.tokens for sent in replay.sent)
            total.largest_request = max([total.largest_request, *(sent.tokens for sent in replay.sent)])
            total.dollars += dollars or 0
            total.compactions += len(replay.cuts)
            total.rereads += replay.rereads
        self.sessions += 1
        self.requests += len(recording.requests)
        self.edits += len(recording.anchors.lines)
        self.unpriced_sessions += dollars is None
        if (assumed := assumptions_of(policy)) not in self.assumptions:
            self.assumptions.append(assumed)


def assumptions_of(policy: Policy) -> str:
    return f"{policy.model or 'unknown model'}, {policy.window:,}-token window, {policy.cache_ttl:g} s cache"
