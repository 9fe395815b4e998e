"""What one compaction is asked to achieve."""

from dataclasses import dataclass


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
class Setting:
    """Facts that a plan records and its notice tells the model."""

    format: str
    window: int
    transcript: str
    way_back: str
    """How the model recalls a ref in this host, as the end of "To get any of it back, ..."."""
