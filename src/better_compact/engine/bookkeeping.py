"""Writes a session's cuts and requests into the store's ledger."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

from better_compact.core.calibration import Calibration
from better_compact.core.history import History
from better_compact.core.host_state import HostState
from better_compact.core.ledger import Account, Balance, Cut, Refetched, Request, Unanswered, settled, weights_of
from better_compact.core.ledger_text import REDRAW_SECONDS, status_line
from better_compact.core.plan import Plan
from better_compact.core.policy import Policy
from better_compact.core.prices import CHATGPT_WEIGHTS, CLAUDE_WEIGHTS, Use, Weights
from better_compact.core.refetches import tally
from better_compact.engine.prompt_cache import PromptCache
from better_compact.engine.refetches import Refetches, newest_call
from better_compact.engine.report import Report
from better_compact.errors import StoreError
from better_compact.formats.conversation import Conversation
from better_compact.formats.model_table import UNKNOWN_WINDOW, list_prices
from better_compact.store import Store
from better_compact.summaries.spending import Spending


class Glance(NamedTuple):
    """For a host's status area."""

    status: str | None
    redraw: float | None
    """Seconds until it is out of date by itself."""


class Bookkeeper:
    """An entry that cannot be written is lost: no request or compaction fails over it."""

    def __init__(self, store: Store, session: str, conversation: Conversation) -> None:
        self._ledger, self._session, self._conversation = store.ledger, session, conversation
        self._spent = 0.0
        self.refetches = Refetches(store, session)

    def account(self, host: HostState, requests: Sequence[Request] | None = None) -> Account:
        """A host that stores our cuts shows us no request, and gives the `requests` that its file records."""
        cuts = tuple(self._ledger.cuts(self._session))
        if requests is None:
            balance = self._ledger.balance(self._session) or Balance()
        else:
            balance = settled(cuts, requests, self._refetched_in_rewritten(cuts, host.calibration or Calibration()))
        return Account(cuts, balance, _weights_for(host) or weights_of(cuts))

    def glance(self, cache: PromptCache, opening: str) -> Glance:
        """From the store alone, so that a process that holds no history can draw it."""
        host, last, ttl, expiry = cache.host, cache.last, cache.lifetime, cache.expiry
        if last is None:
            return Glance(opening or None, None)
        tokens, balance = last.calibration.real(last.sent, last.thoughts), self._ledger.balance(self._session)
        if balance and balance.is_rewriting and (cuts := self._ledger.cuts(self._session)):
            # A rewind can leave a cut behind that no request ever carried.
            tokens = cuts[-1].after if cuts[-1].at >= last.at else tokens
        if expiry is None and ttl:
            expiry = last.at + ttl
        left, prices = None if expiry is None else expiry - host.now, cache.list_prices
        window = None if host.window == UNKNOWN_WINDOW else host.window
        price, weights = prices.at(tokens) if prices else None, _weights_for(host)
        line = status_line(tokens, window, left, price, balance, opening, weights)
        return Glance(line, min(left, REDRAW_SECONDS) if left and left > 0 else None)

    def note(
        self,
        report: Report,
        policy: Policy,
        cache: PromptCache,
        previous: Plan | None,
        *,
        sending: bool,
        was_undone: bool = False,
    ) -> None:
        """A live session's request, or a cut between two. The newest calls were made under the `previous` plan."""
        # After an undo no plan may be left, and yet the next request pays to write the cache again.
        if not (report.compacted or (sending and (report.transcript or (was_undone and self._is_rewriting())))):
            return
        host, history = policy.host, self._conversation.history
        prices, last_reply = cache.list_prices, _last_reply(history)
        if report.compacted:
            self._log(report)
        with suppress(StoreError):
            balance, is_cold = self._ledger.balance(self._session) or Balance(), cache.has_expired
            if (unanswered := balance.unanswered) and unanswered.last_reply == last_reply:
                balance, is_cold = unanswered.before, is_cold or unanswered.was_cold
            new_items = history.items[balance.judged :] if balance.judged else ()
            output = round(
                sum(item.part.tokens for item in new_items if item.step is not None) * policy.calibration.scale
            )
            balance = balance.after_refetches(self._newly_refetched(balance, previous, policy.calibration), prices)
            balance = balance._replace(judged=len(history.items), unanswered=None)
            if report.compacted:
                cut = self._cut(report, policy, self._since_last_cut(balance.refetched))
                self._ledger.add(self._session, cut)
                balance = (balance if previous else balance.level()).after_cut(cut)
            if sending:
                after = balance.after_request(Request(host.now, report.tokens_after, is_cold, prices, output))
                balance = after._replace(unanswered=Unanswered(last_reply, is_cold, balance))
            self._ledger.put_balance(self._session, balance)

    def note_refusal(self) -> None:
        """The last request cost nothing, and so saved nothing."""
        balance = self._ledger.balance(self._session)
        if balance and (unanswered := balance.unanswered):
            self._ledger.put_balance(self._session, unanswered.before._replace(unanswered=unanswered))

    def note_rewrite(self, report: Report, policy: Policy) -> None:
        with suppress(StoreError):
            refetched = self._refetched_in_rewritten(self._ledger.cuts(self._session), policy.calibration)
            self._ledger.add(self._session, self._cut(report, policy, refetched))

    def _is_rewriting(self) -> bool:
        return (self._ledger.balance(self._session) or Balance()).is_rewriting

    def _newly_refetched(self, balance: Balance, plan: Plan | None, calibration: Calibration) -> Refetched:
        if plan is None:
            return self._refetched_in_rewritten(self._ledger.cuts(self._session), calibration)
        history = self._conversation.history
        # A fork, or a ledger of an earlier release, has not been followed so far.
        start = balance.judged or len(history.items)
        return tally(history, self.refetches.since(None, history, plan, start), calibration.scale)

    def _refetched_in_rewritten(self, cuts: Sequence[Cut], calibration: Calibration) -> Refetched:
        history = self._conversation.history
        refetches = self.refetches.since(cuts[-1], history, None) if cuts else []
        return tally(history, refetches, calibration.scale)

    def _since_last_cut(self, total: Refetched) -> Refetched:
        earlier = reduce(Refetched.plus, (cut.refetched for cut in self._ledger.cuts(self._session)), Refetched())
        return Refetched(*(max(whole - part, 0) for whole, part in zip(total, earlier, strict=True)))

    def _log(self, report: Report) -> None:
        import logging

        facts = self._session, report.tokens_before, report.tokens_after, report.reason
        extra = {"session": self._session, "report": report}
        logging.getLogger("better_compact").info("Cut session %r from %d to %d tokens (%s).", *facts, extra=extra)

    def _cut(self, report: Report, policy: Policy, refetched: Refetched) -> Cut:
        host, spent = policy.host, max(report.summary_spending.cost - self._spent, 0)
        self._spent = report.summary_spending.cost
        return Cut(
            at=host.now or time.time(),
            reason=report.reason or "",
            before=report.tokens_before,
            after=report.tokens_after,
            fixed=policy.calibration.real(host.overhead),
            limit=host.threshold or host.window,
            spent=spent + report.note_spending.cost,
            newest_call=newest_call(self._conversation.history),
            refetched=refetched,
            is_subscription=host.subscription,
            note=_use_of(report.note_spending, host),
        )


def _weights_for(host: HostState) -> Weights | None:
    """None at list prices."""
    return CLAUDE_WEIGHTS if host.subscription else CHATGPT_WEIGHTS if host.chatgpt_plan else None


def _use_of(note: Spending, host: HostState) -> Use:
    """A note's request is read from the cache, and all that it cost beyond that counts in full."""
    if not (note.cost and (prices := list_prices(host.model, None, host.speed))):
        return Use()
    price = prices.at(note.input_tokens)
    return Use(note.input_tokens * price.input, max(note.cost - note.input_tokens * price.read, 0))


def _last_reply(history: History) -> int:
    newest_first = range(len(history.items) - 1, -1, -1)
    return next((index for index in newest_first if history.items[index].step is not None), -1)
