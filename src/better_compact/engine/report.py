"""What a compaction did, for people and for scripts."""

from dataclasses import asdict, dataclass, field
from typing import Any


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
    warnings: tuple[str, ...] = ()
    """Failures that the request survived. Each is reported once."""

    @property
    def compacted(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        return {"compacted": self.compacted, **asdict(self)}
