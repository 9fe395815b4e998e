"""A session's context as it stands: what the model last saw, and what has been added since."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from better_compact.analysis.bill import Deduplicator
from better_compact.analysis.catalog import Catalog, Found
from better_compact.analysis.fixed_part import FixedPart
from better_compact.analysis.paid import Paid, fixed_part_of, paid_for
from better_compact.analysis.recording import Recording
from better_compact.core import markup
from better_compact.core.calibration import Calibration, Metered
from better_compact.core.history import ASSISTANT_KINDS, History, Item
from better_compact.core.host_state import HostState
from better_compact.core.markup import NOTICE_OPENING
from better_compact.core.plan import Plan
from better_compact.core.refs import listed_in
from better_compact.engine.breakdown import Breakdown, break_down
from better_compact.engine.report import shares_of
from better_compact.engine.session import Session
from better_compact.errors import BetterCompactError
from better_compact.files.reading import SessionFile, reading_errors
from better_compact.files.rewriting import USUAL_WINDOW
from better_compact.store import LastRequest, Scope, Store

_MOST_SHIFT = 8
_SHRUNK = 0.8


@dataclass(frozen=True)
class Context:
    file: SessionFile
    recording: Recording
    paid: Paid
    fixed: FixedPart
    history: History
    plan: Plan | None
    """The one that a live session replays over `history`."""
    is_proxied: bool
    """Whether the proxy holds a plan for the session, though that may not be placed in its file."""
    calibration: Calibration
    window: int
    last_used: float | None
    cache_ttl: float | None
    has_changed: bool
    """Whether the file was compacted or restored after its last request, so that the cache no longer fits it."""

    @cached_property
    def breakdown(self) -> Breakdown:
        return break_down(self.history, self.plan, overhead=self.file.overhead, calibration=self.calibration)

    @property
    def stages(self) -> dict[str, int]:
        """What the plan's last cut freed."""
        plan, scale = self.plan, self.calibration.scale
        return shares_of(round((plan.tokens_before - plan.tokens_after) * scale), plan.stages) if plan else {}


def context_of(catalog: Catalog, found: Found, *, window: int | None = None, ttl: float | None = None) -> Context:
    store, file = catalog.store, found.open()
    recording = Recording(store, found, file, window=window, ttl=ttl)
    paid, session = (
        paid_for(catalog, found, file, recording.usage, Deduplicator()),
        Session(store, file.session, file.format),
    )
    with reading_errors(file.path):
        session.conversation.update(file.messages, owned=True)
        history, calibration = session.conversation.history, file.calibration(session.conversation)
        step = next(reversed(history.steps), None)
        message = None if step is None else file.messages[history.items[step].place.message]
        replied, reply = (file.time_of(message), recording.usage.reply_of(message)) if message else (None, None)
    # Claude Code's plugin stores a plan to tell of it. Once the file is restored that fits again, and is not in force.
    status = session.status(HostState(window=USUAL_WINDOW))
    plan, last = status.plan if not found.reader or found.reader.replays_plans else None, status.cache.last
    proxied = list(_behind_the_proxy(store, catalog.store_sessions(file.session)[1:]))
    if plan is None:
        scope = store.scope(file.session)
        placed = ((moved, request) for each, request in proxied if (moved := _placed(store, scope, each, history)))
        plan, last = next(placed, (None, last))

    cut_at, has_changed = max((cut.at for cut in store.ledger.cuts(file.session)), default=0), False
    if plan and reply and step is not None and reply.at >= cut_at and step >= plan.tail:
        request = Metered(history.items[step].place.message, reply.tokens)
        overhead = file.overhead - plan.saving_in(history).tokens
        calibration = Calibration.recorded(history, [request], overhead=overhead, is_fresh=True)
    elif plan:
        # Usage in the file is of what was sent under the plan, which only the live session has allowed for.
        calibration = last.calibration if last else calibration
    elif any(item.part.text.startswith(NOTICE_OPENING) for item in history.items):
        has_changed = cut_at > (replied or 0)
    elif reply and step is not None and not proxied and store.sessions.get(file.session):
        # After a restore, the last usage is that of the compacted context.
        as_recorded = Calibration(recording.scale, calibration.hidden)
        sent = as_recorded.real(file.overhead + sum(item.tokens for item in history.items[:step]))
        has_changed = reply.tokens < sent * _SHRUNK
        calibration = as_recorded if has_changed else calibration
    return Context(
        file=file,
        recording=recording,
        paid=paid,
        fixed=fixed_part_of(catalog, [paid]),
        history=history,
        plan=plan,
        is_proxied=bool(proxied),
        calibration=calibration,
        window=window or (plan.window if plan else file.window) or USUAL_WINDOW,
        last_used=max(filter(None, [replied, last.at if last else None]), default=None),
        cache_ttl=ttl or _lifetime(recording, file),
        has_changed=has_changed,
    )


def archived_in(item: Item) -> list[str]:
    """The refs of the stubs that an earlier compaction left in the item."""
    text = "" if item.body.kind in ASSISTANT_KINDS else item.body.text
    return markup.stub_refs(text) + markup.record_refs(text)


def _lifetime(recording: Recording, file: SessionFile) -> float | None:
    """That of the latest write, which is what the cache has now."""
    latest = next((reply for reply in reversed(recording.replies) if reply.written), None)
    return latest.ttl if latest and latest.written_long else file.cache_ttl


def _behind_the_proxy(store: Store, branches: list[str]) -> Iterator[tuple[Plan, LastRequest]]:
    """Latest first. Only a session that has seen requests replays its plan."""
    asked = [(request, name) for name in branches if (request := store.sessions.last_request(name))]
    for request, name in sorted(asked, key=lambda pair: -pair[0].at):
        record = store.sessions.get(name)
        if record and record.active and (plan := store.sessions.plan(record.active)):
            yield plan, request


def _placed(store: Store, scope: Scope, plan: Plan, history: History) -> Plan | None:
    """The plan with its items renumbered as the file has them. None if most are not found there.

    The proxy plans for requests, which open with instructions that the session's file holds elsewhere, or not at all.
    """
    refs = {edit.item: frozenset([edit.ref]) for edit in plan.edits}
    for fold in plan.folds:
        with suppress(BetterCompactError):
            refs |= dict.fromkeys(fold.items, frozenset(listed_in(store.archive.text(fold.ref, scope))))
    items = history.items

    def matches(shift: int) -> int:
        found = ((items[at + shift], wanted) for at, wanted in refs.items() if 0 <= at + shift < len(items))
        return sum(item.ref in wanted or item.body.ref in wanted for item, wanted in found)

    shift = max(sorted(range(-_MOST_SHIFT, _MOST_SHIFT + 1), key=abs), key=matches)
    unrolled = len(refs) - sum(len(fold.items) for fold in plan.folds if fold.rolling)
    if not refs or matches(shift) * 2 <= unrolled or min(refs) + shift < 0 or plan.stop + shift > len(items):
        return None
    return replace(
        plan,
        stop=plan.stop + shift,
        tail=plan.tail + shift,
        edits=tuple(edit._replace(item=edit.item + shift) for edit in plan.edits),
        folds=tuple(fold._replace(items=tuple(at + shift for at in fold.items)) for fold in plan.folds),
    )
