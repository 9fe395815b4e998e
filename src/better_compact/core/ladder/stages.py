"""The lists of stages. Each stage runs only while the context is over its aim, and goes only as far as needed."""

from collections.abc import Callable, Sequence

from better_compact.core.ladder import attachments, folding, last_resort, pruning
from better_compact.core.ladder.draft import Draft
from better_compact.core.ladder.goal import Goal

Stages = Sequence[Callable[[Draft], None]]

DEFAULT: Stages = (
    pruning.void_bound_reasoning,
    pruning.remove_old_notices,
    folding.refresh_records,
    pruning.remove_superseded_instructions,
    pruning.stub_results_of_kept_steps,
    pruning.remove_reasoning,
    folding.fold_steps,
    folding.roll_up,
    last_resort.shorten_tail,
    last_resort.shorten_records,
    last_resort.give_way,
    pruning.write_off_dropped_reasoning,
)
"""All of the Work goes, straight into records."""

PRESETS: Stages = (
    pruning.void_bound_reasoning,
    pruning.remove_old_notices,
    folding.refresh_records,
    pruning.remove_superseded_instructions,
    pruning.supersede_reads,
    folding.fold_stale_failures,
    pruning.stub_old_results,
    pruning.remove_reasoning,
    pruning.stub_remaining_results,
    folding.fold_steps,
    folding.roll_up,
    last_resort.shorten_tail,
    last_resort.shorten_records,
    last_resort.give_way,
    pruning.write_off_dropped_reasoning,
)
"""The mildest stages come first, since a target may be met before the rest are needed."""

_PRUNING: Stages = (
    pruning.void_bound_reasoning,
    pruning.remove_old_notices,
    pruning.remove_superseded_instructions,
    pruning.supersede_reads,
    pruning.stub_old_results,
    pruning.remove_reasoning,
    pruning.stub_remaining_results,
    pruning.shorten_reports,
)
"""For a history whose steps must stay."""
_AFTER_PRUNING: Stages = (last_resort.shorten_tail, last_resort.give_way, pruning.write_off_dropped_reasoning)

FOR_A_PAYLOAD: Stages = (
    pruning.void_bound_reasoning,
    pruning.remove_old_notices,
    attachments.shed_attachments,
    pruning.write_off_dropped_reasoning,
)
"""A provider has refused the request over its pictures or its bytes."""


def stages_for(goal: Goal) -> Stages:
    if goal.payload:
        return FOR_A_PAYLOAD
    if goal.may_fold:
        return DEFAULT if goal.drops_all_work else PRESETS
    pruned = (*_PRUNING, folding.fold_large_calls) if goal.folds_large_calls else _PRUNING
    return (*pruned, *(_AFTER_PRUNING if goal.drops_all_work else (pruning.shorten_stubs, *_AFTER_PRUNING)))
