"""What a session gives its driver, and what a driver that rewrites its history tells the session."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from better_compact.core.options import Options
from better_compact.core.plan import Plan
from better_compact.core.timing import Decision
from better_compact.engine.report import Report
from better_compact.errors import BetterCompactError
from better_compact.formats import Patches
from better_compact.formats.conversation import Conversation


@dataclass(frozen=True)
class Outcome:
    conversation: Conversation
    plan: Plan | None
    report: Report
    decision: Decision = Decision()  # noqa: RUF009
    """The cut that was made, or when to ask again."""
    error: BetterCompactError | None = None
    """Why the result is too large. Its patches are still those of the last valid plan."""

    @cached_property
    def patches(self) -> Patches:
        """Ask before the conversation is next updated."""
        return self.conversation.patches(self.plan)

    def checked(self) -> Self:
        """For a driver that does not send a request which is too large."""
        if self.error:
            raise self.error
        return self


@dataclass(frozen=True, kw_only=True)
class Rewrite:
    """A closed file, or a host that stores what we return, has its history rewritten. No plan is replayed."""

    dry_run: bool = False
    options: Options | None = None
    """They stand in for the session's own, this once."""
    size_after: Callable[[Outcome], int] | None = None
    """Measures the result, for a host that cannot carry out all of a plan."""
    is_taken: Callable[[Outcome], bool] = lambda outcome: True
    """Whether the result becomes the host's history. Only then does it count as a cut."""
    file: str = ""
    """The host's file that will hold the refs."""
    keeps_plan: bool = False
    """Whether the plan is stored for the status to tell of. A host that replays plans must not ask for that."""
