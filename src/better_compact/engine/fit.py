"""One-shot compaction to a hard budget, compatible with ochat's configuration."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from better_compact.core.history import Kind, Part
from better_compact.core.host_state import HostState
from better_compact.core.ladder import Proposal
from better_compact.core.options import Options, Preset
from better_compact.core.plan import Plan, Stage, allot, room_for
from better_compact.core.policy import Reason
from better_compact.engine import limits
from better_compact.engine.earlier_cuts import StoredPlans
from better_compact.engine.fit_config import FitConfig
from better_compact.engine.learned_policy import policy_for
from better_compact.engine.planning import Planning
from better_compact.engine.refetches import Refetches
from better_compact.engine.report import Report
from better_compact.engine.session_archive import with_parts
from better_compact.engine.side_work import SideWork
from better_compact.errors import DoesNotFit, InvalidInput, Warnings
from better_compact.formats import apply_patches
from better_compact.formats.detection import read_wire
from better_compact.store.folder import FolderStore
from better_compact.store.ids import stored_id
from better_compact.summaries.exchange import Transport
from better_compact.summaries.jobs import check_wait
from better_compact.summaries.summarizer import Summarizer, as_summarizer

_log = logging.getLogger("better_compact")

_PER_ITEM = 8

_MOST_ROUNDS = 8
_NEAR_ENOUGH = 0.96
_AIM = 0.985


def sizes_of(items: Sequence[Any]) -> list[int]:
    """For each item, the exact o200k_base count of its compact JSON, plus eight."""
    try:
        texts = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in items]
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The history must be plain JSON data ({error}).") from None
    return [count + _PER_ITEM for count in _counts(texts)]


def weighed(part: Part) -> Part:
    """Under this rule a picture or encrypted reasoning costs what its base64 does, which the ladder must know."""
    if not part.attachments:
        return part
    counts = _counts(attachment.data for attachment in part.attachments)
    attachments = zip(part.attachments, counts, strict=True)
    return structs.replace(
        part, attachments=tuple(attachment._replace(tokens=count) for attachment, count in attachments)
    )


def _counts(texts: Iterable[str]) -> list[int]:
    from toktok import batch_count  # type: ignore[import-untyped]

    # Half of a character counts as the escape that JSON writes for it.
    whole = [text.encode("utf-8", "backslashreplace").decode() for text in texts]
    return list(batch_count(whole, "o200k_base", threads=1))


class _Found(NamedTuple):
    proposal: Proposal
    size: int


@dataclass(frozen=True)
class _Search:
    planning: Planning
    limit: int

    @cached_property
    def raw_sizes(self) -> list[int]:
        return sizes_of(self.planning.conversation.messages)

    def sizes(self, plan: Plan | None) -> list[int]:
        """For each message of the raw history, the exact size of what stands in its place."""
        sizes = list(self.raw_sizes)
        for at, messages in self.planning.conversation.patches(plan).items() if plan else ():
            sizes[at] = sum(sizes_of(messages))
        return sizes

    def mildest(self, summary_room: int) -> _Found:
        """Leaves `summary_room` free beside records that deserve a summary, where the budget allows."""
        history = self.planning.conversation.history
        best, too_mild, enough = None, history.tokens, 0
        target = int(history.tokens * _AIM * self.limit / sum(self.raw_sizes))
        for _ in range(_MOST_ROUNDS):
            if not enough < target < too_mild:
                target = (enough + too_mild) // 2
            found = self._aimed_at(target)
            if found is None:
                too_mild = target
                continue
            needed = found.size + (summary_room if allot(history, found.proposal.plan.folds, summary_room) else 0)
            if needed > self.limit:
                too_mild = target
            elif needed >= self.limit * _NEAR_ENOUGH:
                return found
            else:
                best, enough = found, target
            target = int(target * _AIM * self.limit / needed)
        if best or summary_room:
            return best or self.mildest(0)
        found = self._aimed_at(0)
        if found is None or found.size > self.limit:
            raise self._does_not_fit(found)
        return found

    def _aimed_at(self, target: int) -> _Found | None:
        policy = replace(self.planning.policy, options=replace(self.planning.policy.options, target_tokens=target))
        proposal = replace(self.planning, policy=policy, summarizer=None).propose(Reason.MANUAL)
        return proposal and _Found(proposal, sum(self.sizes(proposal.plan)))

    def _does_not_fit(self, smallest: _Found | None) -> DoesNotFit:
        plan = smallest.proposal.plan if smallest and smallest.size < sum(self.raw_sizes) else None
        items, sizes = self.planning.conversation.history.items, self.sizes(plan)
        names = {Kind.SYSTEM: "system and developer instructions", Kind.PROMPT: "the person's messages"}
        fixed = {item.place.message: names[item.kind] for item in items if item.kind in names}
        parts = Counter[str]()
        for at, name in fixed.items():
            # A record of ours may stand beside it.
            parts[name] += min(sizes[at], self.raw_sizes[at])
        parts["the latest step and archive records"] = sum(sizes) - parts.total()
        named = ", ".join(f"{name} {size:,}" for name, size in parts.most_common() if size)
        return DoesNotFit(
            f"The history takes {sum(self.raw_sizes):,} tokens and cannot be brought below {sum(sizes):,} ({named}), "
            f"but context_limit is {self.limit:,}. Nothing was written. Raise the limit, or shorten the largest part."
        )


class Fitted(list[Any]):
    """The history. Items that needed no change are the caller's own objects."""

    def __init__(self, items: Iterable[Any], report: Report) -> None:
        super().__init__(items)
        self.report = report
        """Its sizes before and after are exact, by the rule of `fit`."""


