"""Whether a rewrite under a preset needs to fold steps at all."""

from collections.abc import Callable
from dataclasses import replace

from better_compact.core.host_state import HostState
from better_compact.core.options import Options
from better_compact.core.policy import Reason
from better_compact.engine.outcome import Outcome, Rewrite
from better_compact.engine.session import Session

_NEAR_ENOUGH = 1.1


def mildest_options(
    session: Session, options: Options, host: HostState, reason: Reason, size_after: Callable[[Outcome], int]
) -> Options:
    """Turns folding off where pruning alone comes nearly as far.

    The host's own prompt and the tail can fill a target. The ladder would then fold every step, and have a summary
    written, to free next to nothing.
    """
    if options.preset.cuts_when_it_pays:
        return options
    folded = session.prepare(host, reason, rewrite=Rewrite(dry_run=True, options=options))
    if not (folded.plan and folded.plan.folds):
        return options
    without_folds = replace(options, may_fold=False)
    pruned = session.prepare(host, reason, rewrite=Rewrite(dry_run=True, options=without_folds))
    reachable = max(folded.report.target, size_after(folded))
    enough = min(reachable * _NEAR_ENOUGH, folded.report.trigger, folded.report.tokens_before - 1)
    return without_folds if size_after(pruned) <= enough else options
