"""Compaction whose result becomes the history itself: a closed file, or a host that stores what we return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from better_compact.engine.calibration import Calibration
from better_compact.engine.planning import Planning, record_of
from better_compact.engine.policy import Policy, Reason
from better_compact.engine.report import Report
from better_compact.formats.base import Patches
from better_compact.formats.conversation import Conversation
from better_compact.plan.model import Plan
from better_compact.store import Store

if TYPE_CHECKING:
    from better_compact.summaries.cancellation import Cancellation
    from better_compact.summaries.summarizer import Summarizer


@dataclass(frozen=True)
class Outcome:
    patches: Patches
    plan: Plan | None
    report: Report


def compact_once(
    store: Store,
    conversation: Conversation,
    policy: Policy,
    *,
    session: str,
    project: str | None = None,
    source: str = "",
    reason: Reason = Reason.MANUAL,
    calibration: Calibration = Calibration(),  # noqa: B008
    dry_run: bool = False,
    summarizer: "Summarizer | None" = None,
    wait: float = 120,
    cancellation: "Cancellation | None" = None,
) -> Outcome:
    """Unless `dry_run`, all that the patches remove is durably archived when this returns. No plan is stored.

    Summaries get `wait` seconds, or until `cancellation`. Those that are late keep their digests.
    A dry run asks for none.
    """
    record = record_of(store, session, project, source)
    planning = Planning(store, record, conversation, policy, calibration, summarizer)
    proposal = planning.propose(reason)
    if proposal is None:
        return Outcome({}, None, planning.report(None, None, reason))
    plan, warnings = proposal.plan, []
    if not dry_run:
        planning.archive(proposal)
        store.sessions.put(record._replace(source=source or record.source))
        plan = planning.await_summaries(plan, planning.summary_room(plan, reason, None), wait, cancellation)
        warnings = planning.abandon_summaries(wait)
    return Outcome(conversation.patches(plan), plan, planning.report(None, plan, reason, *warnings))
