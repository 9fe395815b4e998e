"""What a compaction did, for people and for scripts."""

from dataclasses import asdict, dataclass, field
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
    warnings: tuple[str, ...] = ()
    """Failures that the request survived. Each is reported once."""

    @property
    def compacted(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        return {"compacted": self.compacted, **asdict(self)}
