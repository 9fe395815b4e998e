"""What a session reports of each request."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from better_compact.summaries.spending import Spending


@dataclass(frozen=True, kw_only=True)
class Report:
    """Token figures are estimates. They count the system prompt and tools, and follow reported usage, where given."""

    raw_tokens: int
    """The whole history, with no plan."""
    tokens_before: int
    """What would have been sent under the previous plan."""
    tokens_after: int
    target: int
    trigger: int
    window: int
    reason: str | None = None
    """Why a new plan was made. None if none was."""
    stages: dict[str, int] = field(default_factory=dict)
    """What each stage of a new plan freed."""
    transcript: str | None = None
    summaries: int = 0
    """How many records hold a side model's summary."""
    summaries_pending: int = 0
    """Still being written. They wait for the next plan or a cold cache."""
    summary_spending: Spending = field(default_factory=Spending)
    """What the side model has cost this session so far, in this process."""
    note: str | None = None
    """The hand-over note that was written for this cut."""
    without_note: str = ""
    """Why none was."""
    note_spending: Spending = field(default_factory=Spending)
    """What asking for it cost, even where that gave no note."""
    warnings: tuple[str, ...] = ()
    """Failures that the request survived. Each is reported once."""

    @property
    def compacted(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        return {"compacted": self.compacted, **asdict(self)}


def shares_of(total: int, stages: Sequence[tuple[str, int]]) -> dict[str, int]:
    """What each stage freed, net of the notice and in the provider's tokens, so that they add up to `total`."""
    whole = sum(freed for _, freed in stages)
    ends = [round(total * end / whole) for end in accumulate(freed for _, freed in stages)] if total > 0 else []
    return {name: end - start for (name, _), start, end in zip(stages, [0, *ends], ends, strict=False) if end > start}
