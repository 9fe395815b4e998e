"""Totals over sessions, for each preset and for no compaction."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from better_compact.analysis.replay import Recording, Replay, Sent
from better_compact.core.policy import PRESETS, HostState, Options
from better_compact.formats.prices import list_prices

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

    def add(self, recording: Recording, state: HostState, on_progress: Callable[[float], object]) -> None:
        """`on_progress` is given shares of this session's work, which add up to one."""
        share = 1 / max(len(recording.requests) * len(self.totals), 1)
        for name, total in self.totals.items():
            options = Options(preset=PRESETS[name]) if name in PRESETS else Options(automatic=False)
            replay = Replay(recording, state, options).run(lambda: on_progress(share))
            dollars = input_bill(replay.sent, state.model, state.cache_ttl or 0)
            total.tokens += sum(sent.tokens for sent in replay.sent)
            total.largest_request = max([total.largest_request, *(sent.tokens for sent in replay.sent)])
            total.dollars += dollars or 0
            total.compactions += len(replay.cuts)
            total.rereads += replay.rereads
        self.sessions += 1
        self.requests += len(recording.requests)
        self.edits += len(recording.anchors.lines)
        self.unpriced_sessions += dollars is None
        if (assumed := assumptions_of(state)) not in self.assumptions:
            self.assumptions.append(assumed)


def assumptions_of(state: HostState) -> str:
    return f"{state.model or 'unknown model'}, {state.window:,}-token window, {state.cache_ttl:g} s cache"


# What a series of requests costs, at a model's list prices for input.


def input_bill(requests: Iterable[Sent], model: str | None, cache_ttl: float) -> float | None:
    """US dollars. None for a model with no known price."""
    if (prices := list_prices(model, cache_ttl)) is None:
        return None
    tiers = ((sent, prices.at(sent.tokens)) for sent in requests)
    return sum(sent.cached * tier.read + (sent.tokens - sent.cached) * tier.write for sent, tier in tiers)