def fit(
    history: Sequence[Any],
    context_limit: int | None = None,
    *,
    config: FitConfig | None = None,
    format: str | None = None,
    model: str | None = None,
    summarizer: Summarizer | Transport | None = None,
    concurrency: int = 4,
    wait: float = 120,
    session: str | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Fitted:
    """Bring a history within a hard budget, or raise DoesNotFit. All that is removed is archived first.

    `config` defaults to `FitConfig.load()`, and `context_limit` overrides its limit. `format` is detected.
    `model` is the one that will read the result, which matters where it binds its reasoning to the prefix.
    A `summarizer` gets `wait` seconds. Calls with one `session` share a transcript.
    """
    config = FitConfig.load() if config is None else config
    config = config if context_limit is None else replace(config, context_limit=context_limit)
    if problems := config.problems():
        raise InvalidInput(f"{'; '.join(problems)}.")
    check_wait(wait)
    limit, store = config.context_limit, FolderStore(home)
    conversation = read_wire(history, format, lambda found: with_parts(found, weighed))
    options = Options(
        preset=Preset(trigger_percent=100, summarizer_concurrency=concurrency),
        target_tokens=limit,
        relevance_threshold=config.relevance_threshold if config.relevance_filtering else None,
    )
    id = (
        f"fit {conversation.history.digest(len(conversation.history.items))}" if session is None else stored_id(session)
    )
    plans, warnings = StoredPlans(store, id, conversation, None, ""), Warnings(store.log)
    plans.archive.recognize_own_notes()
    plans.archive.catch_up()
    side_work = SideWork(warnings, as_summarizer(summarizer))
    conversation.address(model)
    planning = Planning(
        store=store,
        plans=plans,
        record=(store.sessions.get(id) or plans.record)._replace(transcript=plans.record.transcript),
        conversation=conversation,
        policy=policy_for(options, HostState(window=limit, model=model), None),
        refetches=Refetches(store, id),
        summarizer=side_work.summarizer,
        jobs=side_work.jobs,
    )
    search = _Search(planning, limit)

    before = sum(search.raw_sizes)
    plan = _compact(search, wait, warnings) if before > limit else None
    report = planning.report(None, plan, Reason.MANUAL, *warnings.take())
    report = replace(report, raw_tokens=before, tokens_before=before, tokens_after=sum(search.sizes(plan)))
    for warning in report.warnings:
        _log.warning(warning)
    return Fitted(apply_patches(history, conversation.patches(plan) if plan else {}), report)


def _compact(search: _Search, wait: float, warnings: Warnings) -> Plan:
    planning = search.planning
    room = room_for(search.limit) if planning.summarizer else 0
    proposal, size = search.mildest(room)
    room = min(room, search.limit - size)
    if Stage.CONVERSATION in dict(proposal.plan.stages):
        limits.warn_of_the_limit(planning, proposal.plan, warnings)
    plan = planning.archive(proposal, room, wait)
    planning.abandon_summaries(wait, warnings)
    # The room is an estimate. With none at all, the plan is the one that was measured.
    while (excess := sum(search.sizes(plan)) - search.limit) > 0:
        room = max(room - excess - room // 10, 0)
        plan = planning.summaries.placed(plan, room)
    planning.archive_receipts(plan)
    return plan
