"""What a cut is asked to achieve, and what the ladder is told of the world outside."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from better_compact.core.actions import Passage
from better_compact.core.handover import Note
from better_compact.core.history import Item
from better_compact.core.rules import Payload
from better_compact.core.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Goal:
    """Sizes are estimated tokens of messages. The system prompt and tools are already taken off."""

    target: int
    ceiling: int
    """Above this even the raw tail gives way."""
    limit: int
    """Above this the conversation does."""
    window: int
    tail: int
    recent_tools: int
    least_kept: int
    """Room for findings and files in work, even where the conversation has taken all of the target."""
    most_kept: int
    drops_all_work: bool = False
    """Whether the Work goes even below the target."""
    may_fold: bool = True
    """Whether steps may leave. If not, every message stays."""
    folds_large_calls: bool = False
    """Whether those with large calls leave all the same."""
    unseen_reasoning: int = 0
    """What a block of reasoning takes beyond the text that it shows."""
    binds_reasoning: bool = False
    """Whether the model refuses reasoning that is older than an edit."""
    must_change: bool = False
    """Whether a new plan is needed even below the target."""
    payload: Payload | None = None
    """With one, only attachments go."""
    summary_room: int = 0
    """Left free when folding, for a side model's summaries."""
    off_topic: frozenset[int] = frozenset()
    """Items that relevance filtering leaves out of the records. They are archived and listed all the same."""
    instructions: str = ""
    """What the person asked to keep, in their own words. The tool traffic that is most about that stays."""
    keep: tuple[str, ...] = ()
    """Patterns for the tools and the paths whose results stay."""
    refetched: frozenset[int] = frozenset()
    """Items in which the agent fetched again what the last cut had removed. They stay through this one."""
    note: Note | None = None
    """The agent's hand-over note."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """What the person pinned: refs with their archived text, and names of files with none."""


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What the ladder is told of the world outside."""

    format: str
    window: int
    transcript: str
    recall_hint: str
    """How the model recalls a ref in this host, as the end of "To get any of it back, ..."."""
    original: Callable[[Item], Item] = lambda item: item
    """An item as it was before an earlier compaction rewrote it into a stub."""
    workspace: Workspace | None = None
    """Compares what the session saw of a file with the disk, where we run beside the files."""
    recalled: Sequence[Passage] = ()
    """What the archive holds of pinned files whose calls are no longer in the history."""
