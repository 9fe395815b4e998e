"""What is said or raised when a context comes near its limit, or does not fit."""

from collections import Counter

from better_compact.core import markup
from better_compact.core.history import History, Kind
from better_compact.core.ladder.ranking import is_conversation
from better_compact.core.plan import Plan, Stage, sizes_under
from better_compact.engine.planning import Planning
from better_compact.errors import BetterCompactError, DoesNotFit, InvalidInput, Warnings

_NEAR_THE_LIMIT = 0.9
_OLD_STEPS = "old calls and their stubs"


def ensure_it_fits(planning: Planning, plan: Plan | None, warnings: Warnings) -> None:
    if planning.tokens(plan) > planning.policy.host.window:
        raise _does_not_fit(planning, plan, planning.policy.host.window)
    warn_of_the_limit(planning, plan, warnings)


def ensure_an_undo_fits(planning: Planning, tokens: int) -> None:
    if tokens > (room := planning.policy.room_for_an_undo):
        raise InvalidInput(
            f"Without the last cut the context would take {tokens:,} tokens, and only {room:,} fit. "
            "Nothing was changed. To bring one thing back, pin it."
        )


def warn_of_the_limit(planning: Planning, plan: Plan | None, warnings: Warnings) -> None:
    tokens, limit = planning.tokens(plan), planning.policy.options.target_tokens or planning.policy.limit
    if plan and Stage.CONVERSATION in dict(plan.stages):
        outgrown = f"The conversation itself has outgrown the limit of {limit:,} tokens"
        warnings.add(f"{outgrown}, so its oldest and longest parts were archived, with refs.", "gave way")
    elif tokens > limit * _NEAR_THE_LIMIT:
        staying = f"What stays after a cut takes {tokens:,} of {limit:,} tokens"
        warnings.add(f"{staying}. Past that, the oldest of the conversation is archived.", "near the limit")


def too_large(planning: Planning, plan: Plan | None, failure: Exception | None) -> list[str]:
    """Said of every request that goes out so after a failure, since the provider will refuse it."""
    tokens, window = planning.tokens(plan), planning.policy.host.window
    if tokens <= window:
        return []
    text = f"This request takes {tokens:,} tokens, over the window of {window:,}, and was not compacted."
    if planning.policy.options.strict:
        raise failure if isinstance(failure, BetterCompactError) else DoesNotFit(text) from failure
    return [text] if failure else []


def why_over_the_limit(planning: Planning, plan: Plan | None) -> DoesNotFit | None:
    limit = planning.policy.options.target_tokens or planning.policy.host.window
    return _does_not_fit(planning, plan, limit) if planning.tokens(plan) > limit else None


def _does_not_fit(planning: Planning, plan: Plan | None, limit: int) -> DoesNotFit:
    parts = _remaining(planning.conversation.history, plan)
    parts["system prompt and tool definitions"] += planning.policy.host.overhead - planning.policy.calibration.estimate(
        0
    )
    named = ", ".join(
        f"{name} {round(size * planning.policy.calibration.scale):,}" for name, size in parts.most_common() if size
    )
    remedy = "Shorten the largest of these, or use a model with a larger window."
    if not planning.policy.options.may_fold and parts[_OLD_STEPS]:
        remedy = "--aggressive also folds old steps, with their stubs."
    return DoesNotFit(
        f"What cannot be removed takes {planning.tokens(plan):,} tokens, and the limit is {limit:,}: {named}. "
        f"Nothing was lost. {remedy}"
    )


def _remaining(history: History, plan: Plan | None) -> "Counter[str]":
    parts = Counter({"archive records": plan.note_tokens if plan else 0})
    names = {Kind.SYSTEM: "system prompt and tool definitions", Kind.PROMPT: "typed text", Kind.REMINDER: "reminders"}
    # With no new plan, the stubs are those of an earlier compaction.
    stubs = (index + 1 for index, item in enumerate(history.items) if markup.starts_with_stub(item.body.text))
    tail = plan.tail if plan else max(stubs, default=0)
    for index, (item, size) in enumerate(zip(history.items, sizes_under(history, plan), strict=True)):
        other = _OLD_STEPS if index < tail else "the latest steps"
        parts[names.get(item.kind, "replies" if is_conversation(history, item) else other)] += size
    return parts
