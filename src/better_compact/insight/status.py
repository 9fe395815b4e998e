"""A session as it stands: where its tokens are, which plan is in force, and when its cache expires."""

from dataclasses import dataclass
from typing import Self

from better_compact.engine.breakdown import Breakdown, break_down, stored_plan
from better_compact.engine.calibration import Calibration
from better_compact.files.base import SessionFile
from better_compact.files.reading import reading_errors
from better_compact.formats.conversation import Conversation
from better_compact.insight.archived import archived_in
from better_compact.plan.model import Plan
from better_compact.store import Store

_LARGEST_ITEMS = 8


@dataclass(frozen=True)
class Status:
    breakdown: Breakdown
    plan: Plan | None
    """The stored plan that a live host replays over the file."""
    stages: dict[str, int]
    stubs: int
    """Stubs and records that an earlier compaction wrote into the file itself."""
    last_request: float | None

    @classmethod
    def of(cls, store: Store, file: SessionFile) -> Self:
        with reading_errors(file.path):
            conversation = Conversation(file.format, file.messages)
            history, calibration = conversation.history, file.calibration(conversation)
            times = [
                file.time_of(file.messages[history.items[step].place.message]) for step in list(history.steps)[-1:]
            ]
        plan, pulse = stored_plan(store, file.session, history), store.sessions.pulse(file.session)
        if plan and pulse:
            # Usage in the file is of what was sent under the plan, which only the live session has allowed for.
            calibration = Calibration(*pulse.calibration)
        return cls(
            break_down(history, plan, overhead=file.overhead, calibration=calibration, largest=_LARGEST_ITEMS),
            plan,
            {name: round(freed * calibration.scale) for name, freed in plan.stages} if plan else {},
            sum(1 for item in history.items if archived_in(item)),
            max(filter(None, [*times, pulse.at if pulse else None]), default=None),
        )
